"""Patterns from widely copied kernels."""

import numpy as np

from tests.compiler.test_language import build, run

BOUNDED = """
template <class T> __global__ void __launch_bounds__(96, 2) ones(T* out) { out[threadIdx.x] = 1; }
template __global__ void ones<int>(int*);
"""

APPLY = """
template <int (*F)(int)> __global__ void apply(int* data) { *data = F(*data); }
__device__ int twice(int x) { return 2 * x; }
template <class T> __device__ T square(T x) { return x * x; }
"""

# No barrier lies between reading the slot and reusing it, but a whole reduction does.
REUSE = """
extern "C" __global__ void reuse(int* out) {
    __shared__ int slots[4];
    if (threadIdx.x == 0) slots[0] = out[0];
    __syncthreads();
    int value = slots[0];
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x < 4) out[threadIdx.x] = slots[threadIdx.x];
}
"""


async def test_a_template_with_a_fixed_launch_bound(device):
    kernel = (await build(device, BOUNDED))["ones<int>"]
    assert kernel.info.max_flat_workgroup_size == 96
    (out,) = await run(device, kernel, np.zeros(96, np.int32), grid=1, block=96)
    assert out.tolist() == [1] * 96


async def test_a_function_as_a_template_argument(device):
    wanted = {"apply<twice>": 10, "apply<square<int>>": 25}
    module = await device.compile(APPLY, instances=list(wanted))
    for name, value in wanted.items():
        (out,) = await run(device, module[name], np.array([5], np.int32), grid=1, block=1)
        assert out.tolist() == [value]


async def test_warps_leave_a_barrier_together(device):
    kernel = (await build(device, REUSE))["reuse"]
    (out,) = await run(device, kernel, np.full(4, 3, np.int32), grid=1, block=128)
    assert out.tolist() == [96] * 4
