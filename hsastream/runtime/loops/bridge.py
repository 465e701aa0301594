"""Runs trio code from asyncio, in trio's guest mode: on the same loop and the same thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, TypeVarTuple

import outcome
import trio

from hsastream.runtime.loops.asyncio import outlast, woken_by_signals

T = TypeVar("T")
Args = TypeVarTuple("Args")

_thread = threading.local()


class _Guest:
    """One trio run, shared by all calls that overlap, since a thread can have only one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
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
        with woken_by_signals(loop):
            await self.stop.wait()

    def _end(self, result: outcome.Outcome[Any]) -> None:
        _thread.guest = None
        self.ended.set_result(result)


async def _join() -> _Guest:
    guest = getattr(_thread, "guest", None)
    if guest is not None and guest.loop is not asyncio.get_running_loop():
        raise RuntimeError(
            "trio is still running on another asyncio loop of this thread, and a thread can have "
            "only one: use that loop, or leave its enter_from_asyncio block first"
        )
    while (guest := getattr(_thread, "guest", None)) is not None and guest.stop.is_set():
        await asyncio.wait([guest.ended])
    if guest is None:
        guest = _thread.guest = _Guest(asyncio.get_running_loop())
    guest.calls += 1
    return guest


async def from_asyncio(async_fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Runs trio code on the running asyncio loop, as in a notebook, and returns its result.

    hsastream itself needs no such help: all of it can be awaited from asyncio. Cancelling the
    caller cancels the function, and waits for it to end. Calls that overlap can share devices.

    Args:
      async_fn: A trio function. It cannot await asyncio's objects.
      args: Its arguments.

    Raises:
      RuntimeError: if called from trio, or while another loop of this thread is running trio code.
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
    cancelled = await outlast(finished, scope.cancel)
    guest.calls -= 1
    if not guest.calls:  # the loop may close as soon as we return
        guest.stop.set()
        cancelled = await outlast(guest.ended, scope.cancel) or cancelled
        guest.ended.result().unwrap()
    result: T = finished.result().unwrap()
    if cancelled is not None:
        raise cancelled
    return result


@contextlib.asynccontextmanager
async def enter_from_asyncio(manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    """Holds a trio `async with` open from asyncio.

    A device that is opened this way runs its hooks in trio.

    Args:
      manager: A trio context manager, such as ``hs.open_device()``.
    """
    entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    leave = trio.Event()

    async def hold() -> None:
        async with manager as value:
            entered.set_result(value)
            await leave.wait()

    holder = asyncio.create_task(from_asyncio(hold))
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
        cancelled = await outlast(holder, holder.cancel)
        if not holder.cancelled():
            holder.result()
        if cancelled is not None:
            raise cancelled
