"""Builds, checks and times a kernel for every combination of some parameters."""

from __future__ import annotations

import inspect
import itertools
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, final

import numpy as np
from rich.console import Console
from rich.progress import Progress

from hsastream import ArgumentError, Buffer, Device
from hsastream.bench.report import Report
from hsastream.bench.restoring import as_buffer, distinct, restoring, tensors_of, writes_of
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
from hsastream.runtime import loops

MOST_CASES = 10_000
_POISON = 0xFF  # NaN in every float type, and -1 or the largest value in an integer


@final
@dataclass(frozen=True)
class Case:
    """What the ``case`` of a `sweep` may return in place of a bare launch.

    Attributes:
      target: The `Bound`, `External` or `Graph` to time.
      outputs: The buffers or tensors that ``check`` gets. The default is all that it may write.
      poison: Whether the outputs are filled with ``0xFF`` bytes before the check's run. It shows
        up items that are not written. Pass True only if the target reads none of the outputs.
      bytes: What one run moves.
      flops: The floating-point operations of one run.
    """

    target: Target
    _: KW_ONLY
    outputs: Sequence[Any] | None = None
    poison: bool = False
    bytes: float | None = None
    flops: float | None = None

    def written(self) -> list[Buffer]:
        """The `outputs`, or else the buffers that the target may write."""
        if self.outputs is None:
            return _writes(self.target)
        return [as_buffer(launches_of(self.target)[0], each) for each in _declared(self)]


def _declared(case: Case) -> list[Any]:
    if case.outputs is None:
        return []
    return [case.outputs] if hasattr(case.outputs, "__dlpack__") else list(case.outputs)


def _writes(target: Target) -> list[Buffer]:
    return distinct(each for launch in launches_of(target) for each in writes_of(launch))


def _restoring(device: Device, case: Case) -> AbstractAsyncContextManager[None]:
    changed = distinct([*_writes(case.target), *(case.written() if case.poison else ())])
    declared = [each for each in _declared(case) if not isinstance(each, Buffer)]
    return restoring(device, changed, tensors_of(launches_of(case.target)) + declared)


async def _check(device: Device, case: Case, check: Callable[..., Any], params: Any) -> None:
    outputs = case.written()
    async with device.open_stream("check") as stream:
        for output in outputs if case.poison else ():
            await stream.fill(output.reshape(-1).view(np.uint8), _POISON)
        await stream.launch(case.target)
    verdict = await _call(check, [await output.download() for output in outputs], params)
    if verdict is not None and not np.all(verdict):
        raise AssertionError("the check failed")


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

    async def build(self, device: Device, make: Callable[..., Any]) -> None:
        with self.catching():
            made = await _call(make, (), {"device": device, **self.params})
            case = self.case = made if isinstance(made, Case) else Case(made)
            blank, work = blank_result(case.target), (amount(case.bytes), amount(case.flops))
            self._result = replace(self._result, registers=blank.registers, spills=blank.spills)
            self._result = replace(self._result, bytes=work[0], flops=work[1])

    async def prepare(self, rig: Rig, check: Callable[..., Any] | None) -> None:
        if (case := self.case) is None:
            return
        async with _restoring(rig.device, case):
            if check is not None:
                await _check(rig.device, case, check, self.params)
            self.sampler = Sampler(rig, case.target, self._result)
            await self.sampler.warm_up()

    async def take_round(self, device: Device) -> None:
        assert self.case is not None and self.sampler is not None
        async with _restoring(device, self.case):
            await self.sampler.take_round()


def check_settings(settings: Mapping[str, Any]) -> Settings:
    known = [field.name for field in fields(Settings)]
    if unknown := [name for name in settings if name not in known]:
        raise ArgumentError(f"there is no setting {unknown[0]!r}: choose from {', '.join(known)}")
    return Settings(**settings)


def check_timeout(timeout: object) -> None:
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise ArgumentError(f"timeout must be a number of at least 0, not {timeout!r}")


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
    if not 0 < math.prod(map(len, lists.values())) <= MOST_CASES:
        raise ArgumentError(f"the axes must make from 1 to {MOST_CASES} cases")
    return lists


def _combinations(axes: object) -> list[dict[str, Any]]:
    lists = check_axes(axes)
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


async def _time_interleaved(
    device: Device, rows: list[_Row], show: Callable[[float], object]
) -> None:
    """Each round goes through the cases in a new order, so that drift favours none."""
    chance = random.Random(0)
    while waiting := [row for row in rows if row.sampler and not row.sampler.done]:
        chance.shuffle(waiting)
        for row in waiting:
            with row.catching():
                await row.take_round(device)
        show(sum(row.sampler.progress if row.sampler else 1 for row in rows))


async def _run(
    rig: Rig, rows: list[_Row], case: Callable[..., Any], check: Callable[..., Any] | None
) -> None:
    console, unbuilt = Console(stderr=True), iter(rows)
    # No thread redraws it: that would disturb the launches.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        building, checking, timing = (
            bar.add_task(stage, total=len(rows)) for stage in ("compiling", "checking", "timing")
        )

        async def build() -> None:
            for row in unbuilt:
                await row.build(rig.device, case)
                bar.update(building, advance=1, refresh=True)

        await loops.current().run_all([build] * len(os.sched_getaffinity(0)))
        for row in rows:
            with row.catching():
                await row.prepare(rig, check)
            bar.update(checking, advance=1, refresh=True)
        await _time_interleaved(
            rig.device, rows, lambda done: bar.update(timing, completed=done, refresh=True)
        )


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
    """A `Report` with a row for each combination of the axes' values, up to 10,000.

    A case that fails is a row with its error. On Ctrl-C or a timeout, the rows so far are
    returned, with `Report.stopped` set. All that a case may write is put back after it has run, so
    each case starts from the same contents, and the sweep leaves its buffers as it found them.

    Args:
      device: The device that it runs on.
      case: A plain or async function of the parameters, and of ``device`` if it takes that. It
        returns a `Bound`, an `External`, a `Graph` or a `Case`.
      axes: The values of each parameter, by name.
      check: A plain or async function of the outputs, as arrays, and of the parameters. It fails
        the case by raising, or by returning False.
      name: The report's title. The default is the name of `case`.
      timeout: Seconds for the whole sweep.
      into: A report that gets the rows so far under any cancellation.
      settings: ``cache``, ``warmup``, ``noise`` and ``max_time``, as for `measure`.

    Raises:
      ArgumentError: if the axes or a setting are not valid.
    """
    if (
        not callable(case)
        or not (check is None or callable(check))
        or not isinstance(axes, Mapping)
    ):
        raise ArgumentError(
            "sweep takes a function as case, a dict as axes, and a function as check"
        )
    check_timeout(timeout)
    name = name or getattr(case, "__name__", "case")
    rows = [_Row(str(name), params) for params in _combinations(axes)]
    report = Report() if into is None else into
    report.describe(str(name), device)
    rig = await Rig.make(device, check_settings(settings))
    report.stopped = "cancelled"
    try:
        in_time = await loops.current().run_for(timeout, lambda: _run(rig, rows, case, check))
        report.stopped = None if in_time else "timed out"
    except* KeyboardInterrupt:
        report.stopped = "interrupted"
    finally:
        report.rows += [row.result for row in rows]
    return report
