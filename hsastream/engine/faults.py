"""Turns a ring that has halted or stopped into failed work, and saves what did not depend on it."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING

from hsastream.engine import blame
from hsastream.engine.queues import Queue, QueuePool
from hsastream.engine.task import ON_HOST, Failure, Task
from hsastream.errors import DeviceLost, Error, KernelFault
from hsastream.native._core import lib

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine


def started(queue: Queue) -> list[Task]:
    """A queue runs one packet at a time, so the backend can be unsure of only a few more."""
    uncertain = queue.consumer.fault().uncertain if queue.halted() else 0
    reach = queue.completed() + 1 + uncertain
    return [task for task in queue.tasks() if task.first <= reach]


def _take_last_requests(queues: list[Queue]) -> None:
    for queue in queues:
        if queue.rpc_until > queue.retired:
            queue.take_requests(queue.rpc_until)


def _investigate(engine: Engine, queues: list[Queue], reason: str) -> KernelFault:
    _take_last_requests(queues)
    suspects = [task for queue in queues for task in started(queue)]
    complaints = {
        task: b"".join(task.session.stderr).decode(errors="replace").strip()
        for task in suspects
        if task.session is not None and task.session.stderr
    }
    asserted = [task for task, text in complaints.items() if "assert" in text.lower()]
    reason = "\n".join([reason, *complaints.values()])
    return blame.kernel_fault(engine, asserted or suspects, reason)


def handle_halt(engine: Engine, queue: Queue) -> None:
    queues = engine.queues
    queues.reap_all()
    fault, culprit = queue.consumer.fault(), queue.task_at(0)
    if fault.fatal or culprit is None:
        _lose(engine, _investigate(engine, queues.all, fault.reason), fault.reason)
        return
    if fault.interrupted:
        _take_last_requests([queue])
        failure = culprit.order.cut_short(blame.describe_running(culprit))
    else:
        culprit.order.broken = culprit.order.stream is not None
        failure = engine.new_failure(_investigate(engine, [queue], fault.reason))
    _cancel(queues, {culprit: failure}, queue, queue.completed() + 1)
    try:
        queue.consumer.restart()
    except Error as error:
        reason = f"its queue could not be replaced after a fault: {error}"
        _lose(engine, DeviceLost(f"the device is lost: {reason}"), reason)


def handle_stop(engine: Engine, queue: Queue, position: int) -> None:
    """The backend has stopped before this position, so recalled work can be discarded."""
    doomed: dict[object, Failure] = {}
    for task in queue.tasks():
        if task.position >= position and (failure := task.order.recalls(task)):
            task.fail(failure)
            doomed[task] = failure
    _cancel(engine.queues, doomed, queue, position)
    lib.hs_resume(queue.ring)


def _in_flight(queues: QueuePool) -> list[Task]:
    return sorted(queues.in_flight(), key=attrgetter("serial"))


def _cancel(queues: QueuePool, doomed: dict[object, Failure], queue: Queue, start: int) -> None:
    """Empties these Tasks of a queue that stands before `start`, and all that depend on them.

    None of those has started: each is behind that position, or behind a wait for it.
    """
    for task in _in_flight(queues):
        sources = (task, task.order, *(task.needs or ()))
        if cause := next((doomed[source] for source in sources if source in doomed), None):
            first = max(task.first, start) if task.queue is queue else task.first
            for position in range(first, task.position + 1):
                lib.hs_cancel(task.queue.ring, position)
            task.order.fail(task, cause)
            doomed[task] = doomed[task.order] = task.failure or cause


def _lose(engine: Engine, error: BaseException, reason: str) -> None:
    engine.lost = reason
    fail_everything(engine, engine.new_failure(error))


def fail_everything(engine: Engine, failure: Failure) -> None:
    """Counts all as retired without touching the rings, and keeps its memory."""
    queues = engine.queues
    queues.update()
    for task in _in_flight(queues):
        engine.in_use.append(task.op)
        task.order.fail(task, failure)
    for queue in queues.all:
        queue.dead = True
        queue.retire_all()
    for task in engine.on_host:
        if task.state == ON_HOST and task.order is not None and task.session is None:
            task.order.fail(task, failure)
    for order in list(engine.backlogged):
        if waiting := next((task for task in order.backlog if task.failure is None), None):
            order.fail(waiting, failure)
    for counter in engine.counters:
        counter.abandon(failure)
    engine.settle()
