"""What a kernel costs within a graph: a chain of 100 small ones, each reading the last's output."""

import sys
import time
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks import peers
from benchmarks.common import command_line, race
from hsastream.bench.overhead import Launcher
from hsastream.bench.racing import Contender

CHAIN = 100
BATCH = 5 * CHAIN  # fits every launcher's queue, so that host cost leaves the device out


async def ours(device: hs.Device) -> peers.Entries:
    launcher = await Launcher.make(device)
    stream, bound = launcher.stream, launcher.bound
    graph = device.graph([bound] * CHAIN)

    def contender(target: hs.Graph | hs.Bound, every: int | None, waits: bool) -> Contender:
        """Waits after `every` so many kernels, and counts that time if `waits`."""
        kernels = CHAIN if target is graph else 1

        async def run(count: int) -> float:
            total, batch = 0.0, every or count
            for _ in range(count // batch):
                start = time.perf_counter()
                for _ in range(batch // kernels):
                    await stream.launch(target)
                issued = time.perf_counter()
                await stream.wait_idle()
                total += (time.perf_counter() if waits else issued) - start
            return total

        return run

    async def round_trips(count: int) -> None:
        for _ in range(count // CHAIN):
            await (await stream.launch(graph))

    targets: dict[str, hs.Graph | hs.Bound] = {"hsastream, graph": graph, "one by one": bound}
    return peers.Entries(
        sustained={name: contender(each, None, True) for name, each in targets.items()},
        round_trip={
            "hsastream, graph": round_trips,
            "one by one": contender(bound, CHAIN, True),
        },
        host_cost={name: contender(each, BATCH, False) for name, each in targets.items()},
    )


def theirs(device: hs.Device) -> peers.Entries:
    if device.backend == "cuda":
        entries: peers.Entries = peers.of(device).graphs(CHAIN)
        return entries
    return peers.launchers(device, BATCH) if device.backend == "hsa" else peers.Entries()


async def main() -> None:
    options = command_line(__doc__)
    async with hs.open_device(options.device) as device:
        print(device, "" if device.backend == "cpu" else peers.versions(device))
        we, they = await ours(device), theirs(device)
        for title, mine, others in [
            ("A kernel, through to completion", we.sustained, they.sustained),
            ("A kernel, awaiting each chain", we.round_trip, they.round_trip),
            ("Host cost of a kernel", we.host_cost, they.host_cost),
        ]:
            if others or device.backend == "cpu":
                await race(device, title, others | mine, 20_000, options.rounds)


if __name__ == "__main__":
    trio.run(main)
