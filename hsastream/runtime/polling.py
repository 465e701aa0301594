"""Keeps a waiter awake around the time that its work should end.

Waking a sleeping thread takes from tens to hundreds of microseconds, and a backend's own thread may
be asleep too. So a waiter polls at first, sleeps for most of what the same wait took last time, and
then polls again. Between any two looks it yields to the event loop.
"""

import math
from functools import partial
from time import perf_counter

from hsastream.backends.base import Priority
from hsastream.engine.task import FINISHED, QUEUED, Task
from hsastream.native._core import lib
from hsastream.runtime.loops.base import Loop

_SPIN_NANOSECONDS = 30_000  # between two yields
_SLACK = 150e-6  # that any wait polls for, which outlasts a chain of a hundred short kernels
_TIMER_ERROR = 1.3e-3  # the loops round their timers up to a millisecond
_MOST_EARLY, _MOST_LATE = 1e-3, 2e-3  # so that a long wait uses next to no CPU
_MOST_POLLING = 4  # each makes a turn of the event loop longer, and so the others later
_MOST_REMEMBERED = 4096


async def _park(loop: Loop, task: Task) -> None:
    while not task.resolved():
        await loop.park(task)


class Poller:
    def __init__(self, worth_polling: bool) -> None:
        self.waits = 0  # that have begun
        self._worth_polling = worth_polling
        self._durations: dict[object, float] = {}
        self._idle_yield = math.inf  # about how long a yield takes when no other task runs
        self._polling = 0

    async def wait(self, loop: Loop, task: Task, number: int) -> None:
        """Until the Task is resolved. `number` is what `waits` was as this wait began."""
        if task.state != QUEUED or not self._has_place(task):
            return await _park(loop, task)
        # No local holds the Op, or a cancellation's traceback would keep its buffers.
        start, subject = perf_counter(), task.op.subject
        key = subject if type(subject) is str else id(task.op.signature or task.op.keeps)
        expected = self._durations.get(key, 0)
        sleep = expected - min(expected / 20, _MOST_EARLY) - _TIMER_ERROR - _SLACK
        deadline = start + expected + min(expected / 4, _MOST_LATE) + _SLACK
        await self._poll(loop, task, start + _SLACK if sleep > 0 else deadline, number)
        if sleep > 0 and not task.resolved():
            await loop.run_for(sleep, partial(_park, loop, task))
            if self._has_place(task):
                await self._poll(loop, task, deadline, self.waits)
        if task.state != FINISHED:
            await _park(loop, task)
        if self._worth_polling:
            if len(self._durations) >= _MOST_REMEMBERED:
                self._durations.clear()
            self._durations[key] = perf_counter() - start

    def _has_place(self, task: Task) -> bool:
        return self._polling < _MOST_POLLING or task.queue.priority == Priority.HIGH

    async def _poll(self, loop: Loop, task: Task, deadline: float, seen: int) -> None:
        """It spins only while no other task seems to have work."""
        self._polling += 1
        try:
            alone = self.waits == seen
            while task.state == QUEUED and task.failure is None:
                seen = self.waits
                spin = _SPIN_NANOSECONDS if alone and self._polling == 1 else 0
                lib.hs_spin(task.queue.ring, task.position, spin)
                if task.reap() or (before := perf_counter()) > deadline or not self._worth_polling:
                    break
                await loop.checkpoint()
                yielded = perf_counter() - before
                self._idle_yield = min(self._idle_yield * 1.01, yielded)
                alone = self.waits == seen and yielded <= 3 * self._idle_yield
        finally:
            self._polling -= 1
        if (engine := task.order.engine).due:
            engine.settle()
