"""Keeps what `tune` has found, and tells whether it still holds.

Only the user's `case` knows the kernel's source, so a few cases are built again as witnesses. The
question leads to one point of the space, the probe. What that builds leads to the answer, so that
one `case` can serve several sources and sizes. The answer names the other witnesses.

A winner may be right for only some of the problems that share a user's key, or pass only some
tolerances. So each of those gets its own copy of the answer, once the winner has passed its check.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from hsastream import ArgumentError, Device
from hsastream.bench.builds import Build
from hsastream.bench.rows import Job, Row, build_all
from hsastream.bench.space import Point, Space
from hsastream.runtime import loops
from hsastream.stable import Unstable, code_text, stable_text
from hsastream.store import TUNINGS, key_of

_FORMAT = 3
_MOST_WITNESSES = 16
_WHERE_SAMPLES = 1000  # of its answers, as it may depend on more than its code


def _witnesses(ranked: Sequence[tuple[Point, Build]]) -> Iterator[tuple[Point, Build]]:
    """The winner, and each other case that a new value on some axis gives another source.

    A failure counts only if no case with that value was built: each process repeats its compile.
    """
    built = {each for point, build in ranked if build.code for each in enumerate(point)}
    sources: set[str] = set()
    values: set[tuple[int, int]] = set()
    for point, build in ranked:
        new = set(enumerate(point)) - values - (set() if build.code else built)
        if not sources or (new and build.sources not in sources):
            sources.add(build.sources)
            values |= new
            yield point, build


def _text_of_key(key: object) -> str:
    try:
        return stable_text(key, exact=True)
    except Unstable as error:
        raise ArgumentError(
            "`key` must be the same in every process, as numbers, strings, shapes and dtypes are, "
            f"but it holds an object of type {type(error.args[0]).__name__}"
        ) from None


class Shelf:
    """The place in the store for one call of `tune`."""

    def __init__(self, device: Device, job: Job, space: Space, key: object) -> None:
        self._device, self._job, self._space, self._sized = device, job, space, key is None
        sample = itertools.islice(space.scattered(), _WHERE_SAMPLES if space.where else 0)
        self._question = key_of(
            _FORMAT,
            (device.backend, device.name, device.arch, device.limits.compute_units),
            stable_text([list(space.axes.items()), job.code, job.settings.cache]),
            space.where and code_text(space.where.function),
            bytes(map(space.allows, sample)),
            _text_of_key(key),
        )
        self._probe: tuple[Point, Build] | None = None

    def _fingerprint(self, build: Build) -> str:
        """A user's key says which sizes are alike."""
        return build.code + build.problem * self._sized

    def _demands(self, build: Build) -> str:
        """What the check's verdict depends on, beside the code."""
        return key_of(build.problem, self._job.bounds) if self._job.check else ""

    def _answer_keys(self, point: Point, build: Build) -> list[str]:
        """Given the probe. This problem's own copy comes first."""
        shared = key_of(self._question, point, self._fingerprint(build))
        return [key_of(shared, self._demands(build)), shared] if self._job.check else [shared]

    async def _built(self, points: Iterable[Point]) -> dict[Point, Row]:
        rows = {point: Row(self._job, self._space.params(point)) for point in points}
        await build_all(self._device, list(rows.values()))
        return rows

    async def recall(self, budget: float) -> Point | None:
        """The winner of a search that was complete, or had at least so many seconds."""
        in_thread = loops.current().run_in_thread
        if (stored := await in_thread(partial(TUNINGS.get, self._question))) is None:
            return None
        rows = await self._built([probe := tuple(stored)])
        self._probe = probe, rows[probe].built
        keys = self._answer_keys(*self._probe)
        answer = await in_thread(lambda: next(filter(None, map(TUNINGS.get, keys)), None))
        if answer is None or answer["budget"] < budget:
            return None
        expected = {tuple(point): fingerprint for point, fingerprint in answer["witnesses"]}
        winner: Point = next(iter(expected))
        rows |= await self._built(point for point in expected if point != probe)
        found = {point: self._fingerprint(rows[point].built) for point in expected}
        if found != expected or not self._space.allows(winner):
            return None
        if answer["passed"] != (demands := self._demands((row := rows[winner]).built)):
            await row.check(self._device)
            row.raise_if_it_lost_the_device()
            if row.error is not None or row.needs:
                return None
            await in_thread(partial(TUNINGS.put, keys[0], answer | {"passed": demands}))
        return winner

    async def keep(self, ranked: Sequence[tuple[Point, Build]], budget: float) -> None:
        """`ranked` has every case that was tried, and the winner first."""
        probe = self._probe or ranked[0]
        witnesses = [
            (point, self._fingerprint(build))
            for point, build in itertools.islice(_witnesses(ranked), _MOST_WITNESSES)
        ]
        answer = {"witnesses": witnesses, "budget": budget, "passed": self._demands(ranked[0][1])}

        def write() -> None:
            for key in self._answer_keys(*probe):
                TUNINGS.put(key, answer)
            TUNINGS.put(self._question, probe[0])

        await loops.current().run_in_thread(write)
