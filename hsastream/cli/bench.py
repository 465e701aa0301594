"""`hsastream bench` and `hsastream compare`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import trio

import hsastream as hs
from hsastream.bench import Report, chain, compare, comparison, copies, pipeline, sweep, waits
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


async def _sweep(name: str | None, path: Path, timeout: float, report: Report) -> None:
    options = {"name": path.stem, "timeout": timeout, **sweep_file.read(path)}
    async with hs.open_device(name) as device:
        await sweep(device, into=report, **options)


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


def run(
    device: str | None,
    path: Path | None,
    outputs: Sequence[Path],
    timeout: float,
    rounds: int | None,
    quick: bool,
) -> int:
    if path is not None and (rounds or quick):
        raise hs.ArgumentError(f"--rounds and --quick do not apply to a sweep such as {path}")
    for output in outputs:  # before the run, which may be long
        check_suffix(output)
        if not output.parent.is_dir():
            raise hs.ArgumentError(f"cannot save {output}: there is no folder {output.parent}")
    report = Report()
    try:
        if path is None:
            trio.run(_machine, device, rounds or ROUNDS, quick, report)
        else:
            trio.run(_sweep, device, path, timeout, report)
    finally:
        if report.rows:
            if path is not None:
                console().print(report)
            for output in sorted(outputs, key=lambda output: output.suffix.lower() != ".json"):
                report.save(output)
    return 130 if report.stopped == "interrupted" else int(any(row.error for row in report))


def run_compare(old_path: Path, new_path: Path, threshold: float) -> int:
    old, new = Report.load(old_path), Report.load(new_path)
    if old.device != new.device:
        print(f"the devices differ: {old.device.get('name')}, then {new.device.get('name')}")
    changes = compare(old, new, threshold=threshold)
    if not any(change.old and change.new for change in changes):
        raise hs.ArgumentError(f"{old_path} and {new_path} have no case in common")
    if significant := [change for change in changes if change.verdict != "same"]:
        console().print(comparison.table(significant))
    regressions = sum(change.regression for change in changes)
    print(f"{len(changes)} cases: {len(changes) - len(significant)} the same, {regressions} worse")
    return int(regressions > 0)
