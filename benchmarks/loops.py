"""The same work under trio, asyncio and uvloop, in turns."""

import asyncio
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import trio
import uvloop

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line
from hsastream.bench.overhead import BATCH, Launcher

LOOPS = {
    "trio": trio.run,
    "asyncio": lambda function, *args: asyncio.run(function(*args)),
    "uvloop": lambda function, *args: uvloop.run(function(*args)),
}


async def measure(name: str) -> dict[str, float]:
    """Microseconds for each, at the best of a few tries."""
    async with hs.open_device(name) as device:
        launcher, array = await Launcher.make(device), np.zeros(64, np.float32)

        async def copies(count: int) -> None:
            for _ in range(count):
                await (await device.upload(array)).download()

        async def timed(contender, count: int) -> float:
            start = time.perf_counter()
            return (await contender(count) or time.perf_counter() - start) / count * 1e6

        rows = {
            "a launch, host cost": (launcher.host_cost(launcher.issue), 8 * BATCH),
            "launch and await": (launcher.round_trips, BATCH),
            "upload and download": (copies, 128),
        }
        return {title: min([await timed(*row) for _ in range(5)]) for title, row in rows.items()}


def main() -> None:
    options = command_line(__doc__, rounds=7)
    rounds = [
        {loop: run(measure, options.device) for loop, run in LOOPS.items()}
        for _ in range(options.rounds)
    ]
    for title in rounds[0]["trio"]:
        costs = {loop: statistics.median(each[loop][title] for each in rounds) for loop in LOOPS}
        cells = (
            f"{loop} {cost:.2f} µs ({cost / costs['trio']:.2f}x)" for loop, cost in costs.items()
        )
        print(f"{title}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
