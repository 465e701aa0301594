"""Runs what would block the event loop on other threads."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import outcome

from hsastream.engine.task import ON_HOST, Task

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

T = TypeVar("T")

# Runs the first function on a thread, and there gives its outcome to the second.
StartThread = Callable[[Callable[[], Any], Callable[[outcome.Outcome[Any]], object]], object]


class Job(Task, Generic[T]):
    """A fence that completes when its function has returned. The device outlasts it."""

    result: outcome.Outcome[T]

    def unwrap(self) -> T:
        """The result, for any number of callers."""
        if isinstance(self.result, outcome.Error):
            raise self.result.error
        return self.result.value  # type: ignore[attr-defined, no-any-return]


class Workers:
    def __init__(self, engine: Engine, start_thread: StartThread, most: float) -> None:
        self._engine, self._start_thread = engine, start_thread
        self._spare = most
        self.jobs: dict[Job[Any], None] = {}  # that have not finished
        self.running: set[Job[Any]] = set()  # that have a thread, even if they were abandoned
        self._waiting: deque[Callable[[], object]] = deque()

    def start(
        self,
        function: Callable[[], T],
        then: Callable[[T], object] | None = None,
        *,
        essential: bool = False,
    ) -> Job[T]:
        """`then` gets the result on the event loop, whether or not anyone still waits for it.

        If the system refuses a thread, the job fails. An `essential` one blocks the event loop.
        """
        job: Job[T] = Job()
        job.due = self._engine.due
        job.move(ON_HOST)

        def deliver(result: outcome.Outcome[T]) -> None:
            self.running.discard(job)
            self._engine.calls.put(partial(self._finish, job, result, then))
            self._engine.calls.wake()

        def begin() -> None:
            try:
                self.running.add(job)
                self._start_thread(function, deliver)
            except (RuntimeError, MemoryError) as refusal:
                refusal.add_note("The process is at its limit of threads or of address space.")
                deliver(outcome.capture(function) if essential else outcome.Error(refusal))

        self._waiting.append(begin)
        self._engine.on_host[job] = self.jobs[job] = None
        self._start_waiting()
        return job

    def _start_waiting(self) -> None:
        while self._waiting and self._spare:
            self._spare -= 1
            self._waiting.popleft()()

    def _finish(
        self, job: Job[T], result: outcome.Outcome[T], then: Callable[[T], object] | None
    ) -> None:
        if job in self.jobs:
            job.result = result
            del self.jobs[job]
            self._spare += 1
            if then is not None and isinstance(result, outcome.Value):
                then(result.value)
        self._start_waiting()
        self._engine.complete(job)

    def abandon(self, error: BaseException) -> None:
        """Fails the jobs that are left, so that nobody waits for them."""
        self._waiting.clear()
        while self.jobs:
            job = self.jobs.popitem()[0]
            job.result = outcome.Error(error)
            self._engine.complete(job)
