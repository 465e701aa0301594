"""A sweep over sizes and group sizes: `hsastream bench examples/sweep_saxpy.py -o saxpy.png`."""

import numpy as np
from numpy.typing import NDArray

import hsastream as hs

SOURCE = """
extern "C" __global__ void saxpy(float a, const float* x, const float* y, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a * x[i] + y[i];
}"""

axes = {"n": [1 << 12, 1 << 15, 1 << 18], "block": [64, 256]}
settings = {"max_time": 0.2}


async def case(device: hs.Device, n: int, block: int) -> hs.bench.Case:
    saxpy = (await device.compile(SOURCE))["saxpy"]
    x = await device.upload(np.arange(n, dtype=np.float32))
    bound = saxpy.bind(2.0, x, x, device.empty_like(x), n, grid=hs.cover(n), block=block)
    return hs.bench.Case(bound, poison=True, bytes=12 * n, flops=2 * n)


def check(out: NDArray[np.float32], n: int) -> None:
    np.testing.assert_array_equal(out, 3 * np.arange(n))
