"""A module's variables are ordered with the kernels that use them, as if they were arguments."""

import numpy as np
import pytest
import trio.testing

import hsastream as hs
from hsastream.native._launch import unwrap
from tests.amdgpu import test_variables
from tests.kit import ONE, open_kit

SOURCE = r"""
#define KERNEL extern "C" __global__ void
__device__ int state;
__constant__ int factor;
static __device__ int hidden;

__device__ void hold(volatile int* flags) {
    flags[1] = 1;
    __threadfence_system();
    while (!flags[0]) __nanosleep(200000);
}
KERNEL put(int value) { state = value; }
KERNEL get(int* out) { *out = state; }
KERNEL put_late(volatile int* flags, int value) { hold(flags); state = value; }
KERNEL get_late(volatile int* flags, int* out) { hold(flags); *out = state; }
KERNEL put_and_trap(int value) { state = value; if (value) __trap(); }
KERNEL hide_late(volatile int* flags, int value) { hold(flags); hidden = value; }
KERNEL reveal(int* out) { *out = hidden; }
KERNEL scale(int* out) { *out = factor; }
KERNEL scale_late(volatile int* flags, int* out) { hold(flags); *out = factor; }
KERNEL plain(int* out) { *out = 7; }
"""


@pytest.fixture
async def module(device):
    return await device.compile(SOURCE)


async def held(kit, stream, kernel, *args, **options):
    """Starts a kernel that waits at a gate before it touches its variable."""
    gate = kit.gate()
    await stream.launch(kernel, gate.flags, *args, **ONE, **options)
    await gate.reached()
    return gate


async def open_last(kit, gate):
    """First gives work that wrongly does not wait for the gate its chance to run."""
    await trio.testing.wait_all_tasks_blocked()
    async with kit.device.open_stream() as stream:
        await stream.run(kit["nothing"], **ONE)
    gate.open()


async def test_each_kernel_lists_what_it_reaches(device):
    module = await device.compile(test_variables.SOURCE)
    for name, expected in test_variables.USED.items():
        listed = {each[:2] for each in unwrap(module[name]).entry.globals()}
        assert bool(listed) == bool(expected), name
        if name != "counts":
            assert listed >= {unwrap(module).code.program.variable(each) for each in expected}, name
    assert len(unwrap(module["names"]).entry.globals()) == 1


async def test_printing_uses_no_variable(device):
    module = await device.compile(
        '__device__ int other[64]; extern "C" __global__ void k(int x) '
        '{ assert(x); printf("%s %d %f", "text", x, sin((double)x)); }'
    )
    assert not unwrap(module["k"]).entry.globals()


async def test_a_download_waits_for_a_writer(kit, module):
    async with kit.device.open_stream() as stream, trio.open_nursery() as nursery:
        nursery.start_soon(open_last, kit, await held(kit, stream, module["put_late"], 42))
        assert await module.variable("state", np.int32).download() == [42]


async def test_a_copy_waits_for_a_writer(kit, module):
    out = await kit.ints()
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        gate = await held(kit, one, module["put_late"], 42)
        await two.copy(out, module.variable("state", np.int32))
        await open_last(kit, gate)
    assert await out.download() == [42]


@pytest.mark.parametrize(("name", "kernel"), [("state", "get_late"), ("factor", "scale_late")])
async def test_a_fill_waits_for_a_reader(kit, module, name, kernel):
    out, variable = await kit.ints(), module.variable(name, np.int32)
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        await two.fill(variable, 3)
        gate = await held(kit, one, module[kernel], out)
        await two.fill(variable, 4)
        await open_last(kit, gate)
    assert (await out.download(), await variable.download()) == ([3], [4])


@pytest.mark.parametrize(("writer", "reader"), [("put_late", "get"), ("hide_late", "reveal")])
@pytest.mark.parametrize("in_graph", [False, True])
async def test_two_streams_keep_their_order(kit, module, writer, reader, in_graph):
    out, other = await kit.ints(), await kit.ints()
    work = module[reader].bind(out, **ONE)
    if in_graph:
        work = kit.device.graph([module["plain"].bind(other, **ONE), work])
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        gate = await held(kit, one, module[writer], 42)
        await two.launch(work)
        await open_last(kit, gate)
    assert await out.download() == [42]


async def test_readers_of_a_constant_overlap(kit, module):
    first, second = await kit.ints(), await kit.ints()
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        await one.fill(module.variable("factor", np.int32), 5)
        gate = await held(kit, one, module["scale_late"], first)
        await two.run(module["scale"], second, **ONE)
        assert await second.download() == [5]
        gate.open()
    assert await first.download() == [5]


async def test_a_kernel_without_globals_passes_a_held_one(kit, module):
    out = await kit.ints()
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        gate = await held(kit, one, module["put_late"], 42)
        await two.run(module["plain"], out, **ONE)
        assert await out.download() == [7]
        gate.open()


async def test_unordered_frees_launches_from_one_another(kit, module):
    out, uses = await kit.ints(), [hs.unordered(module.variable("state", np.int32))]
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        gate = await held(kit, one, module["get_late"], out, uses=uses)
        await two.run(module["put"], 42, uses=uses, **ONE)
        gate.open()


async def test_a_failed_writer_raises_for_readers(surviving):
    async with open_kit(surviving) as kit:
        module, out = await kit.device.compile(SOURCE), await kit.ints()
        async with kit.device.open_stream() as one, kit.device.open_stream() as two:
            gate = await kit.hold(one)
            writer = await one.launch(module["put_and_trap"], 1, **ONE)
            reader = await two.launch(module["get"], out, **ONE)
            gate.open()
            for future in (writer, reader):
                with pytest.raises(hs.KernelFault, match="put_and_trap"):
                    await future
        with pytest.raises(hs.KernelFault, match="put_and_trap"):
            await module.variable("state", np.int32).download()
