"""A launch that may hide addresses, and lists none, uses every buffer whose address was read."""

import gc

import anyio
import numpy as np
import pytest

import hsastream as hs
from tests.engine.test_spoiled import spoil
from tests.kit import ONE

SOURCE = """
struct Box { int* out; };
__device__ int* kept;
__global__ void by_struct(Box box) { *box.out += 7; }
__global__ void by_table(int** table) { *table[0] += 7; }
__global__ void by_integers(const unsigned long long* table) { *(int*)table[0] += 7; }
__global__ void by_integer(unsigned long long address) { *(int*)address += 7; }
__global__ void by_global() { *kept += 7; }
__global__ void wide(long long* out) { *out = 5; }
"""
WAYS = ["by_struct", "by_table", "by_integers", "by_integer", "by_global"]


async def hiding(device, way, address):
    """A kernel that adds 7 at the address, and its arguments."""
    module, table = await device.compile(SOURCE), np.array([address], np.uint64)
    if way == "by_global":
        async with device.open_stream() as stream:
            await stream.copy(module.variable("kept", np.uint64), table)
        return (module[way],)
    if way in ("by_table", "by_integers"):
        return module[way], await device.upload(table)
    return module[way], np.void((address,), [("out", "u8")]) if way == "by_struct" else address


@pytest.mark.parametrize("form", ["launch", "bound", "graph"])
@pytest.mark.parametrize("way", WAYS)
async def test_it_is_ordered_with_other_streams(kit, way, form):
    device, x = kit.device, await kit.ints()
    kernel, *args = await hiding(device, way, x.address)
    async with device.open_stream() as first, device.open_stream() as second:
        gate = await kit.hold(first)
        await kit.store(first, x, 100)
        if form == "launch":
            await second.launch(kernel, *args, **ONE)
        else:
            bound = kernel.bind(*args, **ONE)
            graph = device.graph([bound, kit["nothing"].bind(**ONE)])
            await second.launch(bound if form == "bound" else graph)
        gate.open()
        assert await x.download() == [107]


async def test_its_write_to_host_memory_is_seen(kit):
    out = kit.device.zeros(1, np.int32, "host")
    async with kit.device.open_stream() as stream:
        await stream.run(*await hiding(kit.device, "by_struct", out.address), **ONE)
        assert np.asarray(out)[0] == 7


async def test_it_keeps_the_buffer_alive_only_until_it_ends(kit):
    device, x = kit.device, await kit.ints(1000)
    work = await hiding(device, "by_struct", x.address)
    async with device.open_stream() as stream:
        gate = await kit.hold(stream)
        await stream.launch(*work, **ONE)
        used = device.statistics().pool_used_bytes
        del x
        gc.collect()
        assert device.statistics().pool_used_bytes == used
        gate.open()
    assert device.statistics().pool_used_bytes <= used - 4000


@pytest.mark.parametrize("listing", ["an empty list", "another buffer", "plain arguments"])
async def test_a_launch_that_is_known_not_to_use_it_overlaps(kit, listing):
    device, x, y = kit.device, await kit.ints(), await kit.ints()
    work = await hiding(device, "by_struct", y.address)
    async with device.open_stream() as first, device.open_stream() as second:
        with kit, anyio.fail_after(20):
            assert x.address
            await kit.hold(first)
            await kit.store(first, x, 100)
            if listing == "plain arguments":
                await (await kit.add(second, y, 7))
            else:
                await second.run(*work, **ONE, uses=[y] if listing == "another buffer" else [])
    assert await y.download() == [7]


@pytest.mark.loops("trio")
async def test_an_output_heals_a_buffer_whose_address_was_read(kit):
    x, wide = await kit.ints(2), (await kit.device.compile(SOURCE))["wide"]
    assert x.address
    await spoil(kit, "exception", x)
    async with kit.device.open_stream() as stream:
        await stream.launch(wide, hs.output(x.view(np.int64)), **ONE)
    assert list(await x.download()) == [5, 0]


LEAKING = """
struct Slot { int** at; };
struct Node { int* to; };
__device__ int counter;
__constant__ int step = 7;
__global__ void to_table(int** table) { *table = &counter; }
__global__ void to_field(Slot slot) { *slot.at = &counter; }
__global__ void to_node(Node* node) { node->to = &counter; }
__global__ void reads_table(int* const* table) { **table += counter; }
__global__ void constant(const int** table) { *table = &step; }
__global__ void through(int* const* table) { **table += 7; }
__global__ void wide(long long* out) { *out = 5; }
"""


@pytest.mark.parametrize("way", ["to_table", "to_field", "to_node"])
async def test_a_global_whose_address_a_kernel_stored_is_ordered(kit, way):
    device, table = kit.device, kit.device.zeros(1, np.uint64)
    module, go = await device.compile(LEAKING), device.signal(1)
    async with device.open_stream() as first, device.open_stream() as second:
        await first.run(module[way], (table,) if way == "to_field" else table, **ONE)
        await first.launch(module["through"], table, **ONE, after=[go])
        await second.run(kit["nothing"], **ONE)
        await second.run(module["wide"], device.empty(1, np.int64), **ONE, uses=[])
        seen = await kit.ints()
        copied = await second.copy(seen, module.variable("counter", np.int32))
        await anyio.wait_all_tasks_blocked()
        early = copied.done()
        go.set(0)
    assert (early, list(await seen.download())) == (False, [7])


async def test_a_table_that_is_only_read_or_a_constant_orders_nothing(kit):
    device, go = kit.device, kit.device.signal(1)
    module = await device.compile(LEAKING)
    assert module["reads_table"]
    async with device.open_stream() as first, device.open_stream() as second:
        await first.run(module["constant"], device.empty(1, np.uint64), **ONE)
        held = await first.launch(module["wide"], device.empty(1, np.int64), **ONE, after=[go])
        await second.run(module["wide"], device.empty(1, np.int64), **ONE)
        assert not held.done()
        go.set(0)
