"""The combinations of some axes' values that a user's `where` allows."""

import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hsastream import ArgumentError
from hsastream.bench.callbacks import Callback

MOST_CASES = 10_000
MOST_TO_SIFT = 1_000_000  # a few seconds of `where`

Point = tuple[int, ...]  # an index into each axis


def check_axes(axes: object) -> dict[str, list[Any]]:
    if not isinstance(axes, Mapping):
        raise ArgumentError(f"`axes` must be a dict of lists, not {type(axes).__name__}")
    lists = {}
    for name, values in axes.items():
        if not isinstance(name, str):
            raise ArgumentError(f"an axis is named by a string, not by {name!r}")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ArgumentError(f"axis {name!r} must be a list of values, not {values!r}")
        lists[name] = list(itertools.islice(values, MOST_CASES + 1))
        if not 0 < len(lists[name]) <= MOST_CASES:
            raise ArgumentError(f"axis {name!r} must have from 1 to {MOST_CASES:,} values")
    return lists


class Space:
    def __init__(self, axes: object, where: object = None) -> None:
        self.axes = check_axes(axes)
        self.where = Callback.optional("where", where)
        if inspect.iscoroutinefunction(where):
            raise ArgumentError("`where` must be a plain function, not an async one")
        self.lengths = tuple(map(len, self.axes.values()))
        self.size = math.prod(self.lengths)  # with those that `where` rules out

    def params(self, point: Sequence[int]) -> dict[str, Any]:
        pairs = zip(self.axes.items(), point, strict=True)
        return {name: values[index] for (name, values), index in pairs}

    def allows(self, point: Sequence[int]) -> bool:
        if self.where is None:
            return True
        params = self.params(point)
        try:
            return bool(self.where(params))
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise ArgumentError(f"`where` failed on {params}: {problem}") from error

    def listed(self, advice: str = "") -> list[Point]:
        """All that are allowed, with the last axis changing fastest."""
        if self.size > MOST_TO_SIFT:
            raise ArgumentError(
                f"the axes make {self.size:,} combinations, and the limit is {MOST_CASES:,} cases "
                f"that `where` picks from {MOST_TO_SIFT:,}{advice}"
            )
        allowed = filter(self.allows, itertools.product(*map(range, self.lengths)))
        if len(points := list(itertools.islice(allowed, MOST_CASES + 1))) > MOST_CASES:
            raise ArgumentError(f"the axes make more than {MOST_CASES:,} cases{advice}")
        if not points:
            raise ArgumentError("`where` rules out every combination of the axes")
        return points

    def scattered(self) -> Iterator[Point]:
        """Every combination once, allowed or not, in an order that needs no memory.

        Steps of the golden ratio spread any number of them evenly.
        """
        golden = (math.isqrt(5 * self.size**2) - self.size) // 2
        step = next(each for each in itertools.count(golden) if math.gcd(each, self.size) == 1)
        for turn in range(self.size):
            number, point = turn * step % self.size, []
            for length in self.lengths:
                number, index = divmod(number, length)
                point.append(index)
            yield tuple(point)
