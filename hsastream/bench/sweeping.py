"""Builds, checks and times a kernel for every combination of some parameters."""

from __future__ import annotations

import inspect
import itertools
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import trio
from rich.console import Console
from rich.progress import Progress

from hsastream.bench.report import Report
from hsastream.bench.result import Result, plain
from hsastream.bench.sampling import (
    Rig,
    Sampler,
    Settings,
    Target,
    amount,
    blank_result,
    launches_of,
)
from hsastream.buffer import Buffer
from hsastream.device import Device
from hsastream.errors import ArgumentError

MOST_CASES = 10_000
_POISON = 0xFF  # NaN in every float type, and -1 or the largest value in an integer


@dataclass(frozen=True)
class Case:
    """What a sweep's `case` may return in place of a bare bound launch or graph."""

    target: Target
    _: KW_ONLY
    outputs: Sequence[Buffer] | None = None  # by default, all that it has non-const pointers to
    poison: bool = True  # False for a kernel that also reads its outputs
    bytes: float | None = None
    flops: float | None = None

    def written(self) -> list[Buffer]:
        if self.outputs is not None:
            return [self.outputs] if isinstance(self.outputs, Buffer) else list(self.outputs)
        return list(dict.fromkeys(b for bound in launches_of(self.target) for b in bound._writes))


async def _call(
    function: Callable[..., Any], args: Sequence[Any], offered: Mapping[str, Any]
) -> Any:
    """Calls a plain or async function with those of the offered keywords that it takes."""
    taken = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    wanted = (name for name in offered if name in taken or (takes_any and name != "device"))
    result = function(*args, **{name: offered[name] for name in wanted})
    return await result if inspect.isawaitable(result) else result


class _Row:
    def __init__(self, name: str, params: dict[str, Any]) -> None:
        self.params = params
        self._result = Result(name=name, params={key: plain(v) for key, v in params.items()})
        self.case: Case | None = None
        self.sampler: Sampler | None = None

    @property
    def result(self) -> Result:
        return self._result if self.sampler is None else self.sampler.result

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.case = self.sampler = None
            self._result = replace(self._result, error=f"{type(error).__name__}: {error}".strip())

    async def build(self, device: Device, make: Callable[..., Any], limit: trio.Semaphore) -> None:
        with self.catching():
            async with limit:
                made = await _call(make, (), {"device": device, **self.params})
            case = self.case = made if isinstance(made, Case) else Case(made)
            blank, work = blank_result(case.target), (amount(case.bytes), amount(case.flops))
            self._result = replace(self._result, registers=blank.registers, spills=blank.spills)
            self._result = replace(self._result, bytes=work[0], flops=work[1])

    async def prepare(self, rig: Rig, check: Callable[..., Any] | None) -> None:
        if (case := self.case) is None:
            return
        if check is not None:
            outputs = case.written()
            async with rig.device.open_stream("check") as stream:
                for output in outputs if case.poison else ():
                    await stream.fill(output.reshape(-1).view(np.uint8), _POISON)
                await stream.launch(case.target)
            verdict = await _call(
                check, [await output.download() for output in outputs], self.params
            )
            if verdict is not None and not np.all(verdict):
                raise AssertionError("the check failed")
        self.sampler = Sampler(rig, case.target, self._result)
        await self.sampler.warm_up()


def _combinations(axes: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    lists = {}
    for name, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ArgumentError(f"axis {name!r} must be a list of values, not {values!r}")
        lists[name] = list(itertools.islice(values, MOST_CASES + 1))
    if not 0 < math.prod(map(len, lists.values())) <= MOST_CASES:
        raise ArgumentError(f"the axes must make from 1 to {MOST_CASES} cases")
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


async def _time_interleaved(rows: list[_Row], show: Callable[[float], object]) -> None:
    """Each round goes through the cases in a new order, so that drift favours none."""
    chance = random.Random(0)
    while waiting := [row for row in rows if row.sampler and not row.sampler.done]:
        chance.shuffle(waiting)
        for row in waiting:
            with row.catching():
                assert row.sampler is not None
                await row.sampler.take_round()
        show(sum(row.sampler.progress if row.sampler else 1 for row in rows))


async def _run(
    rig: Rig, rows: list[_Row], case: Callable[..., Any], check: Callable[..., Any] | None
) -> None:
    console, compilers = Console(stderr=True), trio.Semaphore(len(os.sched_getaffinity(0)))
    # No thread redraws it: that would disturb the launches.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        building, checking, timing = (
            bar.add_task(stage, total=len(rows)) for stage in ("compiling", "checking", "timing")
        )

        async def build(row: _Row) -> None:
            await row.build(rig.device, case, compilers)
            bar.update(building, advance=1, refresh=True)

        async with trio.open_nursery() as nursery:
            for row in rows:
                nursery.start_soon(build, row)
        for row in rows:
            with row.catching():
                await row.prepare(rig, check)
            bar.update(checking, advance=1, refresh=True)
        await _time_interleaved(rows, lambda done: bar.update(timing, completed=done, refresh=True))


async def sweep(
    device: Device,
    case: Callable[..., Any],
    *,
    axes: Mapping[str, Iterable[Any]],
    check: Callable[..., Any] | None = None,
    name: str | None = None,
    timeout: float = math.inf,
    into: Report | None = None,
    **settings: Any,
) -> Report:
    """A row for each combination of the axes' values. `settings` are those of `measure`.

    `case(**params)` returns a bound launch, a graph or a `Case`; it also gets `device` if it has
    such a parameter. `check(*outputs, **params)` gets the outputs as arrays, and fails the case by
    raising or by returning False. Both may be async. On Ctrl-C, or after `timeout` seconds, the
    rows so far are returned, with `stopped` set. A report given as `into` gets them in any case.
    """
    if (
        not callable(case)
        or not (check is None or callable(check))
        or not isinstance(axes, Mapping)
    ):
        raise ArgumentError(
            "sweep takes a function as case, a dict as axes, and a function as check"
        )
    name = name or getattr(case, "__name__", "case")
    rows = [_Row(str(name), params) for params in _combinations(axes)]
    report = Report() if into is None else into
    report.describe(str(name), device)
    rig = await Rig.make(device, Settings(**settings))
    report.stopped = "cancelled"
    try:
        with trio.move_on_after(timeout) as scope:
            await _run(rig, rows, case, check)
        report.stopped = "timed out" if scope.cancelled_caught else None
    except* KeyboardInterrupt:
        report.stopped = "interrupted"
    finally:
        report.rows += [row.result for row in rows]
    return report
