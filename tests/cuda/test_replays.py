"""Users' graphs, which become CUDA graphs once the device has been idle. These need a GPU."""

import gc

import numpy as np
import pytest
import trio

from hsastream.native._cuda import lib
from hsastream.native._launch import unwrap
from tests.conformance.test_graphs import chain, mixed
from tests.cuda.test_gpu import needs_a_gpu  # noqa: F401
from tests.kit import ONE


@pytest.fixture
def backend():
    return "cuda"


def instantiated(graph):
    op = unwrap(graph).op
    assert op.parts is None
    return lib.hs_cuda_instantiated(op.keeps.program.native)


async def test_a_long_graph_is_built_and_run_beside_a_gate_and_instantiated_later(kit):
    async with kit.device.open_stream() as held, kit.device.open_stream() as free:
        gate = await kit.hold(held)
        await gate.reached()
        (waiting, behind), (out, graph) = await chain(kit, 3000), await chain(kit, 3000)
        await held.launch(behind)
        await free.run(graph)
        assert await out.download() == [mixed(3000)] and not instantiated(graph)
        gate.open()
        assert await waiting.download() == [mixed(3000)]
        await free.run(graph)
        assert await out.download() == [mixed(3000, 2)] and instantiated(graph)


@pytest.mark.parametrize("wide", [False, True])
async def test_replays_behind_a_gate_hold_up_no_other_stream(kit, wide):
    counts = await kit.ints(50)
    steps = [kit["add"].bind(counts[i : i + 1], 1, 1, **ONE) for i in range(50)]
    graph = kit.device.graph(
        steps * 4 if wide else [kit["add"].bind(counts, 1, 50, grid=1, block=50)] * 4
    )
    silent = kit.device.graph([kit["nothing"].bind(**ONE)] * 2)
    async with kit.device.open_stream() as held, kit.device.open_stream() as free:
        await held.run(graph), await held.run(silent)
        gate = await kit.hold(held)
        await held.launch(silent)
        for _ in range(99):
            await held.launch(graph)
        with trio.move_on_after(5) as waited:
            for _ in range(100):
                await free.run(silent)
        gate.open()
    assert not waited.cancelled_caught
    assert list(await counts.download()) == [400] * 50


async def test_independent_steps_run_side_by_side_and_join(kit):
    gates, one, out = [kit.gate(), kit.gate()], await kit.ints(), await kit.ints(2)
    read = kit["read_behind_gate"]
    steps = [read.bind(one, out[i : i + 1], gate.flags, **ONE) for i, gate in enumerate(gates)]
    first, last = kit["store"].bind(one, 7, 1, **ONE), kit["add"].bind(out, 1, 2, grid=1, block=2)
    empty = kit["add"].bind(one, 100, 1, grid=0, block=1)
    async with kit.device.open_stream() as stream:
        await stream.launch(kit.device.graph([first, empty, *steps, last]))
        with trio.move_on_after(5) as waited:
            for gate in gates:
                await gate.reached()
        for gate in gates:
            gate.open()
    assert not waited.cancelled_caught
    assert list(await out.download()) == [8, 8]


async def test_a_dropped_graph_goes_with_its_module(kit):
    source = 'extern "C" __global__ void up(int* x) { ++*x; }'
    out = kit.device.zeros(1, np.int32)
    async with kit.device.open_stream() as stream:
        for _ in range(5):
            up = (await kit.device.compile(source))["up"]
            await stream.run(kit.device.graph([up.bind(out, **ONE)] * 3))
            del up
            gc.collect()
    assert await out.download() == [15]
