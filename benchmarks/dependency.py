"""What a dependency between streams costs: two streams take turns to update one buffer."""

import sys
from pathlib import Path

import numpy as np
import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks import peers
from benchmarks.common import command_line, race
from hsastream.bench.overhead import ITEMS, SAXPY
from hsastream.bench.racing import Contender

LAUNCHES = 4096


async def main() -> None:
    options = command_line(__doc__, run_kernels=True)
    async with hs.open_device(options.device) as device:
        saxpy = (await device.compile(SAXPY))["saxpy"]
        x, y = await device.upload(np.ones(ITEMS, np.float32)), device.zeros(ITEMS, np.float32)
        one, two = device.open_stream(), device.open_stream()

        def taking_turns(first: hs.Stream, second: hs.Stream) -> Contender:
            async def run(count: int) -> None:
                for _ in range(count // 2):
                    await first.launch(saxpy, 1.0, x, y, ITEMS, grid=1, block=ITEMS)
                    await second.launch(saxpy, 1.0, x, y, ITEMS, grid=1, block=ITEMS)
                await second.wait_idle()

            return run

        ours = {
            "hsastream, two streams": taking_turns(one, two),
            "hsastream, one stream": taking_turns(one, one),
        }
        theirs = peers.of(device).dependencies() if device.backend == "cuda" else {}
        print(device, peers.versions(device) if theirs else "")
        await race(
            device, "A launch that needs the one before", theirs | ours, LAUNCHES, options.rounds
        )
        np.testing.assert_array_equal(await y.download(), 2 * LAUNCHES * (options.rounds + 1))


if __name__ == "__main__":
    trio.run(main)
