"""`hsastream bench`, `compare` and `merge`."""

import signal
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

import hsastream as hs
from hsastream.bench import Report, chain, compare, comparison, copies, pipeline, sweep, waits
from hsastream.bench.cluster.opening import CASE_TIMEOUT, Cluster, open_cluster
from hsastream.bench.cupy_pipeline import rival_for
from hsastream.bench.heats import Heat, Peer, with_ratios
from hsastream.bench.hip import Hip
from hsastream.bench.overhead import launch_overhead
from hsastream.bench.report import check_suffix
from hsastream.bench.request_cost import request_cost
from hsastream.bench.workload import Workload
from hsastream.cli import devices, sweep_file
from hsastream.cli.terminal import console

ROUNDS = 7
_STATUS = {"interrupted": 128 + signal.SIGINT, "cancelled": 128 + signal.SIGTERM}


async def _until_terminated(work: Callable[[], Awaitable[object]]) -> None:
    """A batch system ends a job with SIGTERM, and a closed terminal with SIGHUP."""
    token, scope = trio.lowlevel.current_trio_token(), trio.CancelScope()
    with ExitStack() as handlers, scope:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda *_: token.run_sync_soon(scope.cancel))
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        await work()


def _open(options: Namespace) -> AbstractAsyncContextManager[hs.Device | Cluster]:
    if options.ray is None:
        return hs.open_device(options.device)
    limit = CASE_TIMEOUT if options.case_timeout is None else options.case_timeout
    return open_cluster(options.ray or None, options.device, case_timeout=limit)


async def _sweep(options: Namespace, report: Report) -> None:
    path = options.file
    given = {"name": path.stem, "timeout": options.timeout, **sweep_file.read(path)}
    async with _open(options) as device:
        await _until_terminated(partial(sweep, device, into=report, resume=options.resume, **given))


def _hip(device: hs.Device) -> Peer | None:
    """Prints how HIP is called, or why it is not."""
    try:
        peer = Hip(device)
    except (hs.Error, OSError) as error:
        print(f"HIP is left out: {error}\n")
        return None
    print(peer.method, end="\n\n")
    return peer


async def _machine(name: str | None, rounds: int, quick: bool, report: Report) -> None:
    """Prints each race as it ends, so that a run which stops early still tells something."""
    async with hs.open_device(name) as device:
        devices.run(verbose=True)
        size = ", quick: too few operations to compare" if quick else ""
        print(f"\nMedians on {device.backend}:{device.index} (rounds: {rounds}{size}).")
        work, peer = await Workload.make(device), _hip(device)
        report.describe("launches, waits, copies and pipelines", device)
        report.stopped = "incomplete"
        overhead = await (await launch_overhead(device, quick=quick)).run(device, rounds)
        print(overhead, end="\n\n", flush=True)
        report.rows += overhead.rows

        async def run_heats(heats: Iterable[Heat]) -> None:
            for heat in heats:
                part = await heat.run(device, rounds)
                print(with_ratios(part), flush=True)
                report.rows += [replace(row, name=f"{heat.title}: {row.name}") for row in part]

        for subject in (chain, waits, copies):
            await run_heats(subject.heats(work, peer, quick=quick))
        rival, note = rival_for(device)
        print(note, end="\n\n")
        await run_heats(pipeline.heats(await pipeline.Pipeline.make(device), rival, quick=quick))
        await run_heats([await request_cost(device, quick=quick)])
        report.stopped = None


def _check_outputs(outputs: Sequence[Path]) -> None:
    for output in outputs:
        check_suffix(output)
        if not output.parent.is_dir():
            raise hs.ArgumentError(f"cannot save {output}: there is no folder {output.parent}")


def _save(report: Report, outputs: Sequence[Path]) -> None:
    """JSON comes first, as it holds all, and a plot can fail."""
    for output in sorted(outputs, key=lambda output: output.suffix.lower() != ".json"):
        report.save(output)


def run(options: Namespace) -> int:
    path, outputs, report = options.file, options.output, Report()
    if path is not None and (options.rounds or options.quick):
        raise hs.ArgumentError(f"--rounds and --quick do not apply to a sweep such as {path}")
    if path is None and options.resume:
        raise hs.ArgumentError("--resume is for a sweep: name its file")
    if path is None and options.ray is not None:
        raise hs.ArgumentError("--ray is for a sweep: name its file, before --ray")
    if options.ray is None and options.case_timeout is not None:
        raise hs.ArgumentError("--case-timeout needs --ray: only a worker can be stopped mid-case")
    if options.resume and not outputs:
        outputs = [options.resume]
    _check_outputs(outputs)  # before the run, which may be long
    try:
        if path is None:
            trio.run(_machine, options.device, options.rounds or ROUNDS, options.quick, report)
        else:
            trio.run(_sweep, options, report)
    finally:
        try:
            _save(report, outputs if report.rows else ())
        finally:
            if report.rows and path is not None:
                console().print(report)
    return _STATUS.get(report.stopped or "", int(any(row.error for row in report)))


def run_merge(paths: Sequence[Path], outputs: Sequence[Path]) -> int:
    _check_outputs(outputs)
    _save(report := Report.merge(*map(Report.load, paths)), outputs)
    console().print(report)
    return 0


def run_compare(old_path: Path, new_path: Path, threshold: float) -> int:
    old, new = Report.load(old_path), Report.load(new_path)
    if old.device and new.device and old.device != new.device:
        print(f"the devices differ: {old.device.get('name')}, then {new.device.get('name')}")
    changes = compare(old, new, threshold=threshold)
    if not any(change.old and change.new for change in changes):
        raise hs.ArgumentError(f"{old_path} and {new_path} have no case in common")
    if significant := [change for change in changes if change.verdict != "same"]:
        console().print(comparison.table(significant))
    regressions = sum(change.regression for change in changes)
    print(f"{len(changes)} cases: {len(changes) - len(significant)} the same, {regressions} worse")
    return int(regressions > 0)
