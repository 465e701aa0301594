"""What the benchmarks share: their command line, and a race on the harness with its ratios."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import hsastream as hs
from benchmarks import peers
from hsastream.bench.heats import Heat, with_ratios
from hsastream.bench.racing import Contender
from hsastream.bench.workload import Workload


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
    print(with_ratios(await Heat(title, contenders, count).run(device, rounds)), flush=True)


async def run_heats(description: str | None, heats: Callable[..., Iterable[Heat]]) -> None:
    options = command_line(description, 7, run_kernels=True, quick="only show that the races run")
    async with hs.open_device(options.device) as device:
        work, peer = await Workload.make(device), None
        try:
            peer = peers.on_one_stream(device)
            print(device, peer.method if peer else "It has no peer here.", "", sep="\n")
        except Exception as error:
            print(device, f"The peer is left out: {type(error).__name__}: {error}", "", sep="\n")
        for heat in heats(work, peer, quick=options.quick):
            print(with_ratios(await heat.run(device, options.rounds)), flush=True)
