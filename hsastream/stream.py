"""Streams: work that runs in the order it was queued."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from hsastream import launch_log
from hsastream.backends.base import Talk
from hsastream.buffer import Buffer
from hsastream.errors import ArgumentError
from hsastream.future import Future
from hsastream.geometry import Grid, Size
from hsastream.hooks import Handler, Hooks, PrintHook
from hsastream.kernel import Bound, Kernel, used_buffers
from hsastream.log import logger
from hsastream.parameters import describe
from hsastream.scheduler.lane import Lane
from hsastream.scheduler.queue import Queue
from hsastream.scheduler.scheduler import LAUNCHES_PER_YIELD
from hsastream.scheduler.talk import Conversation
from hsastream.scheduler.work import Work
from hsastream.signal import Signal
from hsastream.transfer import Array, Transfers

if TYPE_CHECKING:
    from hsastream.device import Device

Launchable = Kernel | Bound
After = Iterable[Future | Signal] | Future | Signal


@dataclass(frozen=True)
class StreamStatistics:
    in_flight: int  # published to a queue, and not yet completed
    backlog: int  # accepted, and waiting on the host


class Stream:
    """Made by `device.open_stream`. Leaving its `async with` normally waits for its work; under
    cancellation or an exception it returns at once, and discards what is not yet published."""

    def __init__(
        self,
        device: Device,
        name: str,
        on_print: PrintHook | None,
        handlers: Mapping[int, Handler] | None,
        timing: bool,
    ) -> None:
        self.device, self.name = device, name
        self._scheduler = device._scheduler
        self._lane = Lane(self._scheduler, self)
        self._hooks = Hooks(self, on_print, handlers)
        self._timing = timing
        logger().debug("stream_opened", stream=name)

    @cached_property
    def _transfers(self) -> Transfers:
        return Transfers(self._lane, self.device._resources, self._timing)

    @enable_ki_protection
    async def launch(
        self,
        kernel: Launchable,
        /,
        *args: Any,
        grid: Grid | None = None,
        block: Size | None = None,
        shared: int = 0,
        after: After = (),
        signal: Signal | None = None,
        uses: Iterable[Buffer] = (),
    ) -> Future:
        """Queues a launch and returns its future. Waits only for room, never for dependencies.

        If this is cancelled, nothing was queued. It always checks for cancellation, but lets other
        tasks run only every 64th call, as that costs several launches.
        """
        scheduler, lane = self._scheduler, self._lane
        scheduler.budget = budget = scheduler.budget - 1
        if budget > 0:
            await checkpoint_if_cancelled()
        else:
            await self._breathe()
        if not (after or uses) and signal is None:
            queue = lane.direct or self._claim()
            if queue is not None:
                try:
                    future = kernel._fast(lane, queue, kernel, args, grid, block, shared)
                except AttributeError:
                    future = None
                if future is not None:
                    return future
        launch = self._prepare(kernel, args, grid, block, shared, after, signal, uses)
        await lane.wait_room()
        return launch()

    @enable_ki_protection
    def launch_nowait(
        self,
        kernel: Launchable,
        /,
        *args: Any,
        grid: Grid | None = None,
        block: Size | None = None,
        shared: int = 0,
        after: After = (),
        signal: Signal | None = None,
        uses: Iterable[Buffer] = (),
    ) -> Future:
        """As `launch`, but raises `trio.WouldBlock` when there is no room."""
        lane = self._lane
        if not (after or uses) and signal is None and isinstance(kernel, Launchable):
            queue = lane.direct or self._claim()
            if queue is not None:
                future = kernel._fast(lane, queue, kernel, args, grid, block, shared)
                if future is not None:
                    return future
        launch = self._prepare(kernel, args, grid, block, shared, after, signal, uses)
        if lane.obstacle() is not None:
            raise trio.WouldBlock
        return launch()

    async def run(self, kernel: Launchable, /, *args: Any, **options: Any) -> Future:
        """`launch`, then wait. Returns the finished future."""
        future = await self.launch(kernel, *args, **options)
        await future.wait()
        return future

    async def _breathe(self) -> None:
        self._scheduler.check_caller()
        self._scheduler.budget = LAUNCHES_PER_YIELD
        if self._lane.direct is not None:
            self._lane.direct.reap()
        await checkpoint()

    def _claim(self) -> Queue | None:
        return None if self._timing or self.device._logs_launches else self._lane.claim()

    def _prepare(
        self,
        kernel: Launchable,
        args: tuple[Any, ...],
        grid: Grid | None,
        block: Size | None,
        shared: int,
        after: After,
        signal: Signal | None,
        uses: Iterable[Buffer],
    ) -> Callable[[], Future]:
        """Makes every check, and returns the step that queues the launch, which cannot fail."""
        self._lane.check_open()
        if not isinstance(kernel, Launchable):
            raise ArgumentError(
                f'expected a kernel, as from module["name"], not {describe(kernel)}'
            )
        if kernel._scheduler is not self._scheduler:
            raise ArgumentError(f"{kernel!r} was loaded on another device than {self.device!r}")
        if isinstance(kernel, Kernel):
            kernel = Bound(kernel, args, grid, block, shared)
        elif args or grid is not None or block is not None or shared:
            raise ArgumentError(f"{kernel!r} already has its arguments and geometry")
        waits = list(after) if isinstance(after, Iterable) else [after]
        for wait in waits:
            if not isinstance(wait, Future | Signal):
                raise ArgumentError(f"after= takes futures and signals, not {describe(wait)}")
        if signal is not None and not isinstance(signal, Signal):
            raise ArgumentError(f"signal= takes a device.signal(...), not {describe(signal)}")
        used = [] if uses == () else used_buffers(kernel.kernel, uses)
        return partial(self._submit, kernel, waits, signal, used)

    def _submit(
        self, bound: Bound, after: list[Future | Signal], signal: Signal | None, used: list[Buffer]
    ) -> Future:
        future = Future()
        future.kernel = bound.kernel
        if self.device._logs_launches:
            launch_log.record(bound, self.name)
        needs: list[Work] = [wait._watch() if isinstance(wait, Signal) else wait for wait in after]
        write = partial(bound._write, timed=self._timing)
        writes, follows, module = bound._writes + used, [], bound.kernel.module
        if talk := bound._plan.talk:
            write = partial(self._write_talking, bound, future)
            if Talk.ALONE in talk:
                follows, module._last_alone = [module._last_alone], future
        self._lane.submit(
            future, write, writes, reads=bound._reads, writes=writes, needs=needs, follows=follows
        )
        if self._timing:
            future._record_times()
        if signal is not None:
            signal._count(future)
        return future

    def _write_talking(self, bound: Bound, future: Future, queue: Queue) -> int:
        plan = bound._plan.connected(bound.kernel._entry, queue)
        if position := bound._write(queue, self._timing, plan):
            # What can fail on the host, or must be heard first, holds back what comes after it.
            hold = plan.talk != Talk.PRINTS or self._hooks.on_print is not None
            conversation = Conversation(future, self._hooks, hold=hold)
            self._scheduler.switchboard.begin(queue, position, conversation)
        return position

    async def copy(self, target: Buffer | Array, source: Buffer | Array, /) -> Future:
        """Queues a copy. Either side may be a NumPy array, which is never touched once this has
        returned or been cancelled: so a copy into an array returns when it has finished."""
        await checkpoint()
        return await self._transfers.copy(target, source)

    async def fill(self, buffer: Buffer, value: Any, /) -> Future:
        """Queues the setting of every item to `value`."""
        await checkpoint()
        return await self._transfers.fill(buffer, value)

    @enable_ki_protection
    async def wait_idle(self) -> None:
        """Waits for all that has been queued so far, and raises a failure among it."""
        self._scheduler.check_caller()
        self._scheduler.check_not_in_hook()
        last = self._lane.last
        await (last.wait() if isinstance(last, Future) and last._failure is None else checkpoint())
        await last._wait_finished()
        failure = self._lane.failure
        if failure is not None and (not failure.raised or self._lane.broken):
            failure.throw()

    def statistics(self) -> StreamStatistics:
        self._scheduler.check_caller()
        lane, queues = self._lane, self._scheduler.queues
        queues.reap()
        in_flight = sum(work._lane is lane for queue in queues.all for work in queue.works)
        return StreamStatistics(in_flight, len(lane.backlog))

    async def __aenter__(self) -> Stream:
        self._lane.check_open()
        return self

    @enable_ki_protection
    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        lane, waited = self._lane, False
        try:
            if kind is None:
                self._scheduler.check_not_in_hook()
                lane.close(discard=False)
                await checkpoint()
                await lane.last._wait_finished()
                waited = True
        finally:
            lane.close(discard=not waited)
            logger().debug("stream_closed", stream=self.name, waited=waited)
        if waited and lane.failure is not None and not lane.failure.raised:
            lane.failure.throw()

    def __repr__(self) -> str:
        return f"<Stream {self.name}>"
