"""What the benchmarks share: the kernel, the command line, and the rounds."""

import argparse
import os
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).resolve().parents[1]

SAXPY = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}"""
ITEMS = 32

# Does the operation this many times, and returns the seconds that took.
Contender = Callable[[int], Awaitable[float]]


def blocking(function: Callable[[int], object]) -> Contender:
    async def contender(count: int) -> float:
        start = time.perf_counter()
        function(count)
        return time.perf_counter() - start

    return contender


def clocked(function: Callable[[int], Awaitable[object]]) -> Contender:
    async def contender(count: int) -> float:
        start = time.perf_counter()
        await function(count)
        return time.perf_counter() - start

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


async def race(title: str, contenders: dict[str, Contender], count: int, rounds: int) -> None:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order, chance = list(contenders), random.Random(0)
    for _ in range(rounds + 1):
        chance.shuffle(order)
        for name in order:
            samples[name].append(await contenders[name](count) / count * 1e6)
    table = Table("", "median us", "range", "x first", title=title, box=None)
    first = statistics.median(next(iter(samples.values()))[1:])
    for name, (_, *times) in samples.items():
        median = statistics.median(times)
        table.add_row(
            name, f"{median:.2f}", f"{min(times):.2f}-{max(times):.2f}", f"{median / first:.2f}"
        )
    Console(width=100).print(table)
