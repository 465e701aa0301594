"""Graphs with copies, fills, external calls and placeholders mean their steps, made one by one."""

import gc
import random

import numpy as np
import pytest

import hsastream as hs
from tests.kit import ONE, open_kit

LENGTH = 8
NUMBERS, BUFFERS = ("m", "n"), ("p", "q")
n, p = hs.placeholder("n"), hs.placeholder("p")


@pytest.fixture
async def cpu():
    async with open_kit("cpu") as kit:
        yield kit


def random_place(rng):
    return rng.randrange(3), rng.choice([0, 0, 3, LENGTH])


def random_step(rng):
    def buffer():
        return rng.choice(BUFFERS) if rng.random() < 0.25 else random_place(rng)

    number = rng.choice(NUMBERS) if rng.random() < 0.4 else rng.randrange(-999, 999)
    return rng.choice(["mix"] * 5 + ["add", "empty", "copy", "fill"]), buffer(), buffer(), number


def work(kit, step, resolve):
    """The name of a stream's method, and its arguments."""
    kind, target, source, number = step[0], *map(resolve, step[1:])
    if kind == "mix":  # an item at a time, so that overlapping ranges have one answer
        return "launch", (kit["mix"], target, source, number, LENGTH), {"grid": 1, "block": 1}
    if kind in ("add", "empty"):
        geometry = {"grid": int(kind == "add"), "block": LENGTH}
        return "launch", (kit["add"], target, number, LENGTH), geometry
    return kind, (target, source if kind == "copy" else number), {}


def resolver(memory, values):
    def resolve(item):
        if isinstance(item, str):
            return hs.placeholder(item) if values is None else resolve(values[item])
        return memory[item[0]][item[1] :][:LENGTH] if isinstance(item, tuple) else item

    return resolve


def bound(kit, method, args, options):
    if method == "launch":
        return args[0].bind(*args[1:], **options)
    return getattr(kit.device, f"bind_{method}")(*args)


@pytest.mark.parametrize("seed", range(16))
async def test_random_replays_match_their_steps_made_one_by_one(kit, seed):
    rng, device = random.Random(seed), kit.device
    steps = [random_step(rng) for _ in range(rng.choice([3, 10, 30]))]
    start = np.arange(6 * LENGTH, dtype=np.int32).reshape(3, -1)
    ours, theirs = [[await device.upload(row) for row in start] for _ in range(2)]
    graph = device.graph(bound(kit, *work(kit, step, resolver(ours, None))) for step in steps)
    async with device.open_stream() as one, device.open_stream() as two:
        for held in (True, False, True):
            gate = await kit.hold(one) if held else None
            for _ in range(4):
                values = {name: rng.randrange(-3, 3) for name in NUMBERS}
                values |= {name: random_place(rng) for name in BUFFERS}
                given = {name: resolver(ours, values)(name) for name in graph.placeholders}
                await rng.choice([one, one, two]).launch(graph.bind(**given))
                for step in steps:
                    method, args, options = work(kit, step, resolver(theirs, values))
                    await getattr(two, method)(*args, **options)
            if gate:
                gate.open()
            for mine, expected in zip(ours, theirs, strict=True):
                assert list(await mine.download()) == list(await expected.download())


async def test_a_placeholder_buffer_is_ordered_and_kept(kit):
    out, source = await kit.ints(), await kit.ints()
    graph = kit.device.graph([kit["mix"].bind(out, p, n, 1, **ONE)] * 2)
    async with kit.device.open_stream() as held, kit.device.open_stream() as free:
        gate = await kit.hold(held)
        await kit.store(held, source, 5)
        await free.launch(graph.bind(p=source, n=1))
        await kit.store(held, source, 9)
        del source, graph
        gc.collect()
        gate.open()
    assert await out.download() == [6 * 31 + 6]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.int64, "i4,i4,i4"])
async def test_bound_copies_and_fills_alone_and_in_a_graph(kit, dtype):
    device, value = kit.device, (1, 2, 3) if isinstance(dtype, str) else 77
    expected = np.frombuffer(np.random.default_rng(0).bytes(5003 * 12), dtype, 5003).copy()
    buffer, host = await device.upload(expected), device.empty(5003, dtype, "host")
    steps = [
        device.bind_fill(buffer[1:1000], value),
        device.bind_copy(buffer[3:], buffer[:-3]),
        device.bind_copy(buffer[:0], buffer[:0]),
        device.bind_copy(host, buffer),
    ]
    assert steps[3].writes == (host,) and steps[3].kernel is None
    async with device.open_stream() as stream:
        for launches in (steps, [device.graph(steps)] * 2):
            for launch in launches:
                await stream.run(launch)
    for _ in range(3):
        expected[1:1000] = value
        expected[3:] = expected[:-3].copy()
    assert np.asarray(host).tobytes() == expected.tobytes()


