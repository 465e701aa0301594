"""A stream's work, in order: published when what it waits for allows, else kept in a backlog.

Only work that is sure to be able to run enters a ring. Work that waits for something unpublished
holds no slot, slab block or queue; otherwise streams that share queues could deadlock.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hsastream.engine.counter import Counter
from hsastream.engine.ops import Kind
from hsastream.engine.queues import Queue
from hsastream.engine.rpc import Hooks
from hsastream.engine.task import FINISHED, ON_HOST, QUEUED, WAITING, Failure, Task
from hsastream.errors import ArgumentError, ClosedResourceError, Discarded, Error, WouldBlock
from hsastream.native import _launch
from hsastream.native._launch import Op

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

PENDING_LIMIT = 1024


class Order(_launch.Order):
    """Without a `stream` it is the device's own, for an upload, a download or a `zeros`."""

    engine: Engine
    queue: Queue
    last: Task | None
    backlog: deque[Task]
    hooks: Hooks
    failure: Failure | None
    broken = False  # by a fault on the device, so that all later work fails too
    closed = False
    traceable = True
    _obstacle: Task | None = None  # what the first of the backlog is waiting for
    _watched: Task | None = None  # the Task whose needs will tell us if they fail
    _has_turn = False

    def __init__(self, engine: Engine, stream: Any = None) -> None:
        self.engine = engine
        self.queues = queues = engine.queues
        self.stream = stream
        self.queue = queues.transfers if stream is None else queues.for_streams[0]
        self._transfers = stream is None  # whether it uses the queue that those share
        self.backlog = deque()
        self.due = engine.due
        self.task_type = Task
        self.limit = PENDING_LIMIT
        self.thread = engine.thread
        self.open = True

    def leave_transfers(self) -> None:
        """For the device's own work that may take long, and so must not hold up copies."""
        self._transfers, self.queue = False, self.queues.for_streams[0]

    def screen(self, op: Op, needs: list[Task] | None, signal: Counter | None) -> Task | None:
        """Raises if `submit` must refuse. Work in several parts is submitted here, one by one."""
        self.check_open()
        if op.engine is not self.engine:
            raise ArgumentError(f"{op.subject!r} is on another device than {self.stream!r}")
        if self.full():
            raise WouldBlock
        if self.failure is not None and self.failure.raised:
            self.failure = self._take_on(self.failure) if self.broken else None
        self.traced = self.engine.traced and self.traceable
        self.open = self.failure is None and not self.traced
        if op.kind == Kind.CALL:
            return op.call(self, op, needs, signal)  # type: ignore[no-any-return]
        if self.engine.observers and op.steps is not None:
            return self._submit_parts(op.steps(), needs, signal)
        return self._submit_parts(op.parts, needs, signal) if op.kind == Kind.PARTS else None

    def check_open(self) -> None:
        # A stream that has yet to hear why the device was lost learns it from its futures.
        self.engine.check_open(allow_lost=self.failure is not None and not self.failure.raised)
        if self.closed:
            raise ClosedResourceError(f"{self.stream!r} is closed: open another")

    def full(self) -> bool:
        if self.pending >= self.limit:
            self.queues.reap()
        return self.pending >= self.limit

    def room_maker(self) -> Task:
        """Work to wait for when full: far enough in that the wake-up pays for many launches."""
        tasks = [task for task in self.queue.tasks() if task.order is self]
        first = self.backlog[0] if self.backlog else self.last
        return tasks[len(tasks) // 4] if tasks else _unfinished_before(first)

    def _submit_parts(
        self, parts: Sequence[Op], needs: list[Task] | None, signal: Counter | None
    ) -> Task:
        """A graph is accepted whole, even if that takes the stream past its limit."""
        limit = self.limit
        try:
            self.limit += 2 * len(parts)  # an external call takes two places
            first: Task = self.submit(parts[0], needs, signal if len(parts) == 1 else None)
            last = first
            for index in range(1, len(parts)):
                last = self.submit(parts[index], None, signal if index == len(parts) - 1 else None)
        finally:
            self.limit = limit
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

    def withdraw(self, task: Task, reason: str) -> None:
        """Gives up a copy that the host was to drive, and leaves the stream as it is."""
        failure = Failure.known(Discarded(reason))
        if task.state == WAITING:
            self._fail_waiting(task, failure)
            self.wake()
        elif not task.finished():
            task.fail(failure)

    def close(self, *, discard: bool) -> None:
        self.closed, self.open = True, False
        if discard and self.stream is not None:
            self.hooks.stop()
        if discard and self.backlog:
            who = "the device" if self.stream is None else repr(self.stream)
            self._fail_backlog(Failure.known(Discarded(f"{who} closed before this could start")))
        self.engine.settle()

    def wake(self) -> None:
        self.engine.soon(self._advance)

    def _take_turn(self) -> None:
        try:
            self._has_turn = True
            self._advance()
        finally:
            self._has_turn = False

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
        self.queues.waiting.pop(self._take_turn, None)

    def _start(self, task: Task) -> bool:
        """Takes the Task out of the backlog's hands, or arranges to be woken when that may work."""
        may_publish = self._has_turn or not self.queues.waiting or self._transfers
        runs = task.failure is None and task.op.kind != Kind.FENCE
        if runs and may_publish and not task.op.rpc and self.queue.publish(task, False):
            return True
        self._watch_needs(task)
        if (earlier := _last_unfinished(task)) is None:
            self._check_needs()
        if task.failure is None and task.op.kind != Kind.FENCE:
            if may_publish and self._publish(task, earlier):
                return True
            if task.failure is not None or (earlier is not None and earlier.finished()):
                self.wake()  # trying has changed things, so this starts afresh
                return False
            if earlier is None and not self._transfers:
                self.queues.wait_for_idle(self._take_turn)
                return False
            earlier = self._wake_point(earlier)
        if earlier is not None:
            self._obstacle = earlier
            earlier.listen(self.wake)
        elif task.failure is None:
            self.engine.on_host[task] = None
            task.move(ON_HOST)
        else:
            task.move(FINISHED)
        return earlier is None

    def _wake_point(self, earlier: Task | None) -> Task:
        """When a ring is full, waiting for its last Task would leave the device idle."""
        queue = self.queues.transfers if earlier is None else self.queue
        if earlier is not None and (earlier.settles_on_host or earlier is not queue.last):
            return earlier
        tasks: list[Task] = queue.tasks()
        return tasks[len(tasks) // 4]

    def _publish(self, task: Task, earlier: Task | None) -> bool:
        if earlier is not None and (earlier.state != QUEUED or earlier.settles_on_host):
            return False
        try:
            for queue, may_wait in self._routes(task, earlier):
                if task.op.rpc:
                    queue.connect(task)
                if queue.publish(task, may_wait):
                    return True
        except Error as error:
            self.fail(task, self.engine.new_failure(error))
        return False

    def _routes(self, task: Task, earlier: Task | None) -> Iterator[tuple[Queue, bool]]:
        """The queues to try, each with whether it may wait for another. Waits cost the device."""
        queues, previous = self.queues, task.previous
        if task.op.rpc and task.op.signature.entry.links_each_launch and earlier is not None:
            return  # its link is made for a position, so no wait may come before it
        if earlier is not None and earlier.order.queues is queues and not earlier.queue.shared:
            yield earlier.queue, False
        if self._transfers:
            yield queues.transfers, False
            return
        may_wait = earlier is not None and queues.may_wait(spare=1)
        if previous is not None and previous.state == QUEUED:
            yield previous.queue, may_wait
            if previous.queue.last is previous:
                return  # the ring is full
        if (earlier is None or queues.may_wait(spare=2)) and (idle := queues.find_idle()):
            yield idle, may_wait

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
                    self.fail(task, need.failure)
                    return

    def _stop_watching(self) -> None:
        for need in (self._watched.needs or ()) if self._watched else ():
            if need.dependents is not None:
                need.dependents.pop(self._check_needs, None)
        self._watched = None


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
