"""Keeps one waiter awake around the time that its work should end.

Waking a sleeping thread takes from tens to hundreds of microseconds, and a backend's own thread may
be asleep too. So the waiter sleeps for most of what the same wait took last time, and then polls.
Between any two looks it yields to the event loop.
"""

import math
from functools import partial
from time import perf_counter

from hsastream.engine.task import QUEUED, Task
from hsastream.native._core import lib
from hsastream.runtime.loops.base import Loop

_SPIN_NANOSECONDS = 30_000  # between two yields
_SLACK = 150e-6  # that any wait polls for, which outlasts a chain of a hundred short kernels
_TIMER_ERROR = 1.3e-3  # the loops round their timers up to a millisecond
_MOST_EARLY, _MOST_LATE = 1e-3, 2e-3  # so that a long wait uses next to no CPU
_MOST_REMEMBERED = 4096


async def _park_unless_resolved(loop: Loop, task: Task) -> None:
    if not task.resolved():
        await loop.park(task)


class Poller:
    def __init__(self, worth_polling: bool) -> None:
        self._worth_polling = worth_polling
        self._durations: dict[object, float] = {}
        self._idle_yield = math.inf  # about how long a yield takes when no other task runs
        self._waits = 0
        self._active = False
        self._measuring: tuple[Task, object, float] | None = None

    async def poll(self, loop: Loop, task: Task) -> None:
        """Returns when the Task has left its ring, or when it is better to sleep. A checkpoint."""
        start = perf_counter()
        self._waits = waits = self._waits + 1
        await loop.checkpoint()  # the kernel runs meanwhile
        if task.state != QUEUED:
            return
        queue = task.queue
        if waits == self._waits and not self._active and queue.completed() < task.position:
            await self._stay_awake(loop, task, start)
        queue.reap()
        task.order.engine.settle()

    async def _stay_awake(self, loop: Loop, task: Task, start: float) -> None:
        op, yielded = task.op, perf_counter() - start
        key = id(op.signature or op.keeps) if type(op.subject) is not str else op.subject
        expected = self._durations.get(key, 0) if self._worth_polling else 0
        self._measuring = task, key, start
        if (sleep := expected - min(expected / 20, _MOST_EARLY) - _TIMER_ERROR) > 0:
            await loop.run_for(sleep, partial(_park_unless_resolved, loop, task))
            if self._active:
                return
        task.queue.reap()  # what has ended so far is cleared away while there is time
        task.order.engine.settle()
        try:
            self._active = True
            deadline = start + expected + min(expected / 4, _MOST_LATE) + _SLACK
            await self._poll_until(loop, task, deadline, yielded)
        finally:
            self._active = False

    async def _poll_until(self, loop: Loop, task: Task, deadline: float, yielded: float) -> None:
        while task.state == QUEUED and task.failure is None:
            self._idle_yield = min(self._idle_yield * 1.01, yielded)
            spin = 0 if yielded > 3 * self._idle_yield else _SPIN_NANOSECONDS  # others have work
            ended = lib.hs_spin(task.queue.ring, task.position, spin)
            if ended or (before := perf_counter()) > deadline or not self._worth_polling:
                return
            await loop.checkpoint()
            yielded = perf_counter() - before

    def ended(self, task: Task) -> None:
        if self._measuring is not None and self._measuring[0] is task:
            (_, key, start), self._measuring = self._measuring, None
            if len(self._durations) >= _MOST_REMEMBERED:
                self._durations.clear()
            self._durations[key] = perf_counter() - start
