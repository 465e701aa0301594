"""Takes rows through their stages on one device: build, check, warm up, and rounds of samples."""

from __future__ import annotations

import os
import random
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hsastream import Device
from hsastream.bench.callbacks import Callback
from hsastream.bench.cases import Case, check_outputs, clearable, restoring_writes
from hsastream.bench.origin import Origin
from hsastream.bench.progress import CHECKING, COMPILING, TIMING, Show
from hsastream.bench.result import Result, plain
from hsastream.bench.sampling import Rig, Sampler, Settings, amount, blank_result
from hsastream.native._launch import unwrap
from hsastream.runtime import loops
from hsastream.runtime.runtime import Runtime

_TURN_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class Job:
    """What the user wants done for each row."""

    name: str
    case: Callback
    check: Callback | None
    settings: Settings

    def blank(self, params: dict[str, Any]) -> Result:
        shown = {name: plain(value) for name, value in params.items()}
        return Result(name=self.name, params=shown, cache=self.settings.cache, pending=True)


def is_lost(device: Device) -> bool:
    return unwrap(device).engine.lost is not None


def builders() -> int:
    """How many cases to build at once."""
    return len(os.sched_getaffinity(0))


class _Turns:
    """A device's line of cases. The first is the one that may run."""

    def __init__(self, _: Runtime) -> None:
        self.queue: list[object] = []


@asynccontextmanager
async def _running(device: Device, case: Case) -> AsyncIterator[None]:
    """One case at a time: those of two tasks would spoil each other's times, checks and data."""
    queue = unwrap(device).part(_Turns).queue
    queue.append(ticket := object())
    try:
        while queue[0] is not ticket:
            await loops.current().sleep(_TURN_POLL_SECONDS)
        async with restoring_writes(device, case):
            yield
    finally:
        queue.remove(ticket)


class Row:
    """One case. A step that raises leaves its error here, and later steps then do nothing."""

    def __init__(self, job: Job, params: dict[str, Any], result: Result | None = None) -> None:
        self.job, self.params = job, params
        self.case: Case | None = None
        self.sampler: Sampler | None = None
        self.error: Exception | None = None
        self.lost_the_device = False
        self.passes_cleared: bool | None = None  # if its outputs had to be cleared for the check
        self._result = result or job.blank(params)

    @property
    def result(self) -> Result:
        return self._result if self.sampler is None else self.sampler.result

    @result.setter
    def result(self, result: Result) -> None:
        self._result, self.sampler = result, None

    @contextmanager
    def _catching(self, device: Device) -> Iterator[None]:
        blameless = is_lost(device)  # by another case, so this one has yet to be tried
        try:
            yield
        except Exception as error:
            self.lost_the_device = is_lost(device) and not blameless
            self.fail(error, blameless=blameless)

    async def build(self, device: Device) -> None:
        with self._catching(device):
            made = await self.job.case.result({"device": device, **self.params})
            case = made if isinstance(made, Case) else Case(made)
            blank, work = blank_result(case.target), (amount(case.bytes), amount(case.flops))
            self._result = replace(self._result, registers=blank.registers, spills=blank.spills)
            self._result = replace(self._result, bytes=work[0], flops=work[1], error=None)
            self.case, self.error = case, None

    async def check(self, device: Device) -> None:
        """Outputs that hold the answer already would pass any kernel, so it also clears them."""
        if (case := self.case) is None or self.job.check is None:
            return
        run = partial(check_outputs, device, case, self.job.check, self.params)
        with self._catching(device):
            async with _running(device, case):
                if await run() or not (cleared := clearable(case)):
                    return
            async with _running(device, case):
                try:
                    self.passes_cleared = await run(cleared)
                except Exception:
                    if is_lost(device):
                        raise
                    self.passes_cleared = False

    def fail(self, error: Exception, *, blameless: bool = False) -> None:
        self.case, self.error = None, error
        text = f"{type(error).__name__}: {error}".strip()
        rounds = self.result.rounds if blameless else ()
        self.result = replace(self._result, rounds=rounds, error=text, pending=blameless)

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
    """A case that fails on cleared outputs may only be reading them, unless another passes."""
    if any(row.passes_cleared for row in rows):
        for row in rows:
            if row.passes_cleared is False and row.case is not None:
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
    for row in rows:
        if (stamped := origin.stamp(row.result)) != row.result:
            row.result = replace(stamped, rounds=())
    counts = iter(range(1, len(rows) + 1))

    def passed(row: Row, stage: str, count: int) -> None:
        row.error = None  # its frames hold the case's buffers, and the result has its text
        show(stage, count)

    await build_all(device, rows, lambda row: passed(row, COMPILING, next(counts)))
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
