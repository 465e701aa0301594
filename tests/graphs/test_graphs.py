"""Graphs mean their launches, made one by one."""

import gc

import numpy as np
import pytest

import hsastream as hs
from hsastream.engine import queues
from hsastream.native._launch import unwrap
from tests import loops
from tests.kit import ONE, SOURCE, open_kit, run_script
from tests.runtime.test_rpc import TALKERS


def mixed(steps, repeats=1):
    value = 0
    for salt in [*range(steps)] * repeats:
        value = (value * 31 + 1 + salt) % 2**32
    return np.uint32(value).view(np.int32)


async def chain(kit, steps):
    out, one = await kit.ints(), await kit.device.upload(np.ones(1, np.int32))
    return out, kit.device.graph(kit["mix"].bind(out, one, salt, 1, **ONE) for salt in range(steps))


@pytest.mark.parametrize("steps", [0, 1, 2, 100])
@pytest.mark.parametrize("timing", [False, True])
async def test_replays_keep_their_order(kit, steps, timing):
    out, graph = await chain(kit, steps)
    done = kit.device.signal(3)
    async with kit.device.open_stream(timing=timing) as one, kit.device.open_stream() as two:
        futures = [await stream.launch(graph, signal=done) for stream in (one, two, one)]
        del graph
        gc.collect()
        await done.wait(eq=0)
    assert await out.download() == [mixed(steps, 3)]
    assert not timing or (futures[0].duration > 0) == (steps > 0)


async def test_a_graph_larger_than_the_ring_and_the_slab(backend, monkeypatch):
    monkeypatch.setattr(queues, "RING_CAPACITY", 64)
    monkeypatch.setattr(queues, "SLAB_BYTES", 8192)
    async with open_kit(backend) as kit, kit.device.open_stream() as stream:
        out, graph = await chain(kit, 300)
        gate = await kit.hold(stream)
        await stream.launch(graph)
        gate.open()
        await stream.run(graph)
        assert await out.download() == [mixed(300, 2)]


async def test_dependencies_come_from_the_buffers(kit):
    (a, b, c), mix = [await kit.ints(8) for _ in range(3)], kit["mix"]
    unwrap(mix).entry.hidden_state = False
    steps = [(b[:4], a[:4]), (b[4:], a[:4]), (c, b), (a[2:], c[2:]), (b[:1], b[7:])]
    graph = kit.device.graph([mix.bind(out, source, 0, 1, **ONE) for out, source in steps])
    assert graph.dependencies == [(), (), (0, 1), (0, 1, 2), (0, 1, 2)]


async def test_launches_that_share_a_global_or_a_table_stay_in_order(device):
    source = """
    __device__ int state;
    extern "C" __global__ void put(int value) { state = value; }
    extern "C" __global__ void get(int* out) { *out = state; }
    """
    indirect = 'extern "C" __global__ void twice(int** table) { **table *= 2; }'
    module, other = await device.compile(source), await device.compile(indirect)
    out = device.zeros(2, np.int32)
    table = await device.upload(np.array([out.address], np.uint64))
    graph = device.graph(
        [
            module["put"].bind(3, **ONE),
            module["get"].bind(out[:1], **ONE),
            other["twice"].bind(table, **ONE),
            module["put"].bind(4, **ONE),
            module["get"].bind(out[1:], **ONE),
        ]
    )
    assert all(index - 1 in after for index, after in enumerate(graph.dependencies) if index)
    async with device.open_stream() as stream:
        await stream.launch(graph)
    assert list(await out.download()) == [6, 4]


@loops.each
async def test_a_graph_is_ordered_against_other_streams(kit):
    x, y = await kit.ints(), await kit.ints()
    graph = kit.device.graph([kit["mix"].bind(y, x, 0, 1, **ONE)] * 2)
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        gate = await kit.hold(one)
        await kit.store(one, x, 1)
        replay = await two.launch(graph)
        await kit.store(one, x, 100)
        async with loops.cancel_scope(0.02):
            await replay
        assert not replay.done()
        gate.open()
    assert await y.download() == [32]


async def test_printf_in_a_graph(device):
    module, messages = await device.compile(SOURCE + TALKERS), []
    silent, say = module["nothing"].bind(**ONE), module["numbered"]
    graph = device.graph([say.bind(1, **ONE), silent, silent, say.bind(2, **ONE), silent])
    async with device.open_stream(on_print=messages.append) as stream:
        for _ in range(2):
            await stream.run(graph)
        assert [(m.text, m.kernel) for m in messages] == [("1 0\n", say), ("2 0\n", say)] * 2


def test_a_fault_names_the_kernel_within_the_graph(backend):
    script = """
    async def main():
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            out = kit.device.zeros(1, np.int32, memory="host")
            view, add = np.asarray(out), kit["add"].bind(out, 1, 1, **ONE)
            trap = kit["trap_writing"].bind(out, **ONE)
            try:
                await stream.run(kit.device.graph([add, add, trap, add]))
            except hs.KernelFault as fault:
                print(fault.kernel and fault.kernel.name, view[0], str(fault).split(" on ")[0])

    trio.run(main)
    """
    # A CUDA graph reports no progress between its kernels, so all of them are listed.
    named = "None 2 kernel add or" if backend == "cuda" else "trap_writing 2 kernel"
    assert run_script(backend, script).stdout == f"{named} trap_writing\n"


async def test_bad_graphs_are_refused(kit):
    for launches in ([kit["nothing"]], kit["nothing"].bind(**ONE)):
        with pytest.raises(hs.ArgumentError, match="graph takes"):
            kit.device.graph(launches)
    async with hs.open_device("cpu") as other:
        with pytest.raises(hs.ArgumentError, match="another device"):
            other.graph([kit["nothing"].bind(**ONE)])
