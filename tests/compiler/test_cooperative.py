"""Launches whose groups all run at once, and wait for each other."""

import numpy as np
import pytest
import trio

import hsastream as hs
from tests.conftest import require_cooperation

SOURCE = """
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
extern "C" __global__ void centre(int* x, int n, int* sums, int shift) {
    __shared__ int own;
    cg::grid_group grid = cg::this_grid();
    if (threadIdx.x == 0) own = 0;
    __syncthreads();
    for (int i = grid.thread_rank(); i < n; i += grid.size()) atomicAdd(&own, x[i]);
    __syncthreads();
    if (threadIdx.x == 0) sums[blockIdx.x] = own;
    grid.sync();
    int others = 0;
    for (unsigned group = 0; group < gridDim.x; group++)
        others += group == blockIdx.x ? 0 : sums[group];
    grid.sync();
    if (threadIdx.x == 0) sums[blockIdx.x] = 0;
    for (int i = grid.thread_rank(); i < n; i += grid.size()) x[i] -= (others + own) / n - shift;
}
extern "C" __global__ void count(int* x) { x[cg::this_grid().thread_rank()] = 1; }
"""
X = np.random.default_rng(0).integers(0, 1000, 3000, np.int32)
CENTRED = X - X.sum() // X.size
BLOCK = 64


@pytest.fixture
async def module(device):
    require_cooperation(device)
    return await device.compile(SOURCE)


@pytest.mark.parametrize("way", ["eager", "unasked", "bound", "graph"])
async def test_a_reduction_across_the_grid(device, module, way):
    kernel = module["centre"] if way == "unasked" else module.kernel("centre", cooperative=True)
    groups = min(kernel.resident_groups(BLOCK), 6)
    x, sums = await device.upload(X), device.zeros(groups, np.int32)
    geometry = {"grid": groups, "block": BLOCK}
    async with device.open_stream() as stream:
        if way == "graph":
            graph = device.graph([kernel.bind(x, X.size, sums, hs.placeholder("by"), **geometry)])
            for by in (5, 2, 0):
                await stream.run(graph.bind(by=by))
        elif way == "bound":
            await stream.launch(kernel.bind(x, X.size, sums, 0, **geometry))
        else:
            await stream.launch(kernel, x, X.size, sums, 0, **geometry)
    assert groups > 1
    np.testing.assert_array_equal(await x.download(), CENTRED)


async def test_a_grid_that_cannot_be_resident_is_refused(device, module):
    kernel = module.kernel("count", cooperative=True)
    most = kernel.resident_groups(BLOCK)
    x = device.zeros((most + 1) * BLOCK, np.int32)
    async with device.open_stream() as stream:
        await stream.run(kernel, x, grid=most, block=BLOCK)
        with pytest.raises(hs.GeometryError, match=f"only {most} can"):
            await stream.launch(kernel, x, grid=most + 1, block=BLOCK)
        assert (await x.download()).sum() == most * BLOCK
        await stream.run(module["count"], x, grid=most + 1, block=BLOCK)


async def test_two_of_the_largest_grids_do_not_hold_each_other_up(device, module):
    kernel, block = module["centre"], 256
    groups = kernel.resident_groups(block)

    async def client():
        x, sums = await device.upload(X), device.zeros(groups, np.int32)
        async with device.open_stream() as stream:
            for _ in range(2):
                await stream.launch(kernel, x, X.size, sums, 0, grid=groups, block=block)
        np.testing.assert_array_equal(await x.download(), CENTRED)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(client)
        nursery.start_soon(client)


async def test_clusters_and_tensor_maps_are_nvidias(device, module, backend):
    if backend == "cuda":
        with pytest.raises(hs.LoadError, match="cluster"):
            module.kernel("count", cluster=(8, 8))
        return
    with pytest.raises(hs.LoadError, match=r"count: .*clusters"):
        module.kernel("count", cluster=2)
    with pytest.raises(hs.ArgumentError, match="only NVIDIA"):
        hs.tensor_map(device.zeros((8, 8), np.float32), box=(8, 8))
    with pytest.raises(hs.CompileError, match="only on NVIDIA"):
        await device.compile("__global__ void __cluster_dims__(2, 1, 1) k() {}")


def test_the_direct_call():
    kernel, x = hs.jit(SOURCE).kernel("centre", cooperative=True), X.copy()
    groups = kernel.resident_groups(BLOCK, like=x)
    kernel(x, X.size, np.zeros(groups, np.int32), 0, grid=groups, block=BLOCK)
    np.testing.assert_array_equal(x, CENTRED)
    with pytest.raises(hs.GeometryError, match="at once"):
        kernel(x, X.size, x, 0, grid=groups + 1, block=BLOCK)
