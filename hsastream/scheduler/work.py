"""One piece of work: where it stands, who listens for it, and why it failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import trio
from trio.lowlevel import enable_ki_protection

if TYPE_CHECKING:
    from hsastream.scheduler.lane import Lane
    from hsastream.scheduler.queue import Queue


class Failure:
    """An error, and whether the program has been told. Each lane that it reaches has its own."""

    def __init__(self, error: BaseException, cause: Failure | None = None) -> None:
        self.error = error
        self.cause = cause
        self.raised = False
        self.ledger: dict[Failure, None] = {}  # where it is listed until it is raised
        self._traceback: Any = cause._traceback if cause else error.__traceback__

    @classmethod
    def known(cls, error: BaseException) -> Failure:
        """For what the program brought about itself, and so need not be told of."""
        failure = cls(error)
        failure.raised = True
        return failure

    def spread(self) -> Failure:
        spread = Failure(self.error, self)
        if self.raised:
            spread.cause = None  # keeps the chain short on a stream that goes on failing
        return spread

    def forget(self) -> None:
        self.ledger.pop(self, None)

    def throw(self) -> NoReturn:
        failure: Failure | None = self
        while failure is not None:
            failure.raised = True
            failure.forget()  # its traceback would keep the callers' buffers
            failure = failure.cause
        raise self.error.with_traceback(self._traceback)


class Work:
    """Finished once the host no longer holds it and its packet, if it has one, has completed.

    Failed work finishes in order like any other, so waiting for it still orders what follows.
    There is no `__init__`, and the defaults live on the class, as a launch makes one of these.
    """

    _lane: Lane | None = None
    _queue: Queue | None = None
    _position = 0
    _held = 0  # how many things on the host it waits for
    _talking = False  # whether some of its output may not have reached the hook
    _failure: Failure | None = None
    _listeners: dict[Callable[[], object], None] | None = None
    _uses_memory = True  # work that cannot run need not wait for the kinds that use none
    kernel: Any = None
    _kernels: tuple[Any, ...] = ()  # of a graph, each with a packet of its own unless `_one_packet`
    _one_packet = False

    def _finished(self) -> bool:
        queue = self._queue
        if queue is not None and self._position > queue.retired and self._position > queue.reap():
            return False
        return not self._held

    def _resolved(self) -> bool:
        return self._finished() or (self._failure is not None and not self._talking)

    def _matters(self) -> bool:
        """Whether later work that touches the same memory has to know of this."""
        return not self._finished() or (self._failure is not None and not self._failure.raised)

    def _listen(self, listener: Callable[[], object]) -> None:
        """Calls `listener` once, when this is next published, failed or finished."""
        if self._listeners is None:
            self._listeners = {}
            if self._queue is not None:
                self._queue.watch(self._position)
        self._listeners[listener] = None

    def _notify(self) -> None:
        listeners, self._listeners = self._listeners, None
        for listener in listeners or ():
            listener()

    def _when(self, condition: Callable[[], bool], action: Callable[[], object]) -> None:
        def look() -> None:
            if condition():
                action()
            else:
                self._listen(look)

        look()

    def _release(self) -> None:
        self._held -= 1
        self._notify()

    def _fail(self, failure: Failure) -> None:
        if self._failure is None:
            self._failure = failure
            self._notify()

    @enable_ki_protection
    async def _changed(self) -> None:
        task = trio.lowlevel.current_task()

        def wake() -> None:
            trio.lowlevel.reschedule(task)

        def abort(_: object) -> trio.lowlevel.Abort:
            assert self._listeners is not None
            del self._listeners[wake]
            return trio.lowlevel.Abort.SUCCEEDED

        self._listen(wake)
        await trio.lowlevel.wait_task_rescheduled(abort)

    @enable_ki_protection
    async def _wait_finished(self) -> None:
        while not self._finished():
            await self._changed()


class Latch(Work):
    """A condition on the host, such as a signal's value. Once released it stays so."""

    _held = 1
    _uses_memory = False
