"""The integer behind a signal, and the fences that wait for it to meet a condition."""

from __future__ import annotations

import operator
import weakref
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from hsastream.engine.task import FINISHED, ON_HOST, Failure, Task
from hsastream.errors import Discarded

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

Test = Callable[[int, int], bool]


class Watch(Task):
    """A fence that completes when a condition is first met. All who wait for that share it."""

    value = 0  # the value that met the condition
    users = 0
    counter: object  # kept alive, so that closing its device can fail this


class Counter:
    """A change costs time only for the conditions that it meets."""

    def __init__(self, engine: Engine, value: int) -> None:
        self.engine = engine
        self.value = value
        self.failure: Failure | None = None
        self.counting: dict[Task, None] = {}  # launches that have yet to take 1 off
        self._unwanted: dict[Task, None] = {}  # those whose end would not wake the event loop
        self._pools = weakref.WeakSet([engine.queues])  # of the devices that they are on
        self._last_pool = engine.queues
        self._watches: dict[tuple[Test, int], Watch] = {}
        self._bounds: dict[Test, list[int]] = {operator.lt: [], operator.ge: [], operator.ne: []}

    def refresh(self) -> None:
        """Counts the launches that have ended by now."""
        self.engine.check_caller()
        if self.counting:
            for queues in self._pools:
                queues.reap()

    def count(self, task: Task) -> None:
        """Takes 1 off when the Task has succeeded."""
        if (queues := task.order.queues) is not self._last_pool:
            self._pools.add(queues)
            self._last_pool = queues
        task.listeners = {partial(self._look, task): None}
        self.counting[task] = None
        if self._watches:
            task.want()
        else:
            self._unwanted[task] = None

    def forget(self, task: Task) -> None:
        """It will not run after all."""
        self.counting.pop(task, None)
        self._unwanted.pop(task, None)

    def _look(self, task: Task) -> None:
        if task.resolved() and task in self.counting:
            # No signal handler can run between these, as they make no call.
            del self.counting[task]
            self.failure = self.failure or task.failure
            self.value -= task.failure is None
            self._unwanted.pop(task, None)
        if self._watches:
            self._release_met()

    def set(self, value: int) -> None:
        self.value = value
        self._release_met()

    def watch(self, test: Test = operator.eq, bound: int = 0) -> Watch:
        self.refresh()
        watch = self._watches.get((test, bound))
        if watch is None:
            watch = Watch()
            watch.counter = self
            watch.due = self.engine.due
            watch.move(ON_HOST)
            if self.failure is not None or test(self.value, bound):
                self._release(watch)
                return watch
            self._watches[test, bound] = watch
            if test in self._bounds:
                insort(self._bounds[test], bound)
            self.engine.counters.add(self)
        watch.users += 1
        while self._unwanted:
            self._unwanted.popitem()[0].want()
        if self.engine.closed or self.engine.lost:
            self.abandon(Failure.known(Discarded("the signal's device closed before it was set")))
        return watch

    def unwatch(self, test: Test, bound: int, watch: Watch) -> None:
        watch.users -= 1
        if not watch.users and self._watches.get((test, bound)) is watch:
            del self._watches[test, bound]
            if bounds := self._bounds.get(test):
                del bounds[bisect_left(bounds, bound)]

    def abandon(self, failure: Failure) -> None:
        """Fails all that waits, as nothing is left to change the value."""
        for watch in self._watches.values():
            watch.fail(failure)
            watch.move(FINISHED)
        self._watches.clear()
        for bounds in self._bounds.values():
            bounds.clear()

    def _release(self, watch: Watch) -> None:
        watch.value = self.value
        if self.failure is not None:
            watch.fail(self.failure)
        watch.move(FINISHED)

    def _release_met(self) -> None:
        value, below, above = self.value, self._bounds[operator.lt], self._bounds[operator.ge]
        if self.failure is not None:
            self.abandon(self.failure)
        self._release_all(operator.eq, [value], slice(None))
        self._release_all(operator.lt, below, slice(bisect_right(below, value), None))
        self._release_all(operator.ge, above, slice(bisect_right(above, value)))
        if (unlike := self._bounds[operator.ne]) != [value]:
            self._release_all(operator.ne, unlike, slice(None))
        self.engine.settle()

    def _release_all(self, test: Test, bounds: list[int], met: slice) -> None:
        for bound in bounds[met]:
            if (watch := self._watches.get((test, bound))) is not None:
                self._release(watch)
                del self._watches[test, bound]
        del bounds[met]
