"""What is particular to cooperative launches on AMD GPUs: traps, foreign code, GWS and HIP."""

from dataclasses import replace

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.amdgpu import code_object, grids
from tests import toolchain
from tests.backends.hsa.exchange import ExchangeTensor
from tests.backends.hsa.hip_tensor import COUNT
from tests.backends.hsa.running import with_binaries
from tests.backends.hsa.test_direct import finished
from tests.backends.hsa.test_external import code, run
from tests.backends.hsa.test_hip_streams import capture

__all__ = ["run"]

KERNELS = """
extern "C" __global__ void rotate(char by, int* x, int failing) {
    int group = blockIdx.y * gridDim.x + blockIdx.x, groups = gridDim.x * gridDim.y;
    if (!threadIdx.x) x[group] = group;
    if (group == failing) __builtin_trap();
    SYNC();
    int next = x[(group + by) % groups];
    SYNC();
    if (!threadIdx.x) x[group] = next;
}
__device__ void (*volatile hook)();
extern "C" __global__ void opaque(int* x) {
    if (hook) hook();
    SYNC();
    x[blockIdx.x] = 1;
}
extern "C" __global__ void hold(volatile int* gate) {
    while (!blockIdx.x && !*gate) __builtin_amdgcn_s_sleep(8);
    if (!blockIdx.x) __builtin_trap();
    SYNC();
}
extern "C" __global__ void plain(int* x) { x[0] = 1; }
"""
SOURCE = "#include <cooperative_groups.h>\n#define SYNC cooperative_groups::this_grid().sync\n"
SOURCE += KERNELS
SHAPE = {"grid": (3, 2), "block": 64}
ONE, NONE = np.int8(1), np.int32(-1)
ROTATED = [1, 2, 3, 4, 5, 0]


def foreign():
    return toolchain.hiprtc("#define SYNC __ockl_grid_sync\n" + KERNELS)


async def launch(device, kernel, *args, **geometry):
    async with device.open_stream() as stream:
        await stream.run(kernel, *args, **geometry)


async def fail(device, match, kernel, *args):
    with pytest.RaisesGroup(pytest.RaisesExc(hs.KernelFault, match=match), allow_unwrapped=True):
        await launch(device, kernel, *args, **SHAPE)


async def rotates(device, kernel):
    x = device.zeros(6, np.int32)
    await launch(device, kernel, ONE, x, NONE, **SHAPE)
    assert (await x.download()).tolist() == ROTATED


@with_binaries("gfx942", binary=foreign)
async def test_a_failed_launch_leaves_the_barrier_fit_for_the_next(binary):
    async with hs.open_device("hsa") as device:
        own, loaded = await device.compile(SOURCE), await device.load(binary)
        for module, unasked in (own, "trap"), (loaded, "cooperative=True"):
            await fail(
                device, "trap", module["rotate"], ONE, device.zeros(6, np.int32), np.int32(4)
            )
            await rotates(device, module["rotate"])
            ordinary = module.kernel("rotate", cooperative=False)
            await fail(device, unasked, ordinary, ONE, device.zeros(6, np.int32), NONE)
            await rotates(device, module["rotate"])
            await launch(device, module["plain"], device.zeros(1, np.int32), grid=200, block=64)
        for kernel in own["opaque"], loaded.kernel("opaque", cooperative=True):
            await launch(device, kernel, x := device.zeros(3, np.int32), grid=3, block=64)
            assert (await x.download()).all()
        await fail(device, "cooperative=True", loaded["opaque"], device.zeros(6, np.int32))


