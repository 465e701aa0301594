"""A stream's work, in order: published when what it waits for allows, else kept in a backlog.

Only work that is sure to be able to run enters a ring. Work that waits for something unpublished
holds no slot, slab block or queue; otherwise streams that share queues could deadlock.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from hsastream.backends.base import Priority
from hsastream.engine.counter import Counter
from hsastream.engine.ops import Kind, has_moved, mark_op, with_accesses
from hsastream.engine.queues import KEPT_TASKS, Queue, QueuePool
from hsastream.engine.rpc import Hooks
from hsastream.engine.task import FINISHED, ON_HOST, WAITING, Failure, Task
from hsastream.errors import ArgumentError, ClosedResourceError, Discarded, Error, WouldBlock
from hsastream.native import _launch
from hsastream.native._launch import Op

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

_SPOILED = (
    "Bytes that it should have written raise this for every reader, kernels included, until a "
    "fill, a copy or a launch with hs.output(buffer) replaces them. For globals, compile again."
)


class Order(_launch.Order):
    """Without a priority it is the device's own, for an upload, a download or a `zeros`."""

    engine: Engine
    queues: QueuePool
    queue: Queue
    last: Task | None
    backlog: deque[Task]
    hooks: Hooks
    failure: Failure | None
    stream: Any = None  # what users know it by
    broken = False  # by a fault on the device, so that all later work fails too
    closed = False
    initialises = False  # whether it writes all of a new buffer, before any other work on that
    traceable = True
    _recalled: tuple[int, Failure] | None = None  # the serial from which its work is unwanted
    _obstacle: Task | None = None  # what the first of the backlog is waiting for
    _watched: Task | None = None  # the Task whose needs will tell us if they fail

    def screen(
        self,
        op: Op,
        needs: list[Task] | None,
        signal: Counter | None,
        unlimited: bool | None,
    ) -> Task | None:
        """Raises if `submit` must refuse. It submits what has to go in another form."""
        self._admit(op)
        if not unlimited and self.full():
            raise WouldBlock(f"{self.stream!r} is {self.pending:,} launches ahead of the device")
        if op.kind == Kind.CALL:
            return op.call(self, op, needs, signal)  # type: ignore[no-any-return]
        if self.engine.observers and op.steps is not None:
            parts: Sequence[Op] = op.steps()
        elif op.kind == Kind.PARTS:
            parts = op.parts
        elif op.hides and not op.listed and self.queues.exposed:
            parts = [with_accesses(op, self.queues.exposed.accesses(op), listed=True)]
        else:
            return None
        return self._submit_parts(parts, needs, signal)

    def _admit(self, op: Op) -> None:
        self.check_open()
        if op.engine is not self.engine:
            raise ArgumentError(f"{op.subject!r} is on another device than {self.stream!r}")
        if self.failure is not None and self.failure.raised:
            self.failure = self._take_on(self.failure) if self.broken else None
        self.traced = self.engine.traced and self.traceable
        self.open = self.failure is None and not self.traced

    def submit_on(
        self, op: Op, stream: int, needs: list[Task] | None = None, signal: Counter | None = None
    ) -> Task | None:
        """Runs a launch or a mark on another library's stream now, or else does nothing."""
        queues = self.queues
        if not (self.open and queues.direct and op.engine is self.engine):
            self._admit(op)
            if not queues.watched:
                queues.watch()
            if self.failure is not None:
                return None
        task: Task | None = self.start_on(op, stream, needs)
        if task is not None:
            if signal is not None:
                signal.count(task)
                task.release()
            for observer in self.engine.observers:
                observer.submitted(task)
        return task

    def retract(self, task: Task, needs: list[Task]) -> None:
        """Leaves a Task of the backlog with nothing to do but to keep others in their order."""
        if self._watched is task:
            self._stop_watching()
        task.op, task.needs = mark_op(self.engine, "cancelled", []), needs
        self.engine.due.append(task)
        self.wake()

    def check_open(self) -> None:
        # A stream that has yet to hear why the device was lost learns it from its futures.
        self.engine.check_open(allow_lost=self.failure is not None and not self.failure.raised)
        if self.closed:
            raise ClosedResourceError(f"{self.stream!r} is closed: open another")

    def full(self) -> bool:
        if self.pending >= self.queues.pending_limit:
            self.queues.reap()
        return self.pending >= self.queues.pending_limit

    def room_maker(self) -> Task:
        """Work to wait for when full: far enough in that the wake-up pays for many launches."""
        tasks = [task for task in self.queue.tasks() if task.order is self] if self.queue else []
        first = self.backlog[0] if self.backlog else self.last
        return tasks[len(tasks) // 4] if tasks else _unfinished_before(first)

    def _submit_parts(
        self,
        parts: Sequence[Op],
        needs: list[Task] | None,
        signal: Counter | None,
    ) -> Task:
        """A graph is accepted whole, even if that takes the stream past its limit."""
        tasks: list[Task] = []
        for part in parts:
            counter = signal if len(tasks) == len(parts) - 1 else None
            if tasks:
                tasks[-1].release()
            tasks.append(self.submit(part, None if tasks else needs, counter, True))
        first, last = tasks[0], tasks[-1]
        if self.timed and last is not first:
            last.when_finished(lambda: span_times(first, last))
        return last

    def held(self, task: Task) -> None:
        """A Task has joined the backlog, from which it may well start at once."""
        engine = self.engine
        engine.backlogged[self] = None
        for observer in engine.observers:
            observer.submitted(task)
        if task.failure is not None:
            self._fail_waiting(task, task.failure)
        if self.backlog[0] is task:
            engine.ready[self._advance] = None
        engine.settle()

    def _take_on(self, cause: Failure) -> Failure:
        if self.failure is None or self.failure.raised or self.failure.error is not cause.error:
            self.failure, self.open = cause.spread(), False
            if self.stream is not None and not (self.closed or self.engine.closed):
                self.engine.remember(self.failure)  # for a stream that is never closed
        return self.failure

    def fail(self, task: Task, cause: Failure) -> None:
        """Fails a Task, and all that is behind it in the backlog."""
        if task.failure is None:
            self._fail_backlog(failure := self._take_on(cause), task.serial)
            task.fail(failure)  # last, so that a second try after an interruption does it all

    def _fail_backlog(self, failure: Failure, serial: int = 0) -> None:
        for task in reversed(self.backlog):
            if task.state == WAITING and task.serial >= serial:
                self._fail_waiting(task, failure)
        if self.backlog:
            self.wake()

    def _fail_waiting(self, task: Task, failure: Failure) -> None:
        """It will never run, so it lets go of its buffers and of what it needed."""
        task.fail(failure)
        if self._watched is task:
            self._stop_watching()
        task.op = task.needs = None  # type: ignore[assignment]

    def _discarded(self, reason: str) -> Failure:
        return Failure.known(Discarded(f"{reason}. {_SPOILED}"), self.engine.calls.wake)

    def cut_short(self, work: object) -> Failure:
        """For cancelled work that has outlasted the grace. One failure serves all its parts."""
        if self.failure is not None and not self.failure.raised:
            return self.failure
        return self._discarded(f"{work} was cancelled, and stopped after `grace`")

    def withdraw(self, task: Task, reason: str) -> None:
        """Gives up a copy that the host was to drive, and leaves the stream as it is."""
        failure = self._discarded(reason)
        if task.state == WAITING:
            self._fail_waiting(task, failure)
            self.wake()
        elif not task.finished():
            task.fail(failure)

    def close(self, *, discard: bool) -> None:
        self.closed, self.open = True, False
        if discard and self.stream is not None:
            self.hooks.stop()
        if discard and (self.backlog or self.pending > KEPT_TASKS):
            who = "the device" if self.stream is None else repr(self.stream)
            failure = self._discarded(f"{who} closed before this could start")
            self._fail_backlog(failure)
            if self.pending > KEPT_TASKS and self._recalled is None:
                self._recall(failure)
        self.engine.settle()

    def _recall(self, failure: Failure) -> None:
        own = [task for each in self.queues.all for task in each.unfinished() if task.order is self]
        unwanted = sorted(own, key=attrgetter("serial"))[KEPT_TASKS:]
        if unwanted:
            self._recalled = unwanted[0].serial, failure
        for queue, run in groupby(unwanted, attrgetter("queue")):
            tasks = list(run)
            queue.recall(tasks[0].first, tasks[-1].position)

    def recalls(self, task: Task) -> Failure | None:
        """Why one of its Tasks in a ring should not start, if that can still be helped."""
        serial, failure = self._recalled or (0, None)
        return failure if task.serial >= serial else None

    def wake(self) -> None:
        self.engine.soon(self._advance)

    def _take_turn(self) -> None:
        try:
            self.has_turn = True
            self._advance()
        finally:
            self.has_turn = False

    def _advance(self) -> None:
        """Starts the backlog from its head, until something has to be waited for."""
        if self._obstacle is not None:
            self._obstacle.unlisten(self.wake)
            self._obstacle = None
        if not self.queues.watched:
            self.queues.watch()
        while self.backlog:
            task = self.backlog[0]
            if task.state == WAITING and not self._start(task):
                self.engine.backlogged[self] = None
                return
            self.backlog.popleft()
        self._stop_watching()
        self.engine.backlogged.pop(self, None)
        self.queues.leave_line(self.priority, self._take_turn)

    def _start(self, task: Task) -> bool:
        """Takes the Task out of the backlog's hands, or arranges to be woken when that may work."""
        if task.failure is None and task.op.borrows and task.op.call is None:
            self._check_tensors(task)
        if self._publish(task):
            return True
        self._watch_needs(task)
        if (earlier := _last_unfinished(task)) is None:
            self._check_needs()
        if task.failure is None and task.op.kind != Kind.FENCE:
            if earlier is None and self.priority != Priority.OWN:
                self.queues.wait_for_idle(self.priority, self._take_turn)
                return False
            if (earlier := self._wake_point(earlier)) is None:
                self.wake()  # the ring has drained meanwhile
                return False
        if earlier is not None:
            self._obstacle = earlier
            # Work that has yet to start tells us when it does, and can then be followed.
            earlier.listen(self.wake, wake=earlier.state != WAITING)
        elif task.failure is None:
            self.engine.on_host[task] = None
            task.move(ON_HOST)
        else:
            task.move(FINISHED)
        return earlier is None

    def _check_tensors(self, task: Task) -> None:
        if any(has_moved(span) for span, _ in task.op.tensors or ()):
            error = ArgumentError(
                f"{task.op.subject}: a tensor was given other memory while this waited its turn"
            )
            self.fail(task, self.engine.new_failure(error))

    def _publish(self, task: Task) -> bool:
        if task.failure is not None or task.op.kind == Kind.FENCE:
            return False
        # Such a link is made for a position, so no wait may come before it.
        if task.op.rpc and task.op.signature.entry.links_each_launch and _last_unfinished(task):
            return False
        try:
            return self.queues.start(task)
        except Error as error:
            self.fail(task, self.engine.new_failure(error))
            return False

    def _wake_point(self, earlier: Task | None) -> Task | None:
        """When a ring is full, waiting for its last Task would leave the device idle."""
        queue = self.queues.transfers if earlier is None else self.queue
        if earlier is not None and (
            earlier.settles_on_host or not queue or earlier is not queue.last
        ):
            return earlier
        tasks: list[Task] = queue.tasks()
        return tasks[len(tasks) // 4] if tasks else None

    def _watch_needs(self, task: Task) -> None:
        """A failure of what it needs must reach it even while it waits for something else."""
        if self._watched is not task:
            self._stop_watching()
            for need in task.needs or ():
                if not need.finished():
                    need.dependents = need.dependents or {}
                    need.dependents[self._check_needs] = None
            self._watched = task
            self._check_needs()

    def _check_needs(self) -> None:
        if (task := self._watched) is not None and task.state == WAITING:
            for need in task.needs or ():
                if need.failure is not None:
                    if need.failure.raised and task.op.kind in (Kind.KERNEL, Kind.REPLAY):
                        _explain_spoiled(need.failure.error)
                    self.fail(task, need.failure)
                    return

    def _stop_watching(self) -> None:
        for need in (self._watched.needs or ()) if self._watched else ():
            if need.dependents is not None:
                need.dependents.pop(self._check_needs, None)
        self._watched = None


def _explain_spoiled(error: BaseException) -> None:
    if _SPOILED not in (*getattr(error, "__notes__", ()), str(error)[-len(_SPOILED) :]):
        error.add_note(_SPOILED)


def _last_unfinished(task: Task) -> Task | None:
    """The latest Task that this one has yet to wait for. Those on other streams come first."""
    for tasks in (task.needs, task.follows):
        while tasks and tasks[-1].finished() and tasks[-1].failure is None:
            tasks.pop()
        for earlier in reversed(tasks or ()):
            if not earlier.finished():
                return earlier
    return task.previous if task.previous is not None and not task.previous.finished() else None


def _unfinished_before(task: Task | None) -> Task:
    assert task is not None
    return task.previous if task.previous is not None and not task.previous.finished() else task


def span_times(first: Task, last: Task) -> None:
    if first.times is not None and last.times is not None:
        last.times = (first.times[0], last.times[1])
