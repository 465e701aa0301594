"""Joins a device's engine to the event loop that opened it. Every wait goes through here."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from threading import get_ident
from typing import Any, TypeVar, cast

from hsastream.backends.base import Memory
from hsastream.engine.counter import Counter
from hsastream.engine.engine import Engine
from hsastream.engine.order import Order
from hsastream.engine.reuse import Tentative
from hsastream.engine.task import QUEUED, Task
from hsastream.engine.workers import Job
from hsastream.errors import OutOfMemory, WouldBlock
from hsastream.native._launch import Op, Pacer, Span
from hsastream.runtime import loops
from hsastream.runtime.loops import protected
from hsastream.runtime.loops.base import Loop, Spawn
from hsastream.runtime.polling import Poller

T = TypeVar("T")

CALLS_PER_YIELD = 64
_TICK_SECONDS = 0.1


class HookCall:
    """One call of a hook or a handler. The tasks that it starts inherit this."""

    __slots__ = ("running", "runtime", "task")

    def __init__(self, runtime: object, task: object) -> None:
        self.runtime = runtime
        self.task = task
        self.running = True


hook_call: ContextVar[HookCall | None] = ContextVar("hook_call", default=None)


class Runtime:
    """An open device, with its event loop. It is the engine's `Owner`."""

    device: object
    spawn: Spawn

    def __init__(
        self, engine: Engine, loop: Loop, future_of: Callable[[Task], object], grace: float
    ) -> None:
        self.engine, self.future_of, self.grace = engine, future_of, grace
        engine.owner = self
        self.pool = engine.resources.pool
        self._parts: dict[object, Any] = {}
        self.loop = loop
        self.hook_tasks = 0
        self._asyncio_loop = loops.running_asyncio_loop()
        self.pacer = pacer = Pacer()
        pacer.asyncio_loop, pacer.current_task = self._asyncio_loop, asyncio.current_task
        pacer.budget = CALLS_PER_YIELD
        self.trio_alone = self._asyncio_loop is None
        self._at_home = loops.home_check(loop)
        self._poller = Poller(engine.backend.worth_polling)
        self._ticking = False

    def part(self, kind: Callable[["Runtime"], T]) -> T:
        """The device's one object of a class from a layer above, which is made on first use."""
        if (part := self._parts.get(kind)) is None:
            part = self._parts[kind] = kind(self)
        return cast(T, part)

    def step(self) -> None:
        self.engine.step()
        if self.engine.queues.watched and not self._ticking and not self.engine.closed:
            self._ticking = True
            self.spawn(self._tick, self._stop_ticking)

    async def _tick(self) -> None:
        while self.engine.queues.watched:
            await self.loop.sleep(_TICK_SECONDS)
            self.engine.tick()

    def _stop_ticking(self) -> None:
        self._ticking = False
        if self.engine.queues.watched:
            self.engine.calls.wake()

    def caller(self) -> Loop:
        """The caller's loop, which must be one that also serves this device."""
        if get_ident() == self.engine.thread and not self.engine.forked and self._at_home():
            return self.loop
        self.engine.check_caller()
        loop = loops.current()
        if self._asyncio_loop is not None or loop is loops.ASYNCIO:
            served = loops.running_asyncio_loop() is self._asyncio_loop
            if not served and not self.engine.closed:
                raise RuntimeError(
                    "this device was opened on another event loop, which is not running: "
                    "use it from that loop, or open another device on this one"
                )
        return loop

    def check_not_in_hook(self) -> None:
        call = hook_call.get() if self.hook_tasks else None
        if call and call.running and call.runtime is self and self.loop.may_hold_up(call.task):
            raise RuntimeError(
                "a hook or handler cannot wait for this device's work, which may be waiting "
                "for it: pass the job to another task, through a channel or a queue"
            )

    def pace(self) -> Awaitable[None] | None:
        """Checks for cancellation, and now and then lets other tasks run. None needs no await."""
        if self.pacer.spend():
            return loops.TRIO.checkpoint_if_cancelled() if self.trio_alone else None
        if self.pacer.budget > 1 and loops.current() is loops.TRIO:  # asyncio's guest
            self.pacer.budget -= 1
            return loops.TRIO.checkpoint_if_cancelled()
        return self._breathe()

    async def _breathe(self) -> None:
        loop = self.caller()
        self.pacer.budget = CALLS_PER_YIELD
        self.engine.queues.reap()
        await loop.checkpoint()

    async def submit(
        self, order: Order, op: Op, needs: list[Task] | None = None, signal: Counter | None = None
    ) -> Task:
        """As `Order.submit`, but it waits for room."""
        while True:
            try:
                task: Task = order.submit(op, needs, signal)
                return task
            except WouldBlock:
                self.check_not_in_hook()
            await self.caller().park(order.room_maker())

    @protected
    async def wait(self, task: Task, future: object = None, raises: bool = True) -> None:
        """Waits until the Task is resolved. It is always a checkpoint, and keeps `future` alive."""
        loop = self.caller()
        if self.hook_tasks:
            self.check_not_in_hook()
        task.hurry()
        self.pacer.budget = CALLS_PER_YIELD
        self._poller.waits = number = self._poller.waits + 1
        await loop.checkpoint()  # the device works meanwhile
        if not task.reap():
            await self._poller.wait(loop, task, number)
        if self.engine.due:
            self.engine.settle()
        if raises and task.failure is not None:
            task.failure.throw()

    def wait_resolved(self, task: Task) -> Awaitable[None]:
        return self.wait(task, raises=False)

    @protected
    async def wait_finished(self, task: Task) -> None:
        """Until it has left the device, whether or not it failed. It may be no checkpoint."""
        loop = self.caller()
        if task.state == QUEUED:
            self.engine.queues.reap()
        while not task.finished():
            await loop.park(task)

    @protected
    async def result(self, job: Job[T]) -> T:
        await self.wait_finished(job)
        return job.unwrap()

    def run_blocking(self, function: Callable[[], T], then: Callable[[T], object]) -> Awaitable[T]:
        """Runs a call to the driver on a thread. The device outlasts it, and then calls `then`."""
        return self.result(self.engine.driver_threads.start(function, then))

    async def allocate(self, size: int, memory: Memory) -> Span:
        resources = self.engine.resources
        while (block := resources.take(size, memory)) is None:
            try:
                await self.result(resources.grow(size, memory, evict=False))
            except OutOfMemory:
                if (block := resources.take(size, memory)) is not None:
                    break
                await self.result(resources.grow(size, memory, evict=True))
        return block

    async def find_block(self, tentative: Tentative) -> None:
        with contextlib.suppress(OutOfMemory):  # then it takes the block that it has in reserve
            tentative.take(await self.allocate(tentative.size, "device"))


def runtime_of(engine: Engine) -> Runtime:
    return cast(Runtime, engine.owner)
