"""The handle to queued work."""

from __future__ import annotations

from collections.abc import Generator
from threading import get_ident
from typing import TYPE_CHECKING, Any

from trio.lowlevel import checkpoint, current_statistics, enable_ki_protection

from hsastream.loop import require_trio
from hsastream.native._core import lib
from hsastream.scheduler.faults import describe
from hsastream.scheduler.queue import Queue
from hsastream.scheduler.scheduler import LAUNCHES_PER_YIELD
from hsastream.scheduler.work import Work

if TYPE_CHECKING:
    from hsastream.kernel import Kernel
    from hsastream.stream import Stream

# About what a sleep and a wake-up through the event loop would cost.
_SPIN_NANOSECONDS = 40_000
_FIRST_SPIN_NANOSECONDS = 8_000
_GRAPH_SPIN_NANOSECONDS = 150_000  # outlasts a chain of a hundred short kernels


class Future(Work):
    """Something to wait on. Any number of tasks may; dropping it leaves the work running."""

    kernel: Kernel | None  # None for a copy or a fill; of a graph, the last
    _label = ""  # what it is, if it is no launch
    _times: tuple[float, float] | None = None
    _began: Future | None = None  # the first part of its graph

    @property
    def stream(self) -> Stream:
        assert self._lane is not None
        stream: Stream = self._lane.stream
        return stream

    @enable_ki_protection
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        assert self._lane is not None
        self._lane.scheduler.check_caller()
        return self._resolved()

    @enable_ki_protection
    async def wait(self) -> None:
        """Waits for the work and raises its failure. Cancelling this leaves the work running."""
        await self

    @enable_ki_protection
    def __await__(self) -> Generator[Any, None, None]:
        scheduler = self._lane.scheduler  # type: ignore[union-attr]
        scheduler.budget = LAUNCHES_PER_YIELD
        scheduler.yields = yields = scheduler.yields + 1
        try:
            if scheduler.hook_tasks or scheduler.forked or scheduler.thread != get_ident():
                scheduler.check_caller()
                scheduler.check_not_in_hook()
            yield from checkpoint().__await__()  # the kernel runs meanwhile
        except RuntimeError:
            scheduler.check_caller()
            require_trio()
            raise
        queue = self._queue
        if queue is None or self._held or self._position > queue.reap():
            if queue is not None and not self._held and scheduler.yields == yields:
                self._spin(queue)
            while not self._resolved():
                yield from self._changed().__await__()
        if self._failure is not None:
            self._failure.throw()

    def _spin(self, queue: Queue) -> None:
        """Only while no other task is ready. Asking trio that costs as much as the first spin."""
        ring, position = queue.ring, self._position
        ended = lib.hs_spin(ring, position, _FIRST_SPIN_NANOSECONDS)
        if not ended and not current_statistics().tasks_runnable:
            lib.hs_spin(
                ring, position, _GRAPH_SPIN_NANOSECONDS if self._kernels else _SPIN_NANOSECONDS
            )

    @property
    def duration(self) -> float:
        """Seconds on the device. For finished work of a stream opened with `timing=True`."""
        if not self.done():
            raise RuntimeError("the work has not finished: await it before asking its duration")
        if self._failure is not None:
            self._failure.throw()
        if self._times is None:
            raise RuntimeError("the work was not timed: open its stream with timing=True")
        start = self._began._times if self._began is not None else None
        return self._times[1] - (start or self._times)[0]

    def _record_times(self) -> None:
        """Reads the device's timestamps as the packet retires, before its slot is reused."""

        def retired() -> bool:
            queue = self._queue
            return self._failure is not None or (
                queue is not None and queue.retired >= self._position
            )

        def read() -> None:
            if self._failure is None and self._queue is not None:
                self._times = self._queue.consumer.times(self._position)

        self._when(retired, read)

    def __repr__(self) -> str:
        return f"<Future of {describe(self)}>"
