"""Keeps what `tune` has found, and tells whether it still holds.

Only the user's `case` knows the kernel's source, so a few cases are built again as witnesses. The
question leads to one point of the space, the probe. What that builds leads to the answer, so that
one `case` can serve several sources and sizes. The answer names the other witnesses.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hsastream import ArgumentError, Device
from hsastream.bench.rows import Job, Row, build_all
from hsastream.bench.sampling import kernel_of, launches_of, name_of
from hsastream.bench.space import Point, Space
from hsastream.native._launch import unwrap
from hsastream.runtime import loops
from hsastream.stable import Unstable, code_text, stable_text
from hsastream.store import TUNINGS, key_of

_FORMAT = 2
_MOST_WITNESSES = 16
_WHERE_SAMPLES = 1000  # of its answers, as it may depend on more than its code


class Build(NamedTuple):
    """What a case was made from. All is empty if it could not be built."""

    sources: str = ""  # the same for cases that differ only in options, templates or arguments
    code: str = ""  # with the compiler, the options and the headers
    sizes: str = ""

    @classmethod
    def of(cls, row: Row) -> "Build":
        if row.case is None:
            return cls()
        launches = launches_of(row.case.target)
        kernels = filter(None, map(kernel_of, launches))
        catalogues = [unwrap(kernel.module).catalogue for kernel in kernels]
        ops = [unwrap(launch).op for launch in launches]
        return cls(
            key_of(*(each.source or each.fingerprint for each in catalogues)),
            key_of(*map(name_of, launches), *(each.fingerprint for each in catalogues)),
            key_of(*((span.shape, span.dtype) for op in ops for span, _ in op.accesses)),
        )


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


def _bound_numbers(check: object) -> str:
    """Such as a tolerance. Its arrays may be new in every process, and say nothing of a kernel."""
    bound = [*enumerate(check.args), *check.keywords.items()] if isinstance(check, partial) else []
    return stable_text([each for each in bound if isinstance(each[1], int | float)])


class Shelf:
    """The place in the store for one call of `tune`."""

    def __init__(self, device: Device, job: Job, space: Space, key: object) -> None:
        self._device, self._job, self._space, self._sized = device, job, space, key is None
        functions = [
            each and code_text(each.function) for each in (job.case, job.check, space.where)
        ]
        sample = itertools.islice(space.scattered(), _WHERE_SAMPLES if space.where else 0)
        self._question = key_of(
            _FORMAT,
            (device.backend, device.name, device.arch, device.limits.compute_units),
            stable_text([list(space.axes.items()), functions, job.settings.cache]),
            bytes(map(space.allows, sample)),
            _text_of_key(key),
            _bound_numbers(job.check and job.check.function),
        )
        self._probe: tuple[Point, Build] | None = None

    def _fingerprint(self, build: Build) -> str:
        """A user's key says which sizes are alike."""
        return build.code + build.sizes * self._sized

    def _answer_key(self, probe: tuple[Point, Build]) -> str:
        return key_of(self._question, probe[0], self._fingerprint(probe[1]))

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
        self._probe = probe, Build.of(rows[probe])
        answer = await in_thread(partial(TUNINGS.get, self._answer_key(self._probe)))
        if answer is None or answer["budget"] < budget:
            return None
        expected = {tuple(point): fingerprint for point, fingerprint in answer["witnesses"]}
        winner: Point = next(iter(expected))
        rows |= await self._built(point for point in expected if point != probe)
        found = {point: self._fingerprint(Build.of(rows[point])) for point in expected}
        return winner if found == expected and self._space.allows(winner) else None

    async def keep(self, ranked: Sequence[tuple[Point, Build]], budget: float) -> None:
        """`ranked` has every case that was tried, and the winner first."""
        probe, chosen = self._probe or ranked[0], _witnesses(ranked)
        witnesses = [
            (point, self._fingerprint(build))
            for point, build in itertools.islice(chosen, _MOST_WITNESSES)
        ]

        def write() -> None:
            TUNINGS.put(self._answer_key(probe), {"witnesses": witnesses, "budget": budget})
            TUNINGS.put(self._question, probe[0])

        await loops.current().run_in_thread(write)
