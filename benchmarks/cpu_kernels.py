"""Textbook kernels on the cpu backend, beside the same kernels in OpenCL on PoCL."""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
import trio
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.peers import opencl
from hsastream.bench.racing import Contender

HIP = """
__global__ void saxpy(float a, const float* x, int n, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}

__global__ void stencil(const float* in, int width, int height, float* out) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    int i = y * width + x;
    if (x > 0 && x < width - 1 && y > 0 && y < height - 1)
        out[i] = 0.2f * (in[i] + in[i - 1] + in[i + 1] + in[i - width] + in[i + width]);
}

__global__ void reduction(const float* in, int n, float* out) {
    __shared__ float sums[256];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    sums[t] = i < n ? in[i] : 0;
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step >>= 1) {
        if (t < step) sums[t] += sums[t + step];
        __syncthreads();
    }
    if (t == 0) out[blockIdx.x] = sums[0];
}

__global__ void scan(const float* in, float* out) {
    __shared__ float sums[256];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    sums[t] = in[i];
    __syncthreads();
    for (int step = 1; step < blockDim.x; step *= 2) {
        float before = t >= step ? sums[t - step] : 0;
        __syncthreads();
        sums[t] += before;
        __syncthreads();
    }
    out[i] = sums[t];
}

__global__ void bitonic(const float* in, float* out) {
    __shared__ float keys[256];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    keys[t] = in[i];
    __syncthreads();
    for (int run = 2; run <= blockDim.x; run *= 2)
        for (int step = run / 2; step > 0; step >>= 1) {
            int other = t ^ step;
            if (other > t) {
                float a = keys[t], b = keys[other];
                if ((a > b) == ((t & run) == 0)) keys[t] = b, keys[other] = a;
            }
            __syncthreads();
        }
    out[i] = keys[t];
}

__global__ void shuffles(const float* in, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float sum = in[i];
    for (int step = 16; step > 0; step >>= 1) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) out[i / 32] = sum;
}

__global__ void matmul(const float* a, const float* b, int n, float* c) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y;
    int column = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;
    float sum = 0;
    for (int start = 0; start < n; start += TILE) {
        left[y][x] = a[row * n + start + x];
        right[y][x] = b[(start + y) * n + column];
        __syncthreads();
        for (int k = 0; k < TILE; k++) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}
"""

OPENCL = """
kernel void saxpy(float a, global const float* x, int n, global float* y) {
    int i = get_global_id(0);
    if (i < n) y[i] = a * x[i] + y[i];
}

kernel void stencil(global const float* in, int width, int height, global float* out) {
    int x = get_global_id(0), y = get_global_id(1);
    int i = y * width + x;
    if (x > 0 && x < width - 1 && y > 0 && y < height - 1)
        out[i] = 0.2f * (in[i] + in[i - 1] + in[i + 1] + in[i - width] + in[i + width]);
}

kernel void reduction(global const float* in, int n, global float* out) {
    local float sums[256];
    int t = get_local_id(0), i = get_global_id(0);
    sums[t] = i < n ? in[i] : 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int step = get_local_size(0) / 2; step > 0; step >>= 1) {
        if (t < step) sums[t] += sums[t + step];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (t == 0) out[get_group_id(0)] = sums[0];
}

kernel void scan(global const float* in, global float* out) {
    local float sums[256];
    int t = get_local_id(0), i = get_global_id(0);
    sums[t] = in[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int step = 1; step < get_local_size(0); step *= 2) {
        float before = t >= step ? sums[t - step] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        sums[t] += before;
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    out[i] = sums[t];
}

kernel void bitonic(global const float* in, global float* out) {
    local float keys[256];
    int t = get_local_id(0), i = get_global_id(0);
    keys[t] = in[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int run = 2; run <= get_local_size(0); run *= 2)
        for (int step = run / 2; step > 0; step >>= 1) {
            int other = t ^ step;
            if (other > t) {
                float a = keys[t], b = keys[other];
                if ((a > b) == ((t & run) == 0)) keys[t] = b, keys[other] = a;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
    out[i] = keys[t];
}

// PoCL has no shuffle among 32 work-items, so they exchange through local memory.
kernel void shuffles(global const float* in, global float* out) {
    local float offered[256];
    int t = get_local_id(0), i = get_global_id(0);
    float sum = in[i];
    for (int step = 16; step > 0; step >>= 1) {
        offered[t] = sum;
        barrier(CLK_LOCAL_MEM_FENCE);
        sum += offered[t ^ step];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (t % 32 == 0) out[i / 32] = sum;
}

kernel void matmul(global const float* a, global const float* b, int n, global float* c) {
    local float left[TILE][TILE], right[TILE][TILE];
    int x = get_local_id(0), y = get_local_id(1);
    int column = get_global_id(0), row = get_global_id(1);
    float sum = 0;
    for (int start = 0; start < n; start += TILE) {
        left[y][x] = a[row * n + start + x];
        right[y][x] = b[(start + y) * n + column];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE; k++) sum += left[y][k] * right[k][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    c[row * n + column] = sum;
}
"""

