"""Awaitable integers that hold launches back and count their completions."""

import operator
from typing import final

from hsastream.engine.counter import Counter
from hsastream.errors import ArgumentError
from hsastream.public import Public
from hsastream.runtime.loops import protected


def signal_value(value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"a signal holds an integer, but got {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise ArgumentError(f"a signal holds a signed 64-bit integer, but got {number}")
    return number


@final
class Signal(Public[Counter]):
    """A signed 64-bit integer on the host, made by `Device.signal`.

    As in HSA, ``after=[signal]`` holds a launch until the value has been 0, and ``signal=signal``
    takes 1 off when the launch completes. If that launch fails, all who wait get its error, until
    the next `set`.
    """

    __slots__ = ()

    @property
    @protected
    def value(self) -> int:
        """The value now, with every launch that has completed taken off."""
        self._inner.refresh()
        return self._inner.value

    @protected
    def set(self, value: int) -> None:
        """Sets the value, and clears a failure.

        Raises:
          ArgumentError: if it is no signed 64-bit integer.
        """
        self._inner.refresh()
        number = signal_value(value)
        self._inner.failure = None
        self._inner.set(number)

    @protected
    def add(self, difference: int) -> None:
        """Adds to the value, or takes from it if `difference` is negative.

        Raises:
          ArgumentError: if the result is no signed 64-bit integer.
        """
        self._inner.set(signal_value(self.value + signal_value(difference)))

    @protected
    async def wait(
        self,
        *,
        eq: int | None = None,
        ne: int | None = None,
        lt: int | None = None,
        ge: int | None = None,
    ) -> int:
        """Waits until the value meets one condition, by default ``eq=0``. A moment is enough.

        Returns:
          The value that met the condition.

        Raises:
          ArgumentError: if several conditions are given.
          Exception: the failure of a launch that was to take 1 off.
        """
        bounds = {operator.eq: eq, operator.ne: ne, operator.lt: lt, operator.ge: ge}
        given = [(test, signal_value(bound)) for test, bound in bounds.items() if bound is not None]
        if len(given) > 1:
            raise ArgumentError("expected one of eq, ne, lt and ge, but got several")
        counter, (test, bound) = self._inner, given[0] if given else (operator.eq, 0)
        loop = self._owner.caller()
        counter.refresh()
        if counter.counting:
            self._owner.check_not_in_hook()
        if counter.failure is None and not test(counter.value, bound):
            counter.engine.check_open()
        watch = counter.watch(test, bound)
        try:
            await loop.checkpoint()
            await self._owner.wait_finished(watch)
        finally:
            counter.unwatch(test, bound, watch)
        if watch.failure is not None:
            watch.failure.throw()
        return watch.value

    def __repr__(self) -> str:
        return f"<Signal {self._inner.value}>"
