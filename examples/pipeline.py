"""Many clients share a device. Each request uploads a signal, runs kernels and downloads a count.

A request has its own stream, buffers and deadline. One that is late harms no other.
"""

from collections import Counter

import numpy as np
import trio
from numpy.typing import NDArray

import hsastream as hs

SOURCE = """
extern "C" __global__ void slope(const float* signal, float* slopes, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) slopes[i] = signal[i + 1] - signal[i];
}
extern "C" __global__ void count_steep(const float* slopes, int* count, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && fabsf(slopes[i]) > 0.5f) atomicAdd(count, 1);
}"""
CLIENTS, REQUESTS, DEADLINE = 16, 4, 30


async def count_edges(module: hs.Module, samples: NDArray[np.float32]) -> int:
    device, n = module.device, len(samples) - 1
    signal = await device.upload(samples)
    slopes, count = device.empty(n, np.float32), device.zeros(1, np.int32)
    async with device.open_stream() as stream:
        await stream.launch(module["slope"], signal, slopes, n, grid=hs.cover(n))
        await stream.launch(module["count_steep"], slopes, count, n, grid=hs.cover(n))
        return int((await count.download())[0])  # the one wait for the device


async def client(module: hs.Module, seed: int, tally: Counter[str]) -> None:
    chance = np.random.default_rng(seed)
    for _ in range(REQUESTS):
        samples = chance.random(chance.integers(100, 1000), np.float32)
        with trio.move_on_after(DEADLINE) as deadline:
            edges = await count_edges(module, samples)
            assert edges == np.count_nonzero(abs(np.diff(samples)) > 0.5)
        tally["late" if deadline.cancelled_caught else "right"] += 1


async def main() -> None:
    tally = Counter[str]()
    async with hs.open_device() as device:
        module = await device.compile(SOURCE)
        async with trio.open_nursery() as nursery:
            for seed in range(CLIENTS):
                nursery.start_soon(client, module, seed, tally)
    print(f"{tally['right']} answers match NumPy, and {tally['late']} were late")


if __name__ == "__main__":
    trio.run(main)