SIDE, MATRIX = 2048, 512
ITEMS = SIDE * SIDE
Shape = tuple[int, ...]
Array = NDArray[np.float32]


@dataclass(frozen=True)
class Case:
    name: str
    inputs: tuple[Any, ...]  # the output follows them, and starts as ones
    expected: Array
    items: Shape
    blocks: tuple[Shape, ...]
    target: float  # our time over PoCL's, at most
    launches: int  # in one sample

    def check(self, who: str, output: Array) -> None:
        np.testing.assert_allclose(output, self.expected, rtol=1e-4, err_msg=f"{self.name}, {who}")


def cases() -> list[Case]:
    rng = np.random.default_rng(0)
    x = rng.random((SIDE, SIDE), np.float32)
    a, b = rng.random((2, MATRIX, MATRIX), np.float32)
    smooth = np.ones_like(x)
    smooth[1:-1, 1:-1] = x[1:-1, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] + x[:-2, 1:-1] + x[2:, 1:-1]
    smooth[1:-1, 1:-1] *= 0.2
    n, side, matrix = np.int32(ITEMS), np.int32(SIDE), np.int32(MATRIX)
    lines, tiles = ((64,), (256,), (1024,)), ((16, 16), (32, 8), (64, 4), (256, 1))
    rows, group = x.reshape(-1, 256), ((256,),)
    squares = ((8, 8), (16, 16), (32, 32))
    few = rows[: len(rows) // 4]
    return [
        Case("saxpy", (np.float32(2), x, n), 2 * x + 1, (ITEMS,), lines, 1, 8),
        Case("stencil", (x, side, side), smooth, (SIDE, SIDE), tiles, 1, 8),
        Case("reduction", (x, n), rows.sum(axis=1), (ITEMS,), group, 1.5, 2),
        Case("scan", (few,), few.cumsum(axis=1), (few.size,), group, 1.5, 2),
        Case("bitonic", (few,), np.sort(few), (few.size,), group, 1.5, 1),
        Case("shuffles", (x,), x.reshape(-1, 32).sum(axis=1), (ITEMS,), group, 1.5, 2),
        Case("matmul", (a, b, matrix), a @ b, (MATRIX, MATRIX), squares, 1.5, 1),
    ]


def options(case: Case, block: Shape) -> list[str]:
    return [f"-DTILE={block[0] if case.name == 'matmul' else 16}"]


async def ours(device: hs.Device, case: Case, block: Shape) -> Contender:
    kernel = (await device.compile(HIP, options(case, block)))[case.name]
    inputs = [await device.upload(arg) if arg.ndim else arg for arg in case.inputs]
    output, stream = await device.upload(np.ones_like(case.expected)), device.open_stream()

    async def contender(count: int) -> None:
        for _ in range(count):
            await stream.launch(kernel, *inputs, output, grid=hs.exactly(case.items), block=block)
        await stream.wait_idle()

    await contender(1)
    case.check("hsastream", await output.download())
    return contender


async def pocl(queue: cl.CommandQueue, case: Case, block: Shape) -> Contender:
    def upload(array: Array) -> cl.Buffer:
        return cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)

    kernel = cl.Kernel(cl.Program(queue.context, OPENCL).build(options(case, block)), case.name)
    result = np.ones_like(case.expected)
    args = [upload(arg) if arg.ndim else arg for arg in (*case.inputs, result)]

    async def contender(count: int) -> None:
        for _ in range(count):
            kernel(queue, case.items, block, *args)
        queue.finish()

    await contender(1)
    cl.enqueue_copy(queue, result, args[-1])
    case.check("PoCL", result)
    return contender


async def compare(device: hs.Device, queue: cl.CommandQueue, case: Case, rounds: int) -> str:
    """Prints the report, and returns the verdict on each side's best group size."""
    contenders = {}
    for block in case.blocks:
        size = "x".join(map(str, block))
        contenders[f"hsastream {size}"] = await ours(device, case, block)
        contenders[f"PoCL {size}"] = await pocl(queue, case, block)
    report = await hs.bench.race(device, case.name, contenders, count=case.launches, rounds=rounds)
    print(report)
    fastest = sorted(report, key=lambda row: row.median)
    we, they = (next(r for r in fastest if r.name.startswith(who)) for who in ("hsastream", "PoCL"))
    ratio = we.median / they.median
    return (
        f"{case.name}: {we.name} {we.median * 1e3:.2f} ms, {they.name} {they.median * 1e3:.2f} ms, "
        f"ratio {ratio:.2f} ({'meets' if ratio <= case.target else 'MISSES'} {case.target})"
    )


async def main() -> None:
    known = {case.name: case for case in cases()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=known, action="append", help="all kernels by default")
    chosen = parser.parse_args()
    if chosen.rounds < 1:
        parser.error(f"--rounds must be 1 or more, not {chosen.rounds}")
    queue = cl.CommandQueue(cl.Context(opencl.platform().get_devices()))
    async with hs.open_device("cpu") as device:
        verdicts = [
            await compare(device, queue, known[name], chosen.rounds)
            for name in chosen.only or known
        ]
    print(opencl.versions(), *verdicts, sep="\n")


if __name__ == "__main__":
    trio.run(main)