async def test_a_traced_replay_has_its_values(kit, tmp_path):
    out = await kit.ints()
    replay = kit.device.graph([kit["add"].bind(p, n, 1, **ONE)] * 3).bind(p=out, n=4)
    with kit.device.trace(tmp_path / "trace.json"):
        async with kit.device.open_stream() as stream:
            await stream.launch(replay)
    assert await out.download() == [12]


async def test_an_external_call_takes_its_turn_in_each_replay(kit):
    out, calls = await kit.ints(), []
    add = kit["add"].bind(out, n, 1, **ONE)
    graph = kit.device.graph([add, add, kit.device.external(calls.append, reads=[out]), add])
    async with kit.device.open_stream() as stream:
        for value in range(4):
            await stream.run(graph.bind(n=value))
    assert len(calls) == 4
    assert await out.download() == [18]


async def test_tensors_as_fixed_arguments_and_as_values(cpu):
    torch = pytest.importorskip("torch")
    x, y, z = (torch.zeros(1, dtype=torch.int32) for _ in range(3))
    steps = [cpu.device.bind_fill(x, 3), cpu["mix"].bind(p, x, n, 1, **ONE)]
    graph = cpu.device.graph([*steps, cpu.device.bind_copy(z, p)])
    async with cpu.device.open_stream() as stream:
        await stream.launch(graph.bind(p=y, n=4))
        assert [x.item(), y.item(), z.item()] == [3, 7, 7]


async def test_refusals(kit):
    device, out = kit.device, await kit.ints()
    add = kit["add"].bind(p, n, 1, **ONE)
    graph = device.graph([add, add])
    assert graph.placeholders == ("p", "n") and not graph.bind(p=out, n=1).placeholders
    floats, filling = device.zeros(1, np.float32), device.graph([device.bind_fill(out, n)])
    async with device.open_stream() as stream:
        for refused, message in [
            (lambda: stream.launch_nowait(graph), r"unbound placeholders.*bind\(p=\.\.\., n="),
            (lambda: stream.launch_nowait(add), "put it in a graph"),
            (lambda: graph.bind(p=out), "takes p, n, but got p"),
            (lambda: graph.bind(p=out, n=1, m=2), "but got p, n, m"),
            (lambda: graph.bind(p=out, n=1).bind(p=out, n=1), "takes no values"),
            (lambda: graph.bind(p=out, n=2**31), "n=: add, parameter 2.*out of range"),
            (lambda: graph.bind(p=out, n=out), "n=: .*expected an integer"),
            (lambda: graph.bind(p=floats, n=1), "p=: .*expected a int32 buffer"),
            (lambda: filling.bind(n=0.5), "n=: cannot fill"),
            (lambda: kit["add"].bind(p, 0.5, 1, **ONE), "expected an integer"),
            (lambda: device.bind_copy(out, floats), "cannot copy float32"),
            (lambda: device.bind_copy(p, np.zeros(1)), "upload it first"),
            (lambda: hs.placeholder("two words"), "identifier"),
        ]:
            with pytest.raises(hs.ArgumentError, match=message):
                refused()
    assert await out.download() == [0]


@pytest.mark.parametrize("storage", ["", "static"])
async def test_a_write_to_a_placeholder_is_known_beside_globals(kit, storage):
    source = "__device__ int a, b; __global__ void k(int* x, int* y) { *x = ++a, *y = ++b; }"
    kernel = (await kit.device.compile(f"{storage} {source}"))["k"]
    graph = kit.device.graph([kernel.bind(*map(hs.placeholder, "xy"), **ONE)] * 2)
    async with kit.device.open_stream() as stream:
        for replay, name in enumerate("xy", 1):
            buffers, gate = {each: await kit.ints() for each in "xy"}, await kit.hold(stream)
            await stream.launch(graph.bind(**buffers))
            async with kit.device.open_stream() as other:
                await other.copy(seen := await kit.ints(), buffers[name])
                gate.open()
            assert await seen.download() == [2 * replay]


async def test_a_launch_with_a_placeholder_reads_its_other_arguments_once(device):
    source = (
        "struct P { int layer; }; __global__ void k(int* out, P p, int n) { out[p.layer] = n; }"
    )
    kernel, out = (await device.compile(source))["k"], device.zeros(3, np.int32)
    parameters, steps = np.zeros(1, [("layer", "i4")])[0], []
    for layer in range(3):
        parameters["layer"] = layer
        steps += [kernel.bind(out, parameters, hs.placeholder("n"), **ONE)]
        steps += [device.external(lambda _: None)]
    async with device.open_stream() as stream:
        await stream.run(device.graph(steps).bind(n=7))
    assert list(await out.download()) == [7, 7, 7]
