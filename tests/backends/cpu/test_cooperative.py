"""Groups that wait for each other, with and without checking."""

import numpy as np
import pytest

import hsastream as hs

SOURCE = """
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__device__ void meet(unsigned* count, int round) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        atomicAdd(count, 1);
        while (atomicAdd(count, 0) < (round + 1) * gridDim.x) {}
        __threadfence();
    }
    __syncthreads();
}
template <bool ByHand> __device__ void rotate(int* x, unsigned* count) {
    __shared__ int held[40];
    int i = cg::this_grid().thread_rank(), n = cg::this_grid().size();
    for (int round = 0; round < 6; round++) {
        if (round % 2) x[i] = held[39 - threadIdx.x];
        else held[39 - threadIdx.x] = x[(i + 41) % n];
        if (ByHand) meet(count, round);
        else cg::this_grid().sync();
    }
}
extern "C" __global__ void synced(int* x, unsigned* count) { rotate<false>(x, count); }
extern "C" __global__ void by_hand(int* x, unsigned* count) { rotate<true>(x, count); }
extern "C" __global__ void broken(int* x, int traps) {
    if (blockIdx.x == 2 && traps) __trap();
    if (blockIdx.x == 2) return;
    if (blockIdx.x == 3 && traps) while (!atomicAdd(x, 0)) {}
    if (blockIdx.x == 4 && traps) for (;;) {}
    cg::this_grid().sync();
}
extern "C" __global__ void racy(int* x) {
    cg::this_grid().sync();
    if (threadIdx.x == 0) x[0] = blockIdx.x;
}
extern "C" __global__ void unwritten(int* x) {
    __shared__ int held[40];
    if (blockIdx.x != 5) held[threadIdx.x] = 1;
    cg::this_grid().sync();
    if (held[threadIdx.x] == 2) x[0] = 1;
    cg::this_grid().sync();
}
extern "C" __global__ void valid(int* x) { x[0] = cg::this_grid().is_valid(); }
"""
GROUPS, BLOCK = 16, 40


@pytest.fixture(params=[False, True], ids=["plain", "checked"])
async def device(request):
    async with hs.open_device("cpu", check=request.param) as device:
        yield device


@pytest.fixture
async def module(device):
    return await device.compile(SOURCE)


async def run(device, kernel, *arguments, grid=GROUPS, block=BLOCK):
    async with device.open_stream() as stream:
        await stream.run(kernel, *arguments, grid=grid, block=block)


async def rotates(device, kernel):
    start = np.arange(GROUPS * BLOCK, dtype=np.int32)
    x = await device.upload(start)
    await run(device, kernel, x, device.zeros(1, np.uint32))
    return np.array_equal(await x.download(), np.roll(start, -3 * 41))


@pytest.mark.parametrize("name", ["synced", "by_hand"])
async def test_groups_keep_their_shared_memory_across_a_barrier(device, module, name):
    kernel = module.kernel(name, cooperative=True)
    assert kernel.resident_groups(1024) >= GROUPS
    assert await rotates(device, kernel)


@pytest.mark.parametrize(
    ("traps", "words"), [(1, "trap in block .2,"), (0, "block 2 has returned")]
)
async def test_a_group_that_never_comes_frees_the_rest(device, module, traps, words):
    with pytest.raises(hs.KernelFault, match=words):
        await run(device, module["broken"], device.zeros(1, np.int32), traps)
    assert await rotates(device, module["synced"])


async def test_the_grid_is_only_for_cooperative_launches(device, module):
    x = device.zeros(1, np.int32)
    for cooperative in (True, False):
        await run(device, module.kernel("valid", cooperative=cooperative), x, grid=1, block=1)
        assert (await x.download())[0] == cooperative
    with pytest.raises(hs.KernelFault, match="not cooperative"):
        await run(device, module.kernel("racy", cooperative=False), x)


@pytest.mark.parametrize("device", [True], indirect=True)
@pytest.mark.parametrize(
    ("name", "words"), [("racy", "race on"), ("unwritten", "uninitialised read of .*index 0 of 40")]
)
async def test_a_fault_after_the_barrier_is_found(device, module, name, words):
    with pytest.raises(hs.KernelFault, match=words):
        await run(device, module[name], device.zeros(1, np.int32))
