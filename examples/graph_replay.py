"""Fifty steps of heat flow on a ring, bound once and replayed for one call each time."""

import numpy as np
import trio

import hsastream as hs

SOURCE = """
extern "C" __global__ void diffuse(const double* before, double* after, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) after[i] = (before[(i + n - 1) % n] + 2 * before[i] + before[(i + 1) % n]) / 4;
}"""


async def main(n: int = 512, replays: int = 4) -> None:
    heat = np.zeros(n)
    heat[n // 2] = 1
    async with hs.open_device() as device:
        diffuse = (await device.compile(SOURCE))["diffuse"]
        even, odd = await device.upload(heat), device.empty_like(heat)
        there = diffuse.bind(even, odd, n, grid=hs.cover(n))
        back = diffuse.bind(odd, even, n, grid=hs.cover(n))
        graph = device.graph([there, back] * 25)
        async with device.open_stream() as stream:
            for _ in range(replays):
                await stream.launch(graph)
        heat = await even.download()
    kept = np.isclose(heat.sum(), 1)
    print(f"{replays * len(graph)} steps in {replays} launches, heat kept: {kept}")


if __name__ == "__main__":
    trio.run(main)
