"""Cooperative launches, and launches with clusters and tensor maps, beside CuPy's. It needs sm_90.

Each contender launches back to back, through to completion.
"""

import statistics
import sys
import time
from pathlib import Path

import cupy
import numpy as np
import trio

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line
from hsastream.native._launch import unwrap

SOURCE = (ROOT / "tests/backends/cuda/hopper.cu").read_text(encoding="utf-8")
# CuPy takes a cluster's size only from the source.
SOURCE = SOURCE.replace("void swap_tiles", "void __cluster_dims__(2, 1, 1) swap_tiles")
COUNT, ITEMS, BOX = 2000, 32 * 128, (8, 32)


async def main() -> None:
    options = command_line(__doc__, 9)
    x, y, sums = (cupy.ones(shape, np.int32) for shape in ((32, 128), (32, 128), 8))
    async with hs.open_device("cuda") as device, device.open_stream() as stream:
        module, direct = await device.compile(SOURCE), hs.jit(SOURCE)
        ours = [await device.from_dlpack(each.copy()) for each in (x, y, sums)]
        maps = [hs.tensor_map(each, BOX) for each in ours[:2]]
        tensor_maps = [hs.tensor_map(each, BOX) for each in (x, y)]
        encoded = [
            np.frombuffer(unwrap(module["swap_tiles"]).convert(1, each), "V128") for each in maps
        ]
        own_map = "struct alignas(64) CUtensorMap { long long opaque[16]; };"
        theirs = SOURCE.replace("#include <cuda.h>", own_map)
        total = cupy.RawKernel(theirs, "total", ("-std=c++17",), enable_cooperative_groups=True)
        swap = cupy.RawKernel(theirs, "swap_tiles", ("-std=c++17",))
        one, items = np.int32(1), np.int32(ITEMS)
        launches = {
            "cooperative, await stream.launch": lambda k=module["total"]: stream.launch(
                k, ours[0], ITEMS, ours[2], grid=8, block=256
            ),
            "cooperative, hs.jit": lambda k=direct["total"]: k(x, ITEMS, sums, grid=8, block=256),
            "cooperative, CuPy": lambda: total((8,), (256,), (x, items, sums)),
            "TMA, await stream.launch": lambda k=module["swap_tiles"]: stream.launch(
                k, 1, *maps, grid=(4, 4), block=256
            ),
            "TMA, hs.jit": lambda k=direct["swap_tiles"]: k(
                1, *tensor_maps, grid=(4, 4), block=256
            ),
            "TMA, CuPy": lambda: swap((4, 4), (256,), (one, *encoded)),
        }
        times: dict[str, list[float]] = {name: [] for name in launches}
        for _ in range(options.rounds + 1):
            for name, launch in launches.items():
                start = time.perf_counter()
                for _ in range(COUNT):
                    if (waiting := launch()) is not None:
                        await waiting
                await stream.wait_idle()
                cupy.cuda.runtime.deviceSynchronize()
                times[name].append((time.perf_counter() - start) / COUNT * 1e6)
        print(device)
    for name, each in times.items():
        print(f"{name:36}{statistics.median(each[1:]):8.2f} µs")


if __name__ == "__main__":
    trio.run(main)
