"""Finds the fastest of the cases that it is given, batch by batch, with few runs of slow ones."""

import math
import random
import time
from collections.abc import Sequence

from hsastream import OutOfMemory
from hsastream.bench.builds import Build
from hsastream.bench.rows import Job, Row, build_all, fail_unproven
from hsastream.bench.sampling import Rig
from hsastream.bench.space import Point, Space

_HEAT_ROUNDS, _FINAL_ROUNDS = 3, 15
_MOST_FINALISTS = 8  # they keep their buffers


class _Entrant(Row):
    def __init__(self, job: Job, space: Space, point: Point) -> None:
        super().__init__(job, space.params(point))
        self.point, self.checked = point, False

    def is_clearly_behind(self, seconds: float) -> bool:
        """Even at its best. The margin is 2x after one round, 25% after two, 11% after three."""
        result = self.result
        return min(result.samples) > seconds * (1 + 1 / len(result.rounds) ** 2)


class Contest:
    """It may be cancelled anywhere: `finalists` is ranked, and its first has passed the check."""

    def __init__(self, rig: Rig, job: Job, space: Space, seconds: float) -> None:
        self._rig, self._device, self._job, self._space = rig, rig.device, job, space
        self._start, self._seconds = time.monotonic(), seconds
        self._chance = random.Random(0)
        self._builds: dict[Point, Build] = {}
        self.finalists: list[_Entrant] = []
        self.times: dict[Point, float] = {}  # infinite for a failure
        self._first_failure: tuple[str, Exception] | None = None

    def seconds_left(self, share: float = 1) -> float:
        """Of this share of its time. With none left, a race ends with its round."""
        return max(self._start + share * self._seconds - time.monotonic(), 0)

    def ranked(self) -> list[tuple[Point, Build]]:
        """Every case, with the winner first. If none has worked, it raises the first's error."""
        if not self.finalists:
            assert self._first_failure is not None
            label, error = self._first_failure
            error.add_note(f"None of the {len(self.times)} cases worked. This is from {label}.")
            raise error
        winner = self.finalists[0].point
        order = sorted(self.times, key=lambda point: (point != winner, self.times[point]))
        return [(point, self._builds[point]) for point in order]

    async def admit(self, points: Sequence[Point]) -> None:
        for point in await self._heat(points):  # the rest of the batch may have been in its way
            await self._heat([point])

    async def finish(self) -> None:
        await self._race(self.finalists, _FINAL_ROUNDS)

    async def _heat(self, points: Sequence[Point]) -> list[Point]:
        """Gives those that found no memory."""
        entrants = [_Entrant(self._job, self._space, point) for point in points]
        await build_all(self._device, entrants)
        self._builds |= {each.point: each.built for each in entrants}
        warmup = self._rig.settings.warmup  # for the device's clocks, which fell while it compiled
        for each in entrants:
            await each.warm_up(self._rig, warmup)
            warmup = 0 if each.sampler else warmup
        await self._race([*self.finalists, *entrants], _HEAT_ROUNDS)
        crowded = [each.point for each in entrants if isinstance(each.error, OutOfMemory)]
        for each in entrants:
            each.error = None  # its frames hold the entrant and its buffers, in a cycle
        return crowded

    async def _race(self, field: list[_Entrant], rounds: int) -> None:
        for turn in range(1, rounds + 1):
            for each in self._chance.sample(field, len(field)):
                if len(each.result.rounds) < turn:
                    await each.take_round(self._device)
            field = await self._survivors(field)
            self.finalists = field[:_MOST_FINALISTS]
            if len(field) < 2 or not self.seconds_left():
                return

    async def _survivors(self, field: list[_Entrant]) -> list[_Entrant]:
        """Only a leader is checked, as only a leader can put others out."""
        times = {each: each.result.median if each.sampler else math.inf for each in field}
        field = sorted(field, key=times.__getitem__)
        for each in field:
            if not each.checked:
                await each.check(self._device)
                each.checked = True
            if each.error is None and not each.needs:
                break
        fail_unproven(field)
        for each in field:
            self.times[each.point] = math.inf if each.error else times[each]
            self._note_failure(each)
        field = [each for each in field if each.error is None]
        return field[:1] + [e for e in field[1:] if not e.is_clearly_behind(times[field[0]])]

    def _note_failure(self, entrant: _Entrant) -> None:
        entrant.raise_if_it_lost_the_device()
        if entrant.error is not None and self._first_failure is None:
            self._first_failure = entrant.result.label, entrant.error
