"""Turns a halted ring into failed work, and saves what did not depend on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hsastream.backends.base import Fault
from hsastream.errors import DeviceLost, Error, KernelFault
from hsastream.log import logger
from hsastream.native._core import lib
from hsastream.scheduler.lane import Lane, Published
from hsastream.scheduler.queue import Queue
from hsastream.scheduler.work import Failure, Work

if TYPE_CHECKING:
    from hsastream.scheduler.scheduler import Scheduler


def _running_kernels(work: Work, step: int | None = None) -> tuple[Any, ...]:
    """The work's kernel, or those of its graph that may be the one running."""
    if not work._kernels:
        return () if work.kernel is None else (work.kernel,)
    if not work._one_packet and work._queue is not None:
        step = len(work._kernels) - (work._position - work._queue.retired)
    known = step is not None and 0 <= step < len(work._kernels)
    return (work._kernels[step or 0],) if known else tuple(dict.fromkeys(work._kernels))


def describe(work: Work, step: int | None = None) -> str:
    names = [kernel.name for kernel in _running_kernels(work, step)]
    what = f"kernel {' or '.join(names)}" if names else "a copy or fill"
    stream = work._lane and work._lane.stream
    return what if stream is None else f"{what} on {stream!r}"


def running(scheduler: Scheduler) -> list[Work]:
    """A queue runs one packet at a time, so only its oldest can have started."""
    heads = (queue.works[0] for queue in scheduler.queues.all if queue.works)
    return [work for work in heads if work._lane is not None]


def blame(suspects: list[Work], reason: str, steps: Mapping[Work, int | None] = {}) -> KernelFault:
    launches = [work for work in suspects if work.kernel is not None] or suspects
    names = (describe(work, steps.get(work)) for work in launches)
    who = " or ".join(dict.fromkeys(names)) or "the device"
    fault = KernelFault(f"{who} failed: {reason}")
    fault.candidates = tuple(launches)
    if len(launches) == 1 and launches[0]._lane is not None:
        kernels = _running_kernels(launches[0], steps.get(launches[0]))
        fault.kernel = kernels[0] if len(kernels) == 1 else None
        fault.stream = launches[0]._lane.stream
    logger().info("kernel_fault", work=who, reason=reason)
    return fault


def _investigate(scheduler: Scheduler, queues: list[Queue], reason: str) -> KernelFault:
    suspects, last_words, steps = [], [], dict[Work, int | None]()
    for queue in queues:
        last_words += scheduler.switchboard.last_words(queue)
        fault = queue.consumer.fault() if lib.hs_halted(queue.ring) else Fault(reason, True)
        suspects += [work for work in queue.works[: 1 + fault.uncertain] if work._lane is not None]
        steps.update(dict.fromkeys(queue.works[:1], fault.step))
    last_words = [(work, text) for work, text in last_words if work in suspects]
    asserted = [work for work, text in last_words if "assert" in text.lower()]
    reason = "\n".join([reason, *(text for _, text in last_words)])
    return blame(asserted or suspects, reason, steps)


def handle_halt(scheduler: Scheduler, queue: Queue) -> None:
    scheduler.queues.reap()
    fault = queue.consumer.fault()
    if fault.fatal or not queue.works:
        lose(scheduler, _investigate(scheduler, scheduler.queues.all, fault.reason), fault.reason)
        return
    culprit = queue.works[0]
    assert culprit._lane is not None
    culprit._lane.broken = True
    failure = scheduler.new_failure(_investigate(scheduler, [queue], fault.reason))
    _cancel_dependents(scheduler, culprit, failure)
    try:
        queue.consumer.restart()
    except Error as error:
        reason = f"its queue could not be replaced after a fault: {error}"
        lose(scheduler, DeviceLost(f"the device is lost: {reason}"), reason)


def _cancel_dependents(scheduler: Scheduler, culprit: Work, failure: Failure) -> None:
    """None of them has started: each is behind the halted packet, or behind a wait for it."""
    doomed: dict[Work, Failure] = {culprit: failure}
    count = 0
    while count != len(doomed):
        count = len(doomed)
        for queue in scheduler.queues.all:
            _sweep(queue, doomed)


def _sweep(queue: Queue, doomed: dict[Work, Failure]) -> None:
    """Reads copies, since failing work can retire other work."""
    failed_lanes: dict[Lane, Failure] = {}
    first = queue.retired + 1
    for position, (work, kept) in enumerate(list(zip(queue.works, queue.kept, strict=True)), first):
        lane = work._lane
        if lane is None:
            continue
        needs = kept.needs if isinstance(kept, Published) else ()
        causes = (doomed[need] for need in (work, *needs) if need in doomed)
        if (cause := failed_lanes.get(lane) or next(causes, None)) is not None:
            lib.hs_cancel(queue.ring, position)
            lane.fail(work, cause)
            failed_lanes[lane] = doomed[work] = work._failure or cause


def lose(scheduler: Scheduler, error: BaseException, reason: str) -> None:
    scheduler.lost = reason
    fail_everything(scheduler, scheduler.new_failure(error))


def fail_everything(scheduler: Scheduler, failure: Failure) -> None:
    in_flight: list[Work] = []
    for queue in scheduler.queues.all:
        works, kept = queue.abandon()
        scheduler.leaked.append(kept)
        in_flight += works
    waiting = [job.work for lane in scheduler.blocked for job in lane.backlog]
    for work in in_flight + waiting:
        if work._lane is not None:
            work._lane.fail(work, failure)
        work._notify()
    for latch in [latch for latch in scheduler.latches if latch._held]:
        latch._fail(failure)
    scheduler.pump_ready()
