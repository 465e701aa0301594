"""Which cases `tune` tries next."""

import itertools
import numbers
import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from hsastream import ArgumentError, Error
from hsastream.bench.rows import builders
from hsastream.bench.space import MOST_TO_SIFT, Point, Space
from hsastream.runtime import loops

_MOST_STEPS = 100  # from a suggestion that cannot be used, to one that can


class Whole:
    """Every case."""

    def __init__(self, space: Space) -> None:
        self._points = iter(space.listed(": give max_time, to search without trying them all"))

    async def batch(self, times: Mapping[Point, float]) -> list[Point]:
        """Large, so that few builders are idle at its end. Empty when none is left."""
        return list(itertools.islice(self._points, 4 * builders()))


class Guided:
    """Those that Optuna's TPE expects most of, given the times so far."""

    def __init__(self, space: Space) -> None:
        self._space, self._chance = space, random.Random(0)
        self._spare = filter(space.allows, itertools.islice(space.scattered(), MOST_TO_SIFT))
        self._taken: set[Point] = set()
        self._model: _Model | None = None

    async def batch(self, times: Mapping[Point, float]) -> list[Point]:
        in_thread = loops.current().run_in_thread
        self._model = self._model or await in_thread(partial(_Model, self._space))
        wanted = await in_thread(partial(self._model.suggest, dict(times), max(builders(), 4)))
        points = [point for point in map(self._take_near, wanted) if point is not None]
        if not self._taken:
            raise ArgumentError("`where` rules out every combination of the axes that was tried")
        return points

    def _take_near(self, suggested: Point) -> Point | None:
        """TPE knows nothing of `where`, and repeats itself, so this walks on, an axis at a time."""
        point, lengths = list(suggested), self._space.lengths
        for _ in range(_MOST_STEPS if lengths else 0):
            if tuple(point) not in self._taken and self._space.allows(point):
                found: Point | None = tuple(point)
                break
            axis = self._chance.randrange(len(lengths))
            point[axis] = self._chance.randrange(lengths[axis])
        else:
            found = next((each for each in self._spare if each not in self._taken), None)
        if found is not None:
            self._taken.add(found)
        return found


def _is_ordered(values: Sequence[Any]) -> bool:
    numeric = all(isinstance(value, numbers.Real) for value in values)
    return numeric and values in (sorted(values), sorted(values, reverse=True))


class _Model:
    """Blocking."""

    def __init__(self, space: Space) -> None:
        try:
            import optuna
        except ImportError:
            raise Error('max_time needs Optuna: pip install optuna, or the extra "tune"') from None
        kinds, self._completed = optuna.distributions, optuna.trial.create_trial
        self._unused = optuna.trial.TrialState.FAIL
        self._axes: dict[str, Any] = {
            name: kinds.IntDistribution(0, len(values) - 1)
            if _is_ordered(values)
            else kinds.CategoricalDistribution(range(len(values)))
            for name, values in space.axes.items()
        }
        verbosity = optuna.logging.get_verbosity()  # a new study announces itself
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        finally:
            optuna.logging.set_verbosity(verbosity)
        self._told: set[Point] = set()

    def suggest(self, times: Mapping[Point, float], count: int) -> list[Point]:
        for point in [point for point in times if point not in self._told]:
            params = dict(zip(self._axes, point, strict=True))
            trial = self._completed(params=params, distributions=self._axes, value=times[point])
            self._study.add_trial(trial)
            self._told.add(point)
        asked = [self._study.ask(self._axes) for _ in range(count)]
        for each in asked:  # what is really tried may be a neighbour
            self._study.tell(each, state=self._unused)
        return [tuple(each.params[name] for name in self._axes) for each in asked]
