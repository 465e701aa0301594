"""Streams: work that runs in the order it was queued."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from hsastream.buffer import Buffer
from hsastream.future import Future
from hsastream.geometry import Grid, Size
from hsastream.hooks import Handler, Hooks, PrintHook
from hsastream.log import logger
from hsastream.loop import checkpoint, require_trio
from hsastream.scheduler.lane import Lane
from hsastream.scheduler.scheduler import LAUNCHES_PER_YIELD
from hsastream.shortcut import NOTHING
from hsastream.signal import Signal
from hsastream.staging import Array, Mover
from hsastream.submission import After, Launchable, Submission
from hsastream.transfer import Transfers

if TYPE_CHECKING:
    from hsastream.device import Device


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
        self._lane.timing = timing
        self._transfers = Transfers(Mover(self._lane, device._resources))
        logger().debug("stream_opened", stream=name)

    @enable_ki_protection
    async def launch(
        self,
        kernel: Launchable,
        /,
        *args: Any,
        grid: Grid | None = None,
        block: Size | None = None,
        shared: int = 0,
        after: After | None = NOTHING,
        signal: Signal | None = None,
        uses: Iterable[Buffer] | None = NOTHING,
    ) -> Future:
        """Queues a launch and returns its future. Waits only for room, never for dependencies.

        If this is cancelled, nothing was queued. It always checks for cancellation, but lets other
        tasks run only every 64th call, as that costs several launches.
        """
        scheduler, lane = self._scheduler, self._lane
        scheduler.budget = budget = scheduler.budget - 1
        try:
            await (checkpoint_if_cancelled() if budget > 0 else self._breathe())
        except RuntimeError:
            require_trio()
            raise
        queue = lane.direct
        if signal is None and uses is NOTHING and (queue is not None or (queue := lane.claim())):
            try:
                fast = kernel._fast  # called as a method, it would be looked up slowly
                future = fast(lane, queue, kernel, args, grid, block, shared, after)
            except AttributeError:
                future = None
            if future is not None:
                return future
        geometry = grid, block, shared
        launch = Submission(lane, self._hooks, kernel, args, geometry, after, signal, uses)
        if lane.obstacle() is not None:
            await lane.wait_room()
        return launch.submit()

    @enable_ki_protection
    def launch_nowait(
        self,
        kernel: Launchable,
        /,
        *args: Any,
        grid: Grid | None = None,
        block: Size | None = None,
        shared: int = 0,
        after: After | None = NOTHING,
        signal: Signal | None = None,
        uses: Iterable[Buffer] | None = NOTHING,
    ) -> Future:
        """As `launch`, but raises `trio.WouldBlock` when there is no room."""
        lane = self._lane
        if signal is None and uses is NOTHING and isinstance(kernel, Launchable):
            queue = lane.direct or lane.claim()
            if queue is not None:
                future = kernel._fast(lane, queue, kernel, args, grid, block, shared, after)
                if future is not None:
                    return future
        geometry = grid, block, shared
        launch = Submission(lane, self._hooks, kernel, args, geometry, after, signal, uses)
        if lane.obstacle() is not None:
            raise trio.WouldBlock
        return launch.submit()

    async def run(self, kernel: Launchable, /, *args: Any, **options: Any) -> Future:
        """`launch`, then wait. Returns the finished future."""
        future = await self.launch(kernel, *args, **options)
        await future
        return future

    async def _breathe(self) -> None:
        self._scheduler.check_caller()
        self._scheduler.budget = LAUNCHES_PER_YIELD
        if self._lane.direct is not None:
            self._lane.direct.reap()
        await checkpoint()

    async def copy(self, target: Buffer | Array, source: Buffer | Array, /) -> Future:
        """Queues a copy. One side may be on another device, or be a NumPy array.

        An array is never touched once this has returned or been cancelled: so a copy into an array
        returns when it has finished.
        """
        self._scheduler.check_caller()
        await checkpoint()
        return await self._transfers.copy(target, source)

    async def fill(self, buffer: Buffer, value: Any, /) -> Future:
        """Queues the setting of every item to `value`."""
        self._scheduler.check_caller()
        await checkpoint()
        return await self._transfers.fill(buffer, value)

    @enable_ki_protection
    async def wait_idle(self) -> None:
        """Waits for all that has been queued so far, and raises a failure among it."""
        self._scheduler.check_caller()
        require_trio()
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
        require_trio()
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
            if lane.failure is not None:
                lane.failure.forget()  # it is raised below, unless we leave for another reason
            logger().debug("stream_closed", stream=self.name, waited=waited)
        if waited and lane.failure is not None and not lane.failure.raised:
            lane.failure.throw()

    def __repr__(self) -> str:
        return f"<Stream {self.name}>"
