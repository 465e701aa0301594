"""How long an urgent client waits for an empty kernel, beside streams that keep the device busy."""

import random
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line
from hsastream.bench.workload import SOURCE, Workload

SECONDS, PAUSE = 0.15, 0.001


@dataclass(frozen=True)
class Background:
    streams: int
    groups: int
    block: int
    ticks: int


@dataclass
class Score:
    waits: list[float] = field(default_factory=list)
    kernels: int = 0  # of the background, which ended within their round
    seconds: float = 0


def backgrounds(work: Workload) -> dict[str, Background]:
    device = work.module.device
    # A CPU runs a group's work-items in turn, and one group at a time on each core.
    block, resident = (1, 1) if device.backend == "cpu" else (256, 8)
    wide = 50 * resident * device.limits.compute_units
    return {
        "4 wide streams, whose kernels are 50 waves of 20 µs groups": Background(
            4, wide, block, work.ticks(20)
        ),
        "16 narrow streams, whose kernels are one group for 2 ms": Background(
            16, 1, block, work.ticks(2000)
        ),
    }


async def ours(work: Workload, priority: str, load: Background, score: Score) -> None:
    device, spin, end = work.module.device, work.module["spin"], perf_counter() + SECONDS

    async def background() -> None:
        async with device.open_stream() as stream:
            while perf_counter() < end:
                await stream.run(spin, load.ticks, grid=load.groups, block=load.block)
                score.kernels += perf_counter() < end

    async with trio.open_nursery() as nursery, device.open_stream(priority=priority) as stream:
        for _ in range(load.streams):
            nursery.start_soon(background)
        await trio.sleep(PAUSE)
        while (start := perf_counter()) < end:
            await stream.run(spin, 0, grid=1, block=load.block)
            score.waits.append(perf_counter() - start)
            await trio.sleep(PAUSE)
    score.seconds += SECONDS


class CuPy:
    """One bare loop, which looks at the urgent stream after each of the others."""

    def __init__(self, device: hs.Device) -> None:
        import cupy

        self.name = f"CuPy {cupy.__version__}"
        cupy.cuda.Device(device.index).use()
        self._spin = cupy.RawKernel(SOURCE, "spin")
        # The driver clamps a priority to its range, in which lower is more urgent.
        self._urgent = cupy.cuda.Stream(non_blocking=True, priority=-5)
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(16)]

    async def run(self, load: Background, score: Score) -> None:
        spin, urgent, streams = self._spin, self._urgent, self._streams[: load.streams]
        block, empty = (load.block,), (np.int64(0),)
        keep_busy = partial(spin, (load.groups,), block, (np.int64(load.ticks),))
        end, due, start = perf_counter() + SECONDS, perf_counter() + PAUSE, None
        for stream in streams:
            keep_busy(stream=stream)
        while perf_counter() < end:
            for stream in streams:
                if stream.done:
                    score.kernels += 1
                    keep_busy(stream=stream)
                if start is None:
                    if (now := perf_counter()) >= due:
                        start = now
                        spin((1,), block, empty, stream=urgent)
                elif urgent.done:
                    score.waits.append(perf_counter() - start)
                    start, due = None, perf_counter() + PAUSE
        urgent.synchronize()
        if start is not None:
            score.waits.append(perf_counter() - start)
        for stream in streams:
            stream.synchronize()
        score.seconds += SECONDS


async def main() -> None:
    options = command_line(__doc__, 5, run_kernels=True)
    async with hs.open_device(options.device) as device:
        work = await Workload.make(device)
        print(device)
        ways = {f"hsastream, {each}": partial(ours, work, each) for each in ("high", "normal")}
        if device.backend == "cuda":
            try:
                peer = CuPy(device)
                ways[f"{peer.name}, high"] = peer.run
            except Exception as error:
                print(f"CuPy is left out: {type(error).__name__}: {error}")
        chance = random.Random(0)
        for title, load in backgrounds(work).items():
            scores = {name: Score() for name in ways}
            for way in ways.values():
                await way(load, Score())  # to warm up
            for _ in range(options.rounds):
                for name in chance.sample(list(ways), len(ways)):
                    await ways[name](load, scores[name])
            print(f"\nBeside {title}")
            for name, score in scores.items():
                median, p99 = np.percentile(score.waits or [np.nan], [50, 99]) * 1e6
                print(
                    f"  {name:20} median {median:7,.0f} µs, p99 {p99:7,.0f} µs, of "
                    f"{len(score.waits):3} waits; background {score.kernels / score.seconds:,.0f}/s"
                )


if __name__ == "__main__":
    trio.run(main)
