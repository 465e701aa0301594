"""What the driver would refuse is refused first, and a tensor map is a use of its buffer."""

import numpy as np
import pytest

import hsastream as hs
from tests.fake_cuda import counting

SOURCE = """
struct alignas(64) Map { int* data; unsigned long long shape[15]; };
extern "C" __global__ void mark(int* x) { x[blockIdx.y * gridDim.x + blockIdx.x] = 1; }
extern "C" __global__ void store(Map map) {
    map.data[0] = map.shape[0], map.data[1] = map.shape[1];
}
"""


@pytest.mark.parametrize(
    ("how", "good", "bad", "words"),
    [
        ({"cluster": (2, 2)}, (4, 2), (4, 3), "not whole clusters"),
        ({"cooperative": True}, (2, 2), (5, 1), "only 4 can"),
    ],
)
async def test_a_grid_is_checked_after_a_good_one_too(device, how, good, bad, words):
    kernel = (await device.compile(SOURCE)).kernel("mark", **how)
    x = device.zeros(16, np.int32)
    async with device.open_stream() as stream:
        with counting() as made:
            await stream.run(kernel, x, grid=good, block=1024)
            await stream.run(device.graph([kernel.bind(x, grid=good, block=1024)] * 2))
        with pytest.raises(hs.GeometryError, match=words):
            await stream.launch(kernel, x, grid=bad, block=1024)
    assert (made["cuLaunchKernelEx"], made["cuGraphKernelNodeSetAttribute"]) == (1, 2)
    assert (await x.download()).sum() == np.prod(good)


async def test_a_cluster_that_the_driver_refuses(device):
    kernel = (await device.compile(SOURCE)).kernel("mark", cluster=16)
    with pytest.raises(hs.GeometryError, match="refuses clusters"):
        kernel.bind(None, grid=16, block=1)


@pytest.mark.parametrize("placeholder", [False, True])
async def test_a_tensor_map_is_ordered_by_its_buffer(device, placeholder):
    store, x = (await device.compile(SOURCE))["store"], device.zeros((3, 8), np.int32)
    tiles, gate = hs.tensor_map(x, box=(1, 4)), device.signal(1)
    work = store.bind(hs.placeholder("map") if placeholder else tiles, grid=1, block=1)
    async with device.open_stream() as stream, device.open_stream() as other:
        await stream.launch(
            device.graph([work]).bind(map=tiles) if placeholder else work, after=gate
        )
        copy = device.zeros((3, 8), np.int32)
        await other.copy(copy, x)
        gate.set(0)
    assert (await copy.download())[0, :2].tolist() == [8, 3]


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ({"box": 4}, "axes alike"),
        ({"box": (1, 3)}, "multiple of 16"),
        ({"box": (300, 4)}, "1 to 256"),
        ({"box": (1, 16), "swizzle": 32}, "swizzle"),
        ({"box": (1, 4), "shape": (4, 8)}, "buffer has 96"),
        ({"box": (1, 4), "strides": (5, 1)}, "16 bytes apart"),
        ({"box": (1, 4), "fill": "nan"}, "floating-point"),
    ],
)
async def test_what_tma_cannot_do_is_named(device, layout, words):
    with pytest.raises(hs.ArgumentError, match=words):
        hs.tensor_map(device.zeros((3, 8), np.int32), **layout)
