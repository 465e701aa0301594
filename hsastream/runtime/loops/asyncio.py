"""hsastream on asyncio."""

import asyncio
import contextlib
import math
import signal
import socket
import threading
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import outcome
from trio.lowlevel import start_thread_soon

from hsastream.engine.task import Task
from hsastream.runtime.loops.base import Loop, Spawn

T = TypeVar("T")


def _resolve(future: asyncio.Future[Any], value: object = None) -> None:
    if not future.done():
        future.set_result(value)


async def outlast(
    future: asyncio.Future[Any], on_cancel: Callable[[], object] = lambda: None
) -> asyncio.CancelledError | None:
    """Waits however often it is cancelled, and returns the cancellation for the caller to raise.

    Cancelling the task anew would not do: that can arrive after the timeout's block has ended.
    """
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error.with_traceback(None)  # which would make a cycle with this frame
            on_cancel()
    return cancelled


async def _shielded(future: asyncio.Future[Any]) -> None:
    if (cancelled := await outlast(future)) is not None:
        try:
            raise cancelled
        finally:
            del cancelled


@contextlib.contextmanager
def woken_by_signals(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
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


async def _call(function: Callable[[], Awaitable[object]]) -> None:
    """Makes the function's own coroutine only once the task has begun."""
    await function()


class _Spawned:
    """Anyone can cancel a task of asyncio's, as a shutdown does to all. Only `cancel` is ours."""

    def __init__(
        self,
        function: Callable[[], Awaitable[object]],
        done: Callable[[], object],
        running: set["_Spawned"],
    ) -> None:
        self._function, self._done, self._running = function, done, running
        self.cancel_called = self._begun = False
        self._start()
        running.add(self)

    def _start(self) -> None:
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._end)

    async def _run(self) -> None:
        self._begun = True
        await self._function()

    def _end(self, _: object) -> None:
        if not (self._begun or self.cancel_called):
            self._start()
            return
        self._running.remove(self)
        done = self._done
        del self._function, self._done  # they often refer back to this
        done()

    def cancel(self) -> None:
        self.cancel_called = True
        self.task.cancel()


class AsyncioLoop(Loop):
    cancelled = asyncio.CancelledError
    current_task = staticmethod(asyncio.current_task)

    @types.coroutine
    def checkpoint(self) -> Generator[None, None, None]:
        yield  # as `asyncio.sleep(0)` does, two calls further down

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)

    def call_soon(self, function: Callable[[], object]) -> None:
        asyncio.get_running_loop().call_soon(function)

    async def checkpoint_if_cancelled(self) -> None:
        # A cancellation that the running task has yet to see is delivered when it next yields.
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            await asyncio.sleep(0)

    async def run_all(self, functions: Iterable[Callable[[], Awaitable[object]]]) -> None:
        async with asyncio.TaskGroup() as group:
            for function in functions:
                group.create_task(_call(function))

    async def run_for(self, seconds: float, function: Callable[[], Awaitable[object]]) -> bool:
        try:
            async with asyncio.timeout(seconds if seconds < math.inf else None) as timeout:
                await function()
        except TimeoutError:
            if not timeout.expired():
                raise
            return False
        return True

    async def park(self, task: Task) -> None:
        woken = asyncio.get_running_loop().create_future()

        def wake() -> None:
            _resolve(woken)

        try:
            task.listen(wake)
            await woken
        finally:
            task.unlisten(wake)

    async def wait_finished(self, task: Task, seconds: float, *, shield: bool = False) -> None:
        loop = asyncio.get_running_loop()
        over = loop.create_future()
        timer = loop.call_later(seconds, _resolve, over) if seconds < math.inf else None

        def look() -> None:
            if task.finished():
                _resolve(over)

        try:
            task.listen(look)
            look()
            await (_shielded(over) if shield else over)
        finally:
            task.unlisten(look)
            if timer is not None:
                timer.cancel()

    async def run_in_thread(self, function: Callable[[], T], *, shield: bool = False) -> T:
        """The loop's own executor would keep the process from ending until the thread had."""
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[outcome.Outcome[T]] = loop.create_future()

        def deliver(result: outcome.Outcome[T]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, ended, result)

        start_thread_soon(function, deliver, name="hsastream worker")
        try:
            await (_shielded(ended) if shield else ended)
        except asyncio.CancelledError:
            if not (shield and isinstance(ended.result(), outcome.Error)):  # which outranks it
                raise
        return ended.result().unwrap()

    @contextlib.asynccontextmanager
    async def serve(self, fd: int, step: Callable[[], object]) -> AsyncIterator[Spawn]:
        loop, running = asyncio.get_running_loop(), set[_Spawned]()

        def spawn(
            function: Callable[[], Awaitable[object]], done: Callable[[], object]
        ) -> _Spawned:
            return _Spawned(function, done, running)

        loop.add_reader(fd, step)
        try:
            with woken_by_signals(loop):
                yield spawn
        finally:
            loop.remove_reader(fd)
            for spawned in running:
                spawned.cancel()
            if tasks := [spawned.task for spawned in running]:
                await _shielded(asyncio.gather(*tasks, return_exceptions=True))

    def may_hold_up(self, task: object) -> bool:
        """asyncio does not record who waits for whom."""
        return True
