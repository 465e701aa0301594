"""hsastream from asyncio: trio runs as a guest of the asyncio loop, on the same thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import signal
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, TypeVarTuple

import outcome
import trio

T = TypeVar("T")
Args = TypeVarTuple("Args")

_thread = threading.local()


@contextlib.contextmanager
def _woken_by_signals(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Jupyter's interrupt queues a callback but wakes no loop, and ours sleeps while a kernel runs.

    trio could see to this, but on ending it would undo a descriptor that the host set meanwhile.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        if (hosts := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(hosts)
        loop.add_reader(reader, reader.recv, 4096)
        try:
            yield
        finally:
            loop.remove_reader(reader)
            if (hosts := signal.set_wakeup_fd(-1)) != writer.fileno():
                signal.set_wakeup_fd(hosts)


class _Guest:
    """One trio run, shared by all calls that overlap, since a thread can have only one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.calls = 0
        self.stop = trio.Event()
        self.ended: asyncio.Future[outcome.Outcome[Any]] = loop.create_future()
        trio.lowlevel.start_guest_run(
            self._run,
            loop,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            run_sync_soon_not_threadsafe=loop.call_soon,
            done_callback=self._end,
            host_uses_signal_set_wakeup_fd=True,
        )

    async def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        with _woken_by_signals(loop):
            await self.stop.wait()

    def _end(self, result: outcome.Outcome[Any]) -> None:
        _thread.guest = None
        self.ended.set_result(result)


async def _join() -> _Guest:
    while (guest := getattr(_thread, "guest", None)) is not None and guest.stop.is_set():
        await asyncio.wait([guest.ended])
    if guest is None:
        guest = _thread.guest = _Guest(asyncio.get_running_loop())
    guest.calls += 1
    return guest


async def _outlast(
    future: asyncio.Future[Any], on_cancel: Callable[[], object]
) -> asyncio.CancelledError | None:
    """Waits however often it is cancelled, and returns the cancellation to pass on."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    return cancelled


async def from_asyncio(async_fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Runs trio code, such as hsastream's, on the running asyncio loop, and returns its result.

    Cancelling the caller cancels it, and waits for it to end. Calls that overlap can share devices.
    """
    if trio.lowlevel.in_trio_task():
        raise RuntimeError("this is already trio: await the function itself")
    guest, scope = await _join(), trio.CancelScope()
    finished: asyncio.Future[outcome.Outcome[Any]] = asyncio.get_running_loop().create_future()

    async def call() -> T | None:
        with scope:
            return await async_fn(*args)
        return None

    async def task() -> None:
        finished.set_result(await outcome.acapture(call))

    trio.lowlevel.spawn_system_task(task, context=contextvars.copy_context())
    cancelled = await _outlast(finished, scope.cancel)
    guest.calls -= 1
    if not guest.calls:  # the loop may close as soon as we return
        guest.stop.set()
        cancelled = await _outlast(guest.ended, scope.cancel) or cancelled
        guest.ended.result().unwrap()
    result: T = finished.result().unwrap()
    if cancelled is not None:
        raise cancelled
    return result


@contextlib.asynccontextmanager
async def enter_from_asyncio(manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    """Holds a trio `async with` open from asyncio: `enter_from_asyncio(hs.open_device())`.

    The manager, and so a device's hooks, see none of the caller's context variables.
    """
    entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    leave = trio.Event()

    async def hold() -> None:
        async with manager as value:
            entered.set_result(value)
            await leave.wait()

    # A device's tasks serve every caller. In the opener's context, Jupyter would show all that
    # kernels print under the cell that opened it.
    holder = asyncio.create_task(from_asyncio(hold), context=contextvars.Context())
    try:
        either: list[asyncio.Future[Any]] = [entered, holder]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not entered.done():
            await holder
        yield entered.result()
        leave.set()
    finally:
        if not leave.is_set():
            holder.cancel()
        cancelled = await _outlast(holder, holder.cancel)
        if not holder.cancelled():
            holder.result()
        if cancelled is not None:
            raise cancelled
