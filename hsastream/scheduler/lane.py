"""A stream's ordered work: published when what it waits for allows, else kept in a backlog.

Only work that is sure to be able to run enters a ring. Work that waits for something unpublished
holds no slot, slab block or queue; otherwise lanes that share a queue could deadlock.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import trio

from hsastream.errors import Discarded, Error
from hsastream.scheduler.memory import Span
from hsastream.scheduler.ordering import Hazards
from hsastream.scheduler.queue import Queue
from hsastream.scheduler.work import Failure, Work

if TYPE_CHECKING:
    from hsastream.scheduler.scheduler import Scheduler

BACKLOG_LIMIT = 1024

# Writes the work's packet and returns its position, or 0 when the queue has no room.
Writer = Callable[[Queue], int]


class Published:
    """What is kept with a packet whose failure would have to reach other lanes."""

    __slots__ = ("kept", "needs")

    def __init__(self, needs: list[Work], kept: object) -> None:
        self.needs, self.kept = needs, kept


class Job(Published):
    """Work with what it takes to publish it. Without a `write`, it just finishes in its turn."""

    __slots__ = ("failures_seen", "previous", "waits", "work", "write")

    def __init__(
        self, work: Work, write: Writer | None, kept: object, previous: Work, hazards: Hazards
    ) -> None:
        self.work, self.write, self.kept, self.previous = work, write, kept, previous
        self.needs = list(hazards.needs)
        self.waits = [*hazards.follows, *hazards.needs]
        self.failures_seen = -1


class Lane:
    __slots__ = (
        "backlog",
        "broken",
        "closed",
        "direct",
        "failure",
        "last",
        "pinned",
        "scheduler",
        "stream",
        "timing",
        "traced",
    )

    def __init__(self, scheduler: Scheduler, stream: Any = None, pinned: Queue | None = None):
        self.scheduler = scheduler
        self.stream = stream
        self.pinned = pinned  # a queue that all lanes pinned to it keep free of waits
        self.last = Work()
        self.backlog: deque[Job] = deque()
        # Set while work without new hazards may go straight to this queue, behind `last`.
        self.direct: Queue | None = None
        self.failure: Failure | None = None
        self.broken = False  # by a fault on the device: all later work fails too
        self.closed = False
        self.timing, self.traced = False, True

    def timed(self) -> bool:
        return self.timing or (self.traced and self.scheduler.recorder is not None)

    def check_open(self) -> None:
        self.scheduler.check_open(losing=self.failing())
        if self.closed:
            raise trio.ClosedResourceError(f"{self.stream!r} is closed: open another")

    def failing(self) -> bool:
        return self.failure is not None and not self.failure.raised

    def claim(self) -> Queue | None:
        """Sets `direct`, if the next work needs nothing but a queue."""
        last, scheduler = self.last, self.scheduler
        if self.backlog or self.closed or self.failure or last._held or not scheduler.usable():
            return None
        if self.timing or scheduler.observed():
            return None
        queue = scheduler.queues.choose(self) if last._finished() else last._queue
        assert queue is not None
        queue.hand_to(self)
        self.direct = queue
        return queue

    def obstacle(self) -> Work | None:
        """What to wait for when there is no room for more work."""
        if self.backlog:
            return self.backlog[0].work if len(self.backlog) >= BACKLOG_LIMIT else None
        queue = self.last._queue
        if queue is not None and queue.full() and not self.last._finished():
            return queue.room_maker()
        return None

    async def wait_room(self) -> None:
        self.check_open()
        while (obstacle := self.obstacle()) is not None:
            self.scheduler.check_not_in_hook()
            await obstacle._changed()
            self.check_open()

    def submit(
        self,
        work: Work,
        write: Writer | None,
        kept: object = None,
        *,
        reads: Iterable[Span] = (),
        writes: Iterable[Span] = (),
        needs: Iterable[Work] = (),
        follows: Iterable[Work] = (),
    ) -> None:
        """Never refuses: callers look for room first."""
        work._lane, work._held, self.direct = self, 1, None
        hazards = Hazards()
        for span in reads:
            span._track(self, work, hazards, writes=False)
        for span in writes:
            span._track(self, work, hazards, writes=True)
        hazards.needs.update(dict.fromkeys(needs))
        hazards.follows.update(dict.fromkeys(follows))
        if self.scheduler.recorder is not None and self.traced:
            self.scheduler.recorder.submitted(
                work, [*hazards.needs, *hazards.follows, *hazards.settled]
            )
        self.backlog.append(Job(work, write, kept, self.last, hazards))
        self.last = work
        if self.failure is not None:
            self._inherit_failure(work, self.failure)
        if len(self.backlog) == 1:
            self.pump()

    def _inherit_failure(self, work: Work, failure: Failure) -> None:
        if failure.raised and not self.broken:
            self.failure = None
            return
        if failure.raised:
            self._take_on(failure)
        work._failure = self.failure

    def _take_on(self, cause: Failure) -> None:
        self.failure = cause.spread()
        if self.stream is not None and self.traced and not self.closed:
            # If the stream never closes, the device raises it.
            self.scheduler.remember(self.failure)

    def fail(self, work: Work, cause: Failure) -> None:
        """Fails `work`, and all that is behind it in the backlog."""
        if work._failure is not None:
            return
        if self.failure is None or self.failure.raised or self.failure.error is not cause.error:
            self._take_on(cause)
        assert self.failure is not None
        self.direct = None
        behind = work._queue is not None
        self.scheduler.note_failure()
        work._fail(self.failure)
        for job in self.backlog:
            behind = behind or job.work is work
            if behind:
                job.work._fail(self.failure)

    def close(self, *, discard: bool) -> None:
        self.closed, self.direct = True, None
        for queue in self.scheduler.queues.all:
            if queue.user is self:
                queue.hand_to(None)
        if discard and self.stream is not None:
            self.stream._hooks.stop()
        if discard and self.backlog:
            who = "the device" if self.stream is None else repr(self.stream)
            failure = Failure.known(Discarded(f"{who} closed before this work could start"))
            for job in self.backlog:
                job.work._fail(failure)
            self.scheduler.note_failure()
            self.pump()

    def wake(self) -> None:
        self.scheduler.wake(self)

    def pump(self) -> None:
        """Publishes from the head of the backlog, until something has to be waited for."""
        while self.backlog:
            job = self.backlog[0]
            if (obstacle := self._advance(job)) is not None:
                self.scheduler.blocked[self] = None
                obstacle._listen(self.wake)
                return
            self.backlog.popleft()
            job.work._release()
        self.scheduler.blocked.pop(self, None)

    def _advance(self, job: Job) -> Work | None:
        """Takes the job out of the host's hands, or returns what prevents that."""
        if job.failures_seen != self.scheduler.failures:
            self._look_for_failure(job)
        runs = job.write is not None and job.work._failure is None
        previous = job.previous
        queue = None if previous._finished() else previous._queue
        if previous._held or (queue is not None and not runs):
            return previous
        waits = job.waits
        while waits and self._can_drop(job, waits[-1]):
            waits.pop()
        on_device: dict[Queue, int] = {}
        for work in reversed(waits):
            if self._can_drop(job, work):
                continue
            if not runs or not self._can_queue_behind(work, queue):
                return work
            assert work._queue is not None
            on_device[work._queue] = max(work._position, on_device.get(work._queue, 0))
        if job.failures_seen != self.scheduler.failures:  # looking may have turned one up
            return self._advance(job)
        if not runs:
            return None
        queue = queue or self.pinned or self.scheduler.queues.choose(self)
        return self._publish(job, queue, on_device)

    def _look_for_failure(self, job: Job) -> None:
        job.failures_seen = self.scheduler.failures
        for work in job.needs:
            if work._failure is not None:
                self.fail(job.work, work._failure)

    def _can_drop(self, job: Job, work: Work) -> bool:
        if job.work._failure is not None and not work._uses_memory:
            return True
        if not work._finished():
            return False
        if work._failure is not None and work in job.needs:  # another device's, perhaps
            self.fail(job.work, work._failure)
        return True

    def _can_queue_behind(self, work: Work, queue: Queue | None) -> bool:
        if work._held or work._lane is None or work._lane.scheduler is not self.scheduler:
            return False
        on_device = self.scheduler.backend.waits_on_device and self.pinned is None
        return on_device or work._queue is queue

    def _publish(self, job: Job, queue: Queue, on_device: dict[Queue, int]) -> Work | None:
        assert job.write is not None
        queue.hand_to(self)
        for other, position in on_device.items():
            if other is not queue and not queue.wait_for(other, position):
                return queue.room_maker()
        try:
            if not (at := job.write(queue)):
                return queue.room_maker()
        except Error as error:
            self.fail(job.work, self.scheduler.new_failure(error))
            return self._advance(job)
        queue.record(job.work, at, job)
        return None
