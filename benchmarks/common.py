"""What the benchmarks share: their command line, and a race on the harness with its ratios."""

import argparse
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import hsastream as hs
from hsastream.bench.racing import Contender


def blocking(function: Callable[[int], object]) -> Contender:
    async def contender(count: int) -> None:
        function(count)

    return contender


def command_line(
    description: str | None, rounds: int = 21, *, run_kernels: bool = False, **switches: str
) -> argparse.Namespace:
    """Without an AMD GPU, `--device hsa` starts again on the virtual one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=rounds)
    for name, meaning in switches.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    options = parser.parse_args()
    if options.device.startswith("hsa") and not Path("/dev/kfd").exists():
        from tests import vgpu

        if not vgpu.active():
            os.execve(sys.executable, sys.orig_argv, vgpu.environment(retire_only=not run_kernels))
    return options


async def race(
    device: hs.Device, title: str, contenders: Mapping[str, Contender], count: int, rounds: int
) -> None:
    report = await hs.bench.race(device, title, contenders, count=count, rounds=rounds)
    ratios = (f"{row.median / report[0].median:.2f}" for row in report)
    print(report, f"Against the first: {', '.join(ratios)}", "", sep="\n", flush=True)
