"""One submission of an Op: where it stands, who listens for it, and why it failed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from hsastream.engine.tracebacks import detach
from hsastream.native import _launch

# A Task's states, in the order that it passes through them. It may skip any but the last.
WAITING = 0  # in its stream's backlog
QUEUED = 1  # in a ring
ON_HOST = 2  # a fence whose turn has come, or a launch whose output has yet to reach its hook
FINISHED = 3

Listener = Callable[[], object]


class _Stored:
    """An error that is kept for later, and so must not keep the frames that it has passed."""

    def __init__(self, error: BaseException) -> None:
        detach(error)
        self.error = error
        self.traceback: TracebackType | None = error.__traceback__


_raised: weakref.WeakSet[_Stored] = weakref.WeakSet()


def detach_raised() -> None:
    """Raising a stored error gives it its callers' frames, and with them their buffers."""
    with contextlib.suppress(KeyError):  # another thread's device may take the last
        while _raised:
            detach(_raised.pop().error)


class Failure:
    """An error, and whether the program has been told. Each stream that it reaches has its own."""

    def __init__(self, error: BaseException, cause: Failure | None = None) -> None:
        self.error = error
        self.cause = cause
        self.raised = False
        # Has its device tick, which calls `detach_raised`.
        self.wake: Listener | None = cause.wake if cause else None
        self.ledger: dict[Failure, None] = {}  # where it is listed until it is raised
        self._stored: _Stored = cause._stored if cause else _Stored(error)  # noqa: SLF001

    @classmethod
    def known(cls, error: BaseException, wake: Listener | None = None) -> Failure:
        """For what the program brought about itself, and so need not be told of."""
        failure = cls(error)
        failure.raised, failure.wake = True, wake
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
        _raised.add(self._stored)
        if self.wake is not None:
            self.wake()
        raise self.error.with_traceback(self._stored.traceback)


class Task(_launch.Task):
    """Failed work finishes in its turn like any other, so waiting for it orders what follows."""

    __slots__ = ()
    failure: Failure | None

    def finished(self) -> bool:
        return self.state == FINISHED

    def resolved(self) -> bool:
        """Whether its outcome is known, and all that it printed has been heard."""
        return self.state == FINISHED or (self.failure is not None and self.session is None)

    def predecessors(self) -> list[Task]:
        """The Tasks that it comes directly after, on its own stream and on others."""
        earlier = (self.previous, *(self.needs or ()), *(self.follows or ()))
        return [each for each in earlier if each is not None]

    def listen(self, listener: Listener, *, wake: bool = True) -> None:
        """Calls `listener` after each change, and perhaps at other times, until this finishes.

        Without `wake`, the end of its packets is noticed only when something else looks.
        """
        if self.listeners is None:
            self.listeners = {}
        self.listeners[listener] = None
        if self.state == FINISHED:  # as when a signal handler has reaped it since the caller looked
            self.due.append(self)
            if self.order is not None:
                self.order.engine.calls.wake()
        elif wake:
            self.want()

    def unlisten(self, listener: Listener) -> None:
        if self.listeners is not None:
            self.listeners.pop(listener, None)
            if not self.listeners:
                self.listeners = None
                self.release()

    def when_finished(self, action: Listener) -> None:
        if self.state == FINISHED:
            action()
        else:
            self.listen(lambda: self.state == FINISHED and action())

    def notify(self) -> None:
        """A listener can be called twice for one change, so an interruption loses nothing."""
        final = self.state == FINISHED
        if self.listeners:
            for listener in tuple(self.listeners):
                listener()
        if self.failure is not None and self.dependents:
            for listener in tuple(self.dependents):
                listener()
            self.dependents = None
        if final:
            self.listeners = self.dependents = None