@with_binaries("gfx942")
async def test_launches_and_graphs_wait_their_turn_and_outlive_a_trap():
    async with hs.open_device("hsa") as device:
        module = await device.compile(SOURCE)
        gate = device.zeros(1, np.int32, memory="host")
        flag = np.asarray(gate)
        buffers = [device.zeros(6, np.int32) for _ in range(3)]
        bound = [module["rotate"].bind(1, x, -1, **SHAPE) for x in buffers]
        holding = trio.Event()

        async def hold():
            with pytest.RaisesGroup(hs.KernelFault, allow_unwrapped=True):
                async with device.open_stream() as stream:
                    await stream.launch(module["hold"], gate, **SHAPE)
                    holding.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold)
            await holding.wait()
            async with device.open_stream() as one, device.open_stream() as other:
                waiting = await one.launch(device.graph(bound[:2])), await other.launch(bound[2])
                await launch(device, module["plain"], device.zeros(1, np.int32), **SHAPE)
                early = [future.done() for future in waiting]
                flag[0] = 1
        assert not any(early)
        assert [(await x.download()).tolist() for x in buffers] == [ROTATED] * 3


def with_gws():
    return toolchain.hip("""extern "C" __device__ void __ockl_grid_sync();
    extern "C" __global__ void syncs(int* x) { if (*x) __ockl_grid_sync(); *x = 1; }
    extern "C" __global__ void literal(unsigned* x) { *x = 0xd93b0000; }""")


@with_binaries("gfx90a", binary=with_gws)
async def test_a_gpu_that_needs_gws_is_refused_by_name(binary):
    async with hs.open_device("hsa") as device:
        module = await device.compile(SOURCE)
        with pytest.raises(hs.LoadError, match=r"gfx90a.*GWS"):
            module.kernel("plain", cooperative=True)
        with pytest.raises(hs.GeometryError, match=r"gfx90a.*GWS"):
            module["rotate"].bind(ONE, device.zeros(6, np.int32), NONE, **SHAPE)
        loaded, x = await device.load(binary), device.zeros(1, np.int32)
        with pytest.raises(hs.GeometryError, match=r"syncs.*gfx90a.*GWS"):
            loaded["syncs"].bind(x, **SHAPE)
        for kernel in loaded.kernel("syncs", cooperative=False), loaded["literal"]:
            await launch(device, kernel, x, grid=1, block=1)
        assert (await x.download()).view(np.uint32) == [0xD93B0000]


async def through_hip():
    theirs, kernels = ExchangeTensor(code()), hs.jit(SOURCE)
    rotate = kernels["rotate"]
    for by in 2, 1:
        rotate(by, theirs, -1, **SHAPE)
    assert finished(theirs) == ROTATED + [0] * (COUNT - 6)
    async with hs.open_device("hsa") as device:
        ours = (await device.compile(SOURCE))["rotate"]
        for shape in (64, 0), (192, 0), (1024, 0), (64, 20 << 10):
            assert rotate.resident_groups(*shape, like=theirs) == ours.resident_groups(*shape)
    with pytest.raises(hs.GeometryError, match="at once"):
        rotate(1, theirs, -1, grid=129, block=64)
    with pytest.raises(hs.LoadError, match="clusters"):
        kernels.kernel("plain", cluster=2)(theirs, grid=2, block=1)
    with capture(theirs.stream), pytest.raises(hs.ArgumentError, match="captur"):
        rotate(1, theirs, -1, **SHAPE)


def test_the_direct_call_goes_through_hip_which_reckons_occupancy_alike(run):
    run(through_hip)


@pytest.mark.parametrize(
    ("processor", "lanes", "vectors", "scalars", "pairs", "groups"),
    [
        ("gfx942", 64, 130, 16, 0, 30),
        ("gfx942", 64, 8, 102, 0, 70),
        ("gfx1100", 32, 130, 102, 1, 25),
        ("gfx1102", 32, 130, 102, 1, 15),
        ("gfx1102", 32, 130, 102, 0, 10),
    ],
)
def test_registers_limit_the_resident_groups(processor, lanes, vectors, scalars, pairs, groups):
    kernel = replace(
        code_object.parse(foreign()).kernels["plain"],
        wavefront_size=lanes,
        vgpr_count=vectors,
        sgpr_count=scalars,
        workgroup_processor_mode=pairs,
    )
    assert grids.resident_groups(grids.Units(processor, 10, 32, 1 << 16), kernel, 256, 0) == groups
