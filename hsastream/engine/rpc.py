"""Carries what kernels ask of the host to the hooks of the stream that launched them."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Protocol

from hsastream.engine import blame
from hsastream.engine.task import QUEUED, Failure, Task
from hsastream.rpc.requests import CALL_FAILED, Abort, Call, Print, Request

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

_STDERR_KEPT = 3


class Hooks(Protocol):
    def behind(self) -> bool:
        """Whether its kernel should be made to wait."""

    def print(self, session: Session, request: Print) -> None: ...

    def call(self, session: Session, request: Call) -> None: ...

    def kernel_ended(self, session: Session) -> None:
        """Nothing more will come from this launch, and none of its calls needs an answer."""

    def refuse(self, session: Session) -> None:
        """Cancels this launch's calls, and answers no more of them."""

    def stop(self) -> None:
        """Calls no hook from now on, and cancels those that are running."""


class Session:
    """The requests of one launch. It begins with the first, so a silent launch costs nothing.

    The launch finishes only once its kernel has ended and all its messages have been delivered.
    """

    def __init__(self, engine: Engine, task: Task) -> None:
        self.task = task
        self.kernel = task.op.subject
        self.hooks: Hooks = task.order.hooks
        self.undelivered = 0
        self.refused = False
        self.stderr: deque[bytes] = deque(maxlen=_STDERR_KEPT)  # for the text of a fault
        self._engine = engine
        self._failure: Failure | None = None
        self._ended = False
        task.listen(self._look)
        task.session = self

    def fail(self, error: BaseException | Failure) -> Failure:
        """Takes effect as the launch finishes. If it never does, the device's close raises it."""
        if self._failure is None:
            new_failure = self._engine.new_failure
            self._failure = error if isinstance(error, Failure) else new_failure(error)
        return self._failure

    def abort(self, reason: str) -> None:
        self.fail(blame.kernel_fault(self._engine, [self.task], reason))

    def delivered(self) -> None:
        self.undelivered -= 1
        if not self.undelivered:
            self._look()

    def _look(self) -> None:
        task = self.task
        if task.state <= QUEUED or task.finished():
            return
        if not self._ended:
            self._engine.on_host[task] = None
            self.hooks.kernel_ended(self)
            self._ended = True
        if not self.undelivered:
            if self._failure is not None:
                task.order.fail(task, self._failure)
            task.session = None
            self._engine.complete(task)


def session_of(engine: Engine, task: Task) -> Session:
    """It begins now, if the launch has none yet."""
    session: Session = task.session or Session(engine, task)
    return session


def route(engine: Engine, task: Task | None, request: Request) -> None:
    """Hands a request to its launch, which is the Task in flight at its position."""
    if task is None or task.position != request.position or not task.op.rpc:
        # A kernel has written over the protocol's memory.
        if isinstance(request, Call):
            request.answer(CALL_FAILED % 2**64)
        return
    session = session_of(engine, task)
    if isinstance(request, Print):
        for observer in engine.observers:
            observer.printed(task, request.text)
        if request.stderr:
            session.stderr.append(request.text)
        session.hooks.print(session, request)
    elif isinstance(request, Abort):
        session.abort(request.reason)
    else:
        session.hooks.call(session, request)
