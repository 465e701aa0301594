"""What a launch costs, beside the peers: a four-argument kernel, with every check on."""

import sys
import time
from pathlib import Path

import numpy as np
import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks import peers
from benchmarks.common import ITEMS, SAXPY, Contender, clocked, command_line, race

BATCH = 512  # fits every launcher's queue, so that host cost leaves the device out


async def ours(device: hs.Device) -> peers.Entries:
    saxpy, stream = (await device.compile(SAXPY))["saxpy"], device.open_stream()
    x, y = (device.zeros(ITEMS, np.float32) for _ in range(2))
    bound = saxpy.bind(2.0, x, y, ITEMS, grid=1, block=ITEMS)

    async def issue(count: int) -> None:
        for _ in range(count):
            await stream.launch(saxpy, 2.0, x, y, ITEMS, grid=1, block=ITEMS)

    async def issue_bound(count: int) -> None:
        for _ in range(count):
            await stream.launch(bound)

    async def round_trips(count: int) -> None:
        for _ in range(count):
            await (await stream.launch(saxpy, 2.0, x, y, ITEMS, grid=1, block=ITEMS))

    def sustained(issuer: peers.Issuer) -> Contender:
        async def through_to_completion(count: int) -> None:
            await issuer(count)
            await stream.wait_idle()

        return clocked(through_to_completion)

    def host_cost(issuer: peers.Issuer) -> Contender:
        async def in_batches(count: int) -> float:
            total = 0.0
            for _ in range(count // BATCH):
                start = time.perf_counter()
                await issuer(BATCH)
                total += time.perf_counter() - start
                await stream.wait_idle()
            return total

        return in_batches

    return peers.Entries(
        sustained={"hsastream": sustained(issue), "hsastream, bound": sustained(issue_bound)},
        round_trip={"hsastream": clocked(round_trips)},
        host_cost={"hsastream": host_cost(issue), "hsastream, bound": host_cost(issue_bound)},
    )


async def main() -> None:
    options = command_line(__doc__)
    async with hs.open_device(options.device) as device:
        print(device, peers.versions(device))
        we, they = await ours(device), peers.launchers(device, BATCH)
        for title, mine, theirs, count in [
            ("Launches, through to completion", we.sustained, they.sustained, 20_480),
            ("Launch and await", we.round_trip, they.round_trip, 1024),
            ("Host cost of a launch", we.host_cost, they.host_cost, 20_480),
        ]:
            if theirs:
                await race(title, mine | theirs, count, options.rounds)


if __name__ == "__main__":
    trio.run(main)
