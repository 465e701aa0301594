"""Awaitable integers that hold launches back and count their completions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from weakref import WeakValueDictionary

from trio.lowlevel import enable_ki_protection

from hsastream.errors import ArgumentError
from hsastream.loop import checkpoint
from hsastream.scheduler.scheduler import Scheduler
from hsastream.scheduler.work import Failure, Latch, Work

_Condition = tuple[Callable[[int, int], bool], int]


class _Watch(Latch):
    value = 0  # the value that met the condition


def _integer(value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"a signal holds an integer, but got {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise ArgumentError(f"a signal holds a signed 64-bit integer, but got {number}")
    return number


class Signal:
    """As in HSA: `after=[signal]` holds a launch until the value is 0, and `signal=` takes 1 off
    when the launch completes. If that launch fails, waiters get its error until the next `set`."""

    def __init__(self, scheduler: Scheduler, value: int) -> None:
        self._scheduler = scheduler
        self._value = _integer(value)
        self._failure: Failure | None = None
        self._counting = 0  # launches that have yet to take 1 off
        # Grouped by condition, so that a change costs the same however many launches it holds.
        self._watches: WeakValueDictionary[_Condition, _Watch] = WeakValueDictionary()

    @property
    def value(self) -> int:
        self._scheduler.check_caller()
        self._scheduler.queues.reap()
        return self._value

    @enable_ki_protection
    def set(self, value: int) -> None:
        self._scheduler.check_caller()
        self._scheduler.queues.reap()
        value, self._failure = _integer(value), None
        self._store(value)
        self._scheduler.pump_ready()

    @enable_ki_protection
    def add(self, difference: int) -> None:
        self._store(_integer(self.value + _integer(difference)))
        self._scheduler.pump_ready()

    @enable_ki_protection
    async def wait(
        self,
        *,
        eq: int | None = None,
        ne: int | None = None,
        lt: int | None = None,
        ge: int | None = None,
    ) -> int:
        """Waits for one condition, by default `eq=0`, and returns the value that met it."""
        bounds = {operator.eq: eq, operator.ne: ne, operator.lt: lt, operator.ge: ge}
        given = [(test, _integer(bound)) for test, bound in bounds.items() if bound is not None]
        if len(given) > 1:
            raise ArgumentError("expected one of eq, ne, lt and ge, but got several")
        self._scheduler.check_caller()
        if self._counting:
            self._scheduler.check_not_in_hook()
        watch = self._watch(*(given[0] if given else (operator.eq, 0)))
        await checkpoint()
        while not watch._resolved():
            self._scheduler.check_open()
            await watch._changed()
        if watch._failure is not None:
            watch._failure.throw()
        return watch.value

    def _watch(self, test: Callable[[int, int], bool] = operator.eq, bound: int = 0) -> _Watch:
        self._scheduler.queues.reap()
        watch = self._watches.setdefault((test, bound), _Watch())
        if self._failure is not None or test(self._value, bound):
            self._resolve(self._watches.pop((test, bound)))
        else:
            self._scheduler.latches.add(watch)
        return watch

    def _resolve(self, watch: _Watch) -> None:
        watch.value, watch._failure = self._value, self._failure
        watch._release()

    def _store(self, value: int) -> None:
        self._value = value
        met = [key for key in self._watches if self._failure is not None or key[0](value, key[1])]
        for watch in [self._watches.pop(condition, None) for condition in met]:
            if watch is not None:
                self._resolve(watch)

    def _count(self, work: Work) -> None:
        def resolved() -> None:
            self._counting -= 1
            self._failure = self._failure or work._failure
            self._store(self._value - (work._failure is None))

        self._counting += 1
        work._when(work._resolved, resolved)

    def __repr__(self) -> str:
        return f"<Signal {self._value}>"
