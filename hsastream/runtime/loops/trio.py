"""hsastream on trio."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

import trio
from trio import lowlevel

from hsastream.engine.task import Task
from hsastream.runtime.loops.base import Loop, Spawn

T = TypeVar("T")


@lowlevel.enable_ki_protection
async def _run(
    scope: trio.CancelScope, function: Callable[[], Awaitable[object]], done: Callable[[], object]
) -> None:
    try:
        with scope:
            if not scope.cancel_called:
                await function()
    finally:
        done()


@lowlevel.enable_ki_protection
async def _serve(fd: int, step: Callable[[], object], stop: trio.CancelScope) -> None:
    with stop:
        while True:
            await lowlevel.wait_readable(fd)
            step()


class TrioLoop(Loop):
    cancelled = trio.Cancelled
    checkpoint = staticmethod(lowlevel.checkpoint)
    checkpoint_if_cancelled = staticmethod(lowlevel.checkpoint_if_cancelled)
    sleep = staticmethod(trio.sleep)
    current_task = staticmethod(lowlevel.current_task)

    def call_soon(self, function: Callable[[], object]) -> None:
        lowlevel.current_trio_token().run_sync_soon(function)

    async def run_all(self, functions: Iterable[Callable[[], Awaitable[object]]]) -> None:
        async with trio.open_nursery() as nursery:
            for function in functions:
                nursery.start_soon(function)

    async def run_for(self, seconds: float, function: Callable[[], Awaitable[object]]) -> bool:
        with trio.move_on_after(seconds) as scope:
            await function()
        return not scope.cancelled_caught

    @lowlevel.enable_ki_protection
    async def park(self, task: Task) -> None:
        sleepers = [lowlevel.current_task()]

        def wake() -> None:
            if sleepers:
                lowlevel.reschedule(sleepers.pop())

        def abort(_: object) -> lowlevel.Abort:
            sleepers.clear()
            return lowlevel.Abort.SUCCEEDED

        try:
            task.listen(wake)
            await lowlevel.wait_task_rescheduled(abort)
        finally:
            sleepers.clear()
            task.unlisten(wake)

    @lowlevel.enable_ki_protection
    async def wait_finished(self, task: Task, seconds: float, *, shield: bool = False) -> None:
        with trio.move_on_after(seconds, shield=shield):
            while not task.finished():
                await self.park(task)

    @lowlevel.enable_ki_protection
    async def run_in_thread(self, function: Callable[[], T], *, shield: bool = False) -> T:
        # The default limiter could keep a device from closing while other threads wait for it.
        limiter = trio.CapacityLimiter(math.inf) if shield else None
        with trio.CancelScope(shield=shield):
            run = trio.to_thread.run_sync
            return await run(function, abandon_on_cancel=not shield, limiter=limiter)
        raise AssertionError("nothing cancels that scope")

    @contextlib.asynccontextmanager
    @lowlevel.enable_ki_protection
    async def serve(self, fd: int, step: Callable[[], object]) -> AsyncIterator[Spawn]:
        scopes: set[trio.CancelScope] = set()

        def spawn(
            function: Callable[[], Awaitable[object]], done: Callable[[], object]
        ) -> trio.CancelScope:
            def ended() -> None:
                scopes.remove(scope)
                done()

            scopes.add(scope := trio.CancelScope(shield=True))
            nursery.start_soon(_run, scope, function, ended)
            return scope

        async with trio.open_nursery() as nursery:
            nursery.start_soon(_serve, fd, step, stop := trio.CancelScope(shield=True))
            try:
                yield spawn
            finally:
                nursery.cancel_scope.shield = True  # so that leaving adds no cancellation
                for scope in (stop, *scopes):
                    scope.cancel()

    def may_hold_up(self, task: object) -> bool:
        current: lowlevel.Task | None = lowlevel.current_task()
        while current is not None and current is not task:
            current = current.parent_nursery.parent_task if current.parent_nursery else None
        return current is not None
