"""The handle to queued work."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from trio.lowlevel import checkpoint, current_statistics, enable_ki_protection

from hsastream.loop import require_trio
from hsastream.native._core import lib
from hsastream.scheduler.faults import describe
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
        assert self._lane is not None
        scheduler = self._lane.scheduler
        scheduler.check_caller()
        if scheduler.hook_tasks:
            scheduler.check_not_in_hook()
        scheduler.budget = LAUNCHES_PER_YIELD
        # All that can be done while the kernel runs comes first, and the reaping is left to later.
        scheduler.yields = yields = scheduler.yields + 1
        try:
            await checkpoint()
        except RuntimeError:
            require_trio()
            raise
        queue = self._queue
        if queue is not None and not self._held and self._position > queue.reap():
            # Asking trio whether any task is ready costs about as much as the first spin.
            patience = _GRAPH_SPIN_NANOSECONDS if self._kernels else _SPIN_NANOSECONDS
            ended = scheduler.yields == yields and (
                lib.hs_spin(queue.ring, self._position, _FIRST_SPIN_NANOSECONDS)
                or (
                    not current_statistics().tasks_runnable
                    and lib.hs_spin(queue.ring, self._position, patience)
                )
            )
            if ended and self._failure is None and not queue.watched:
                return
        while not self._resolved():
            await self._changed()
        if self._failure is not None:
            self._failure.throw()

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()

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
