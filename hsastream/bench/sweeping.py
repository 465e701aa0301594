"""Builds, checks and times a kernel for every combination of some parameters."""

from __future__ import annotations

import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hsastream import ArgumentError, Device
from hsastream.bench.cluster.opening import Cluster, workers_of
from hsastream.bench.progress import progress_bar
from hsastream.bench.report import Report
from hsastream.bench.result import Result, case_of
from hsastream.bench.rows import Job, Row, is_lost, run_rows
from hsastream.bench.sampling import check_seconds, check_settings
from hsastream.bench.space import Space
from hsastream.runtime import loops


def _resume(job: Job, rows: Sequence[Row], earlier: Report) -> list[Result]:
    """Gives each row its earlier result, and returns those that belong to none.

    This sweep's are all stale, until their cases have been built and found the same.
    """
    waiting: defaultdict[str, deque[Row]] = defaultdict(deque)
    for row in rows:
        waiting[case_of(row.result)].append(row)
    others = []
    for result in earlier:
        if not (matches := waiting[case_of(result)]):
            others.append(replace(result, stale=result.stale or result.name == job.name))
        elif result.cache in (None, job.settings.cache):
            matches.popleft().result = replace(result, cache=job.settings.cache, stale=True)
        else:
            raise ArgumentError(f"the report to resume was taken with cache={result.cache!r}")
    if others and len(others) == len(earlier):
        raise ArgumentError(
            f"the report to resume has no case of this sweep: it has {others[0].label}, and the "
            f"sweep has {rows[0].result.label}"
        )
    return others


async def _run(device: Device | Cluster, rows: Sequence[Row], timeout: float) -> str | None:
    """Gives the reason, if it stopped early."""
    workers_lost = False

    async def run() -> None:
        nonlocal workers_lost
        if isinstance(device, Cluster):
            workers_lost = not await workers_of(device).run(rows)
            return
        # Those that could not be built come last, as building one may have lost the device.
        unbuilt = {row for row in rows if not (row.result.pending or row.result.fingerprint)}
        for last in (False, True):
            batch = [row for row in rows if (row in unbuilt) == last]
            if batch and not (last and is_lost(device)):
                with progress_bar(len(batch)) as show:
                    await run_rows(device, batch, show)

    in_time = await loops.current().run_for(timeout, run)
    if not isinstance(device, Cluster) and is_lost(device):
        return "device lost"
    return "workers lost" if workers_lost else None if in_time else "timed out"


async def sweep(
    device: Device | Cluster,
    case: Callable[..., Any],
    *,
    axes: Mapping[str, Iterable[Any]],
    where: Callable[..., Any] | None = None,
    check: Callable[..., Any] | None = None,
    name: str | None = None,
    timeout: float = math.inf,
    into: Report | None = None,
    resume: Report | str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Report:
    """A `Report` with a row for each combination of the axes' values, up to 10,000.

    A case that fails is a row with its error. On Ctrl-C or a timeout, the rows so far are
    returned, with `Report.stopped` set. All that a case may write is put back after it has run, so
    each case starts from the same contents, and the sweep leaves its buffers as it found them.

    Args:
      device: The device that it runs on, or a `Cluster`.
      case: A plain or async function of the parameters, and of ``device`` if it takes that. It
        returns a `Bound`, an `External`, a `Graph` or a `Case`.
      axes: The values of each parameter, by name.
      where: A plain function of the parameters. A combination for which it is false gets no row.
      check: A plain or async function of the outputs, as arrays, and of the parameters. It fails
        the case by raising, or by returning False.
      name: The report's title. The default is the name of `case`.
      timeout: Seconds for the whole sweep.
      into: A report that gets the rows so far under any cancellation.
      resume: The report of a sweep that stopped, or the path of one. A finished row is kept if
        its kernels, their arguments, `case` and `check` are still the same, and the rest are run.
      settings: ``cache``, ``warmup``, ``noise`` and ``max_time``, as for `measure`.

    Raises:
      ArgumentError: if the axes or a setting are not valid.
      LoadError: if the file to resume is no report.
    """
    check_seconds("timeout", timeout)
    name = str(name or getattr(case, "__name__", "case"))
    job, space = Job.of(name, case, check, check_settings(settings)), Space(axes, where)
    rows, others = [Row(job, space.params(point)) for point in space.listed()], []
    if resume is not None:
        others = _resume(job, rows, resume if isinstance(resume, Report) else Report.load(resume))
    report = Report() if into is None else into
    if report is resume:
        report.rows = []  # they are all in `rows` and `others`
    report.describe(name, None if isinstance(device, Cluster) else device)
    report.stopped = "cancelled"
    try:
        report.stopped = await _run(device, rows, timeout)
    except* KeyboardInterrupt:
        report.stopped = "interrupted"
    finally:
        report.rows += [*(row.result for row in rows), *others]
        if isinstance(device, Cluster):
            report.describe(name, workers_of(device).device_of(report.models))
        elif len(report.models) > 1:
            report.device = {}
    return report
