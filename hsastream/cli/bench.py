"""`hsastream bench` and `hsastream compare`."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trio

import hsastream as hs
from hsastream.bench import Report, compare, comparison, sweep
from hsastream.bench.overhead import launch_overhead
from hsastream.bench.report import check_suffix
from hsastream.cli.terminal import console


def _definitions(path: Path) -> dict[str, Any]:
    sys.path.insert(0, str(path.resolve().parent))  # as when Python runs a script
    names = runpy.run_path(str(path), run_name=path.stem)
    if "case" not in names or "axes" not in names:
        raise hs.ArgumentError(
            f"{path} must define `case` and `axes`, and may define `check` and `settings`"
        )
    return names


async def _measure(name: str | None, path: Path | None, timeout: float, report: Report) -> None:
    names = {} if path is None else _definitions(path)
    async with hs.open_device(name) as device:
        if path is None:
            vars(report).update(vars(await launch_overhead(device)))
        else:
            options = {"name": path.stem, "timeout": timeout, **names.get("settings", {})}
            options |= {"axes": names["axes"], "check": names.get("check"), "into": report}
            await sweep(device, names["case"], **options)


def run(device: str | None, path: Path | None, outputs: Sequence[Path], timeout: float) -> int:
    for output in outputs:  # before the run, which may be long
        check_suffix(output)
        if not output.parent.is_dir():
            raise hs.ArgumentError(f"cannot save {output}: there is no folder {output.parent}")
    report = Report()
    try:
        trio.run(_measure, device, path, timeout, report)
    finally:
        if report.rows:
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
