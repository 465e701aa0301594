"""Users' graphs, which become CUDA graphs once the device has been idle. These need a GPU."""

import gc
import itertools

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.native._cuda import lib
from hsastream.native._launch import unwrap
from tests.backends.cuda.test_gpu import needs_a_gpu  # noqa: F401
from tests.graphs.test_graphs import chain, mixed
from tests.kit import ONE


@pytest.fixture
def backend():
    return "cuda"


def instantiated(graph):
    op = unwrap(graph).op
    assert op.parts is None
    return lib.hs_cuda_instantiated(op.keeps[-1].program.native)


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
        with trio.fail_after(60):
            for _ in range(100):
                await free.run(silent)
        gate.open()
    assert list(await counts.download()) == [400] * 50


async def test_independent_steps_run_side_by_side_and_join(kit):
    gates, one, out = [kit.gate(), kit.gate()], await kit.ints(), await kit.ints(2)
    read = kit["read_behind_gate"]
    steps = [read.bind(one, out[i : i + 1], gate.flags, **ONE) for i, gate in enumerate(gates)]
    first, last = kit["store"].bind(one, 7, 1, **ONE), kit["add"].bind(out, 1, 2, grid=1, block=2)
    empty = kit["add"].bind(one, 100, 1, grid=0, block=1)
    async with kit.device.open_stream() as stream:
        await stream.launch(kit.device.graph([first, empty, *steps, last]))
        with trio.fail_after(60):
            for gate in gates:
                await gate.reached()
        for gate in gates:
            gate.open()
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


async def test_values_change_behind_a_gate_and_hold_up_no_other_stream(kit):
    out, one = await kit.ints(), await kit.device.upload(np.ones(1, np.int32))
    graph = kit.device.graph([kit["mix"].bind(out, one, hs.placeholder("n"), 1, **ONE)] * 3)
    async with kit.device.open_stream() as held, kit.device.open_stream() as free:
        await one.wait_idle()
        await held.run(first := graph.bind(n=0))
        assert instantiated(first)
        gate = await kit.hold(held)
        for n in range(1, 200):
            await held.launch(graph.bind(n=n))
        with trio.fail_after(60):
            for _ in range(100):
                await free.run(kit["nothing"], **ONE)
        gate.open()
    expected = 0
    for n in np.repeat(range(200), 3).tolist():
        expected = (expected * 31 + 1 + n) % 2**32
    assert (await out.download()).view(np.uint32) == [expected]


async def replay_until_one_graph(stream, graph):
    """How many replays that took."""
    for count in itertools.count(1):
        await stream.run(graph)
        if not unwrap(graph).op.parts:
            return count


async def test_a_torch_call_is_captured_with_memory_of_its_own(kit):
    torch = pytest.importorskip("torch")
    counts, calls = torch.zeros(64, dtype=torch.int32, device="cuda"), []
    total, eye = torch.zeros(64, device="cuda"), torch.eye(64, device="cuda")

    def accumulate(stream):
        calls.append(stream)
        total.add_((eye * 2 @ eye) @ counts.float())

    add = kit["add"].bind(counts, 1, 64, grid=1, block=64)
    call = kit.device.external(accumulate, reads=[counts], writes=[total], capture=True)
    graph = kit.device.graph([add, call, call])
    async with kit.device.open_stream() as stream:
        replays, made = await replay_until_one_graph(stream, graph), len(calls)
        torch.cuda.empty_cache()
        others = [torch.full((64, 64), 5.0, device="cuda") for _ in range(50)]
        for _ in range(10):
            await stream.launch(graph)
    assert len(calls) == made
    assert total.tolist() == [4 * sum(range(replays + 11))] * 64
    assert all(bool((other == 5).all()) for other in others)


@pytest.mark.parametrize("reason", ["waits", "draws"])
async def test_a_call_that_cannot_be_captured_is_made_in_each_replay(kit, reason):
    torch = pytest.importorskip("torch")
    x, total = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda")
    change = (lambda _: x.fill_(x.item() + 1)) if reason == "waits" else (lambda _: x.normal_())
    calls = [
        kit.device.external(change, writes=[x], capture=True),
        kit.device.external(lambda _: total.add_(x), reads=[x], writes=[total], capture=True),
    ]
    graph, seen = kit.device.graph(calls), []
    async with kit.device.open_stream() as stream:
        for _ in range(20):
            await stream.run(graph)
            seen.append(x.item())
    assert len(set(seen)) == 20 and total.item() == pytest.approx(sum(seen), abs=1e-3)
    assert torch.randn(4, device="cuda").isfinite().all()
