"""Many tasks, each launching and awaiting on a stream of its own."""

import sys
from collections.abc import Sequence
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks import peers
from benchmarks.common import command_line, race
from hsastream.bench.overhead import Launcher
from hsastream.bench.racing import Contender


def together(tasks: Sequence[Contender]) -> Contender:
    async def run(count: int) -> None:
        async with trio.open_nursery() as nursery:
            for task in tasks:
                nursery.start_soon(task, count // len(tasks))

    return run


async def main() -> None:
    options = command_line(__doc__, rounds=7)
    async with hs.open_device(options.device) as device:
        print(device)
        saxpy = (await Launcher.make(device)).saxpy
        ours = [Launcher(saxpy).round_trips for _ in range(1000)]
        contenders = {"10 tasks": together(ours[:10]), "1,000 tasks": together(ours)}
        if device.backend == "cuda":
            theirs = peers.of(device).threaded_tasks(1000)
            contenders["CuPy under to_thread, 1,000 tasks"] = together(theirs)
        await race(device, "Launch and await", contenders, 10_000, options.rounds)


if __name__ == "__main__":
    trio.run(main)
