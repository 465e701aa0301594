"""The handle to queued work."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, final

from hsastream.api.kernel import Kernel
from hsastream.engine.blame import describe
from hsastream.engine.task import Task
from hsastream.native._launch import wrap
from hsastream.public import Public
from hsastream.runtime.loops import protected

if TYPE_CHECKING:
    from hsastream.api.stream import Stream


@final
class Future(Public[Task]):
    """Something to wait on: a launch, a copy, a fill or a graph that has been queued.

    ``await future`` is the same as ``await future.wait()``. Any number of tasks may wait, and
    dropping a future leaves its work running. A failure that nobody waits for is raised when its
    stream closes.
    """

    __slots__ = ()

    @property
    def kernel(self) -> Kernel | None:
        """The kernel that was launched, or a graph's last. None for a copy or a fill."""
        return self._owner if isinstance(self._owner, Kernel) else None

    @property
    def stream(self) -> Stream:
        """The `Stream` that the work was queued on."""
        stream: Stream = self._inner.order.stream
        return stream

    @protected
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        order = self._inner.order
        order.engine.check_caller()
        if not self._inner.resolved():
            order.queues.reap()
        return self._inner.resolved()

    async def wait(self) -> None:
        """Waits for the work, and never for work that was queued after it.

        All that a launch printed has been delivered by then. Cancelling the wait leaves the work
        running.

        Raises:
          KernelFault: if the work faulted, or depended on work that did.
          Discarded: if it, or work that it needed, was dropped by a cancelled stream.
          Exception: whatever a hook or a handler raised for this launch.
        """
        await self

    def __await__(self) -> Generator[Any, None, None]:
        task = self._inner
        waiting: Generator[Any, None, None] = task.order.engine.owner.wait(task, self).__await__()
        return waiting

    @property
    def duration(self) -> float:
        """Seconds on the device.

        Raises:
          RuntimeError: if the work has not finished, or its stream lacks ``timing=True``.
        """
        task = self._inner
        if not self.done():
            raise RuntimeError("the work has not finished: await it before asking its duration")
        if task.failure is not None:
            task.failure.throw()
        if task.times is None:
            raise RuntimeError("the work was not timed: open its stream with timing=True")
        return task.times[1] - task.times[0]

    def __repr__(self) -> str:
        return f"<Future of {describe([self.kernel] if self.kernel else [], self.stream)}>"


def future_of(task: Task) -> Future:
    """For work in flight: the future that the program holds, if it still does."""
    future: Future = task.future or wrap(Future, task, task.op.subject)
    return future
