"""Upload, compute and download overlap across four streams, under one timeout."""

import numpy as np
import trio

import hsastream as hs

SOURCE = """
extern "C" __global__ void square(float* values, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) values[i] *= values[i];
}"""
STREAMS, CHUNKS, SIZE = 4, 8, 1 << 16


async def worker(square: hs.Kernel, data: hs.Buffer, first: int) -> None:
    chunk = data.device.empty(SIZE, np.float32)
    async with data.device.open_stream() as stream:
        for row in range(first, CHUNKS, STREAMS):
            await stream.copy(chunk, data[row])
            await stream.launch(square, chunk, SIZE, grid=hs.cover(SIZE))
            await stream.copy(data[row], chunk)


async def main() -> None:
    values = np.random.default_rng(0).random((CHUNKS, SIZE), np.float32)
    async with hs.open_device() as device:
        square = (await device.compile(SOURCE))["square"]
        data = await device.upload(values, memory="host")  # pinned, so copies need no staging
        with trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                for first in range(STREAMS):
                    nursery.start_soon(worker, square, data, first)
        np.testing.assert_array_equal(np.asarray(data), values * values)
    print(f"{CHUNKS} chunks match NumPy")


if __name__ == "__main__":
    trio.run(main)
