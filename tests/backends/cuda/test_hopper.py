"""Clusters and TMA, and other launches that only the driver would refuse."""

from pathlib import Path

import numpy as np
import pytest

import hsastream as hs
from tests.conftest import require

SOURCE = Path(__file__).with_name("hopper.cu")
X = np.arange(32 * 128, dtype=np.int32).reshape(32, 128)
SWAPPED = X.reshape(32, 2, 2, 32)[:, :, ::-1].reshape(X.shape)
GEOMETRY = {"grid": (4, 4), "block": 256}
BOX = (8, 32)


@pytest.fixture
async def gpu():
    async with hs.open_device(require("cuda")) as device:
        if int(device.arch.removeprefix("sm_")) < 90:
            pytest.skip("clusters need sm_90")
        yield device


@pytest.mark.parametrize("way", ["eager", "bound", "graph"])
async def test_tma_in_clusters_on_cuda(gpu, way):
    kernel = (await gpu.compile(SOURCE)).kernel("swap_tiles", cluster=2)
    x, y = await gpu.upload(X), gpu.zeros(X.shape, np.int32)
    maps = hs.tensor_map(x, BOX, read_only=True), hs.tensor_map(y, BOX)
    async with gpu.open_stream() as stream:
        if way == "graph":
            graph = gpu.graph([kernel.bind(hs.placeholder("add"), *maps, **GEOMETRY)] * 2)
            for add in (3, 2, 1):
                await stream.run(graph.bind(add=add))
        elif way == "bound":
            await stream.launch(kernel.bind(1, *maps, **GEOMETRY))
        else:
            await stream.launch(kernel, 1, *maps, **GEOMETRY)
        np.testing.assert_array_equal(await y.download(), SWAPPED + 1)


async def test_direct_calls_on_cuda(gpu):
    torch = pytest.importorskip("torch", reason="the tensors are PyTorch's")
    module = hs.jit(SOURCE)
    x = torch.from_numpy(X).cuda()
    y, sums = torch.zeros_like(x), torch.zeros(8, dtype=torch.int32, device="cuda")
    swap = module.kernel("swap_tiles", cluster=2)

    def both():
        swap(1, hs.tensor_map(x, BOX), hs.tensor_map(y, BOX), **GEOMETRY)
        module["total"](y, X.size, sums, grid=8, block=64)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        both()
    x += 1
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), SWAPPED + 2)
    assert sums[0].item() == (X + 2).sum()


@pytest.mark.parametrize(
    ("attribute", "how", "geometry", "words"),
    [
        ("__cluster_dims__(2, 1, 1)", {}, {"grid": 3}, "not whole clusters"),
        ("__cluster_dims__(2, 1, 1)", {"cluster": 4}, {"grid": 4}, "requires clusters of"),
        ("__cluster_dims__()", {}, {"grid": 2}, "give module.kernel a cluster="),
        ("__launch_bounds__(64, 1, 2)", {"cluster": 4}, {"grid": 4}, "cluster"),
    ],
)
async def test_a_refusal_leaves_the_cuda_device_usable(gpu, attribute, how, geometry, words):
    module = await gpu.compile(f"__global__ void {attribute} k(int* x) {{ x[blockIdx.x] = 1; }}")
    x = gpu.zeros(4, np.int32)
    async with gpu.open_stream() as stream:
        with pytest.raises((hs.GeometryError, hs.LoadError), match=words):
            await stream.run(module.kernel("k", **how), x, block=32, **geometry)
        await stream.run(module.kernel("k", cluster=2), x, grid=4, block=32)
    assert (await x.download()).all()


async def test_ptx_that_requires_a_block_on_cuda(gpu):
    ptx = b".version 8.0\n.target sm_90\n.address_size 64\n.entry k() .reqntid 64 { ret; }"
    kernel = (await gpu.load(ptx))["k"]
    async with gpu.open_stream() as stream:
        with pytest.raises(hs.GeometryError, match="requires block"):
            await stream.run(kernel, grid=1, block=32)
        await stream.run(kernel, grid=1)
