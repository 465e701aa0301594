"""Whether the harness can be believed: against itself, and on NVIDIA against Triton's do_bench."""

import statistics
import sys
from pathlib import Path

import numpy as np
import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks import peers
from benchmarks.common import command_line
from hsastream.bench.overhead import SAXPY

BLOCK = 256


async def main() -> None:
    options = command_line(__doc__, rounds=3, run_kernels=True)
    async with hs.open_device(options.device) as device:
        saxpy = (await device.compile(SAXPY))["saxpy"]
        sizes = [1 << 25, 1 << 26, 1 << 28] if device.backend == "cuda" else [1 << 14, 1 << 18]
        x, y = [await device.upload(np.full(sizes[-1], 0.5, np.float32)) for _ in range(2)]

        def case(n: int) -> hs.Bound:
            return saxpy.bind(1e-3, x[:n], y[:n], n, grid=hs.cover(n), block=BLOCK)

        report = await hs.bench.sweep(device, case, axes={"n": sizes, "copy": [1, 2]}, cache="cold")
        print(report)
        for one, two in zip(report.rows[::2], report.rows[1::2], strict=True):
            apart, noise = abs(one.median / two.median - 1), one.noise + two.noise
            print(f"n={one.params['n']} listed twice: {apart:.2%} apart, noise {noise:.2%}")
        for n in sizes if device.backend == "cuda" else ():
            ours, theirs = [], []
            for _ in range(options.rounds):
                ours.append((await hs.bench.measure(device, case(n), cache="cold")).median)
                theirs.append(peers.of(device).do_bench(x[:n], y[:n], BLOCK))
            we, they = statistics.median(ours) * 1e6, statistics.median(theirs) * 1e6
            print(f"n={n}, cold: {we:.1f} us, do_bench {they:.1f} us, {we / they - 1:+.1%}")


if __name__ == "__main__":
    trio.run(main)
