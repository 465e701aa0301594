"""Takes rows through their stages on one device: build, check, warm up, and rounds of samples."""

from __future__ import annotations

import os
import random
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hsastream import Device, DeviceLost
from hsastream.bench.builds import Build
from hsastream.bench.callbacks import Callback
from hsastream.bench.cases import Case, check_outputs, clearable, restoring_writes
from hsastream.bench.origin import Origin
from hsastream.bench.progress import CHECKING, COMPILING, TIMING, Show
from hsastream.bench.result import Result, plain
from hsastream.bench.sampling import Rig, Sampler, Settings, amount, blank_result
from hsastream.bench.turns import turn
from hsastream.native._launch import unwrap
from hsastream.runtime import loops
from hsastream.stable import code_text, numbers_text
from hsastream.store import key_of


@dataclass(frozen=True)
class Job:
    """What the user wants done for each row."""

    name: str
    case: Callback
    check: Callback | None
    settings: Settings
    code: str  # a hash of both functions
    bounds: str  # the numbers that the check refers to, from before it could change any

    @classmethod
    def of(cls, name: str, case: object, check: object, settings: Settings) -> Job:
        callbacks = Callback("case", case), Callback.optional("check", check)
        code = key_of(code_text(case), code_text(check))
        return cls(name, *callbacks, settings, code, numbers_text(check))

    def blank(self, params: dict[str, Any]) -> Result:
        shown = {name: plain(value) for name, value in params.items()}
        return Result(name=self.name, params=shown, cache=self.settings.cache, pending=True)


def failed(result: Result, error: str) -> Result:
    """One that is still stale was never built, so its fingerprint is of some other code."""
    result = replace(result, fingerprint=None, stale=False) if result.stale else result
    return replace(result, rounds=(), error=error, pending=False)


def is_lost(device: Device) -> bool:
    return unwrap(device).engine.lost is not None


def builders() -> int:
    """How many cases to build at once."""
    return len(os.sched_getaffinity(0))


@asynccontextmanager
async def _running(device: Device, case: Case) -> AsyncIterator[None]:
    async with turn(device), restoring_writes(device, case):
        yield


class Row:
    """One case. A step that raises leaves its error here, and later steps then do nothing."""

    def __init__(self, job: Job, params: dict[str, Any], result: Result | None = None) -> None:
        self.job, self.params = job, params
        self.case: Case | None = None  # while there is more to do with it
        self.built = Build()
        self.sampler: Sampler | None = None
        self.error: Exception | None = None
        self._lost_the_device = False
        # If its outputs held the answer: those that it passes without, and those that it does not.
        self.rewrites: set[int] = set()
        self.needs: set[int] = set()
        self._result = result or job.blank(params)

    @property
    def result(self) -> Result:
        return self._result if self.sampler is None else self.sampler.result

    @result.setter
    def result(self, result: Result) -> None:
        self._result, self.sampler = result, None

    @property
    def is_due(self) -> bool:
        return self.result.pending or self.result.stale

    @contextmanager
    def _catching(self, device: Device) -> Iterator[None]:
        blameless = is_lost(device)  # by another case, so this one has yet to be tried
        try:
            yield
        except Exception as error:
            self._lost_the_device = is_lost(device) and not blameless
            self.fail(error, blameless=blameless)

    async def build(self, device: Device) -> None:
        """An earlier result stands only if it was of the very same work."""
        with self._catching(device):
            made = await self.job.case.result({"device": device, **self.params})
            case = made if isinstance(made, Case) else Case(made)
            blank, work = blank_result(case.target), (amount(case.bytes), amount(case.flops))
            self.built = Build.of(case)
            fingerprint = key_of(self.job.code, self.job.bounds, self.built, case.poison)
            if (result := self._result).fingerprint != fingerprint:
                result = replace(self.job.blank(self.params), fingerprint=fingerprint)
            result = replace(result, registers=blank.registers, spills=blank.spills, stale=False)
            self._result = replace(result, bytes=work[0], flops=work[1])
            if result.pending:
                self.case, self._result = case, replace(self._result, error=None)

    async def check(self, device: Device) -> None:
        """Outputs that hold the answer already would pass any kernel, so it also clears each."""
        if (case := self.case) is None or self.job.check is None:
            return
        run = partial(check_outputs, device, case, self.job.check, self.params)
        with self._catching(device):
            async with _running(device, case):
                if await run():
                    return
            for place, output in clearable(case).items():
                async with _running(device, case):
                    try:
                        await run([output])
                        self.rewrites.add(place)
                    except Exception:
                        if is_lost(device):
                            raise
                        self.needs.add(place)

    def fail(self, error: Exception, *, blameless: bool = False) -> None:
        self.case, self.error = None, error
        text = f"{type(error).__name__}: {error}".strip()
        if blameless or (self.result.stale and self.result.rounds):
            # Stale samples are good again once a slip in the source has been undone.
            self.result = replace(self.result, error=text, pending=True)
        else:
            self.result = failed(self._result, text)

    def raise_if_it_lost_the_device(self) -> None:
        if self._lost_the_device:
            raise DeviceLost(
                f"{self.result.label} lost the device ({self.error}): restart the process, "
                "and fix that case or rule it out with where="
            ) from self.error

    async def warm_up(self, rig: Rig, seconds: float) -> None:
        if self.case is not None:
            with self._catching(rig.device):
                async with _running(rig.device, self.case):
                    self.sampler = Sampler(rig, self.case.target, self._result)
                    await self.sampler.warm_up(seconds)

    async def take_round(self, device: Device) -> None:
        if self.case is not None and self.sampler is not None:
            with self._catching(device):
                async with _running(device, self.case):
                    await self.sampler.take_round()


def fail_unproven(rows: Sequence[Row]) -> None:
    """A case that fails on a cleared output may only be reading it, unless another passes."""
    rewritten = {place for row in rows for place in row.rewrites}
    for row in rows:
        if row.needs & rewritten and row.case is not None:
            row.fail(AssertionError("the check passes only as the outputs held the answer"))


async def build_all(
    device: Device, rows: Sequence[Row], built: Callable[[Row], object] = lambda _: None
) -> None:
    unbuilt = iter(rows)

    async def build() -> None:
        for row in unbuilt:
            await row.build(device)
            built(row)

    await loops.current().run_all([build] * min(builders(), len(rows)))


async def run_rows(device: Device, rows: Sequence[Row], show: Show) -> None:
    """Finishes rows of one job. Samples from before are kept if they have the same `Origin`."""
    rig, origin = await Rig.make(device, rows[0].job.settings), await Origin.of(device)
    counts = iter(range(1, len(rows) + 1))

    def passed(row: Row, stage: str, count: int) -> None:
        row.error = None  # its frames hold the case's buffers, and the result has its text
        show(stage, count)

    def built(row: Row) -> None:
        is_kept = row.result.stale or not (row.case or row.error)
        if not is_kept and (stamped := origin.stamp(row.result)) != row.result:
            row.result = replace(stamped, rounds=())
        passed(row, COMPILING, next(counts))

    await build_all(device, rows, built)
    for count, row in enumerate(rows, 1):
        await row.check(device)
        await row.warm_up(rig, rig.settings.warmup)
        passed(row, CHECKING, count)
    fail_unproven(rows)
    chance = random.Random(0)
    while waiting := [row for row in rows if row.sampler and not row.sampler.done]:
        chance.shuffle(waiting)  # so that drift favours none
        for row in waiting:
            await row.take_round(device)
        show(TIMING, sum(row.sampler.progress if row.sampler else 1 for row in rows))
