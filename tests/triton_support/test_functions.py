"""`hs.triton`: Triton functions that are specialised, compiled and tuned as they are launched."""

import os
import threading
from functools import partial

import anyio
import numpy as np
import pytest
import trio
import trio.testing

import hsastream as hs
from hsastream.interop.foreign import ForeignStreams
from hsastream.native._launch import unwrap
from hsastream.triton_support.ir import find_effects
from tests import loops
from tests.kit import until

if os.environ.get("CI") != "true":
    pytest.importorskip("triton", reason="Triton is not installed")

import triton
import triton.language as tl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:triton")
STEP = tl.constexpr(1)


def axpy(x, y, n, scale=2, BLOCK: tl.constexpr = 64):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(y + index, index < n)
    total += 1 if x is None else scale * tl.load(x + index, index < n)
    tl.store(y + index, total, index < n)


def put(out, value):
    tl.store(out, value)


def put_constant(out, VALUE: tl.constexpr, offset):
    tl.store(out + offset, VALUE)


def put_global(out):
    tl.store(out, STEP)


def hold(flag):
    while tl.load(flag, volatile=True) == 0:
        pass


def count(total, state, n, ROUNDS: tl.constexpr):
    """It takes as long as ROUNDS says, and traps unless its outputs start as the tuner promises."""
    tl.static_assert(ROUNDS > 0)
    tl.device_assert((tl.load(total) == 0) | (tl.load(total) == 100), "total was not reset")
    tl.device_assert(tl.load(state) % 10 == 0, "state was not restored")
    tl.debug_barrier()
    for _ in range(ROUNDS):
        tl.atomic_add(total + 1, 0)
    tl.atomic_add(total, n)
    tl.atomic_add(state, 1)


def flows(read, looped, swapped, chosen, atomic, as_integer, waited, unused, n):
    lanes = tl.arange(0, 16)
    source, target, other = read + lanes, looped + lanes, swapped + lanes
    total = tl.zeros((16,), tl.int64)
    for _ in range(n):
        total += tl.load(source)
        tl.store(target, total)
        source, target, other = source + 16, other, target
    if n > 3:
        place = chosen
        tl.atomic_add(atomic, 1)
    else:
        place = looped
    tl.store(place, tl.sum(total, 0) + as_integer.to(tl.int64))
    while tl.load(read) < n:
        waited += 1
        read += 1
    tl.store(waited, tl.load(read))


def through_table(table, BLOCK: tl.constexpr):
    tl.store(tl.load(table).to(tl.pointer_type(tl.int32)), BLOCK)


def blocks(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def tuned_count(rounds=(2000, 0, 1, 1000), **options):
    configs = [triton.Config({"ROUNDS": each}, num_warps=1) for each in rounds]
    tune = triton.autotune(
        configs, ["n"], reset_to_zero=["total"], restore_value=["state"], **options
    )
    return tune(triton.jit(count, debug=True))


def tuned_axpy():
    configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
    return triton.autotune(configs, ["n"])(triton.jit(axpy))


class Compiler:
    """Records each compilation, and holds it while `gate` is shut."""

    def __init__(self):
        self.calls, self.gate, self.entered = [], threading.Event(), threading.Event()
        self.gate.set()
        self._compile = triton.compile

    def __call__(self, source, **options):
        assert threading.current_thread() is not threading.main_thread()
        self.calls.append(source)
        self.entered.set()
        self.gate.wait()
        return self._compile(source, **options)


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(triton, "compile", recorder := Compiler())
    yield recorder
    recorder.gate.set()


async def test_it_is_specialised_as_triton_would(device, compiler):
    function, values = triton.jit(axpy), np.arange(200)
    cases = [  # the dtype, where the buffers start, n, and whether that takes a new variant
        *[(np.float32, 0, 32, True), (np.float32, 4, 160, False), (np.float32, 0, 33, True)],
        *[(np.float32, 0, np.int64(99), False), (np.float32, 0, 1, True)],
        *[(np.float32, 1, 32, True), (np.int16, 0, 32, True), (np.float32, 0, 48, False)],
    ]
    async with device.open_stream() as stream:
        for dtype, start, n, new in cases * 2:
            x, y = await device.upload(values.astype(dtype)), device.zeros(200, dtype)
            before = len(compiler.calls)
            await stream.launch(hs.triton(function), x[start:], y[start:], n, grid=blocks)
            wanted = (values >= start) & (values < start + n)
            np.testing.assert_array_equal(await y.download(), 2 * values * wanted)
            assert len(compiler.calls) - before == (new and before < 5)
        for _ in range(3):
            await stream.launch(hs.triton(function), None, y, 4, grid=(1, 1))
        assert (await y.download())[:5].tolist() == [3, 5, 7, 9, 8]


async def test_each_number_keeps_its_value(device):
    kernel, out = hs.triton(triton.jit(put)), device.zeros(1, np.int64)
    async with device.open_stream() as stream:
        for value in [5, 1, True, False, -16, 2**31 - 1, 2**31, -(2**31) - 1, 2**63 + 5, 7.0] * 3:
            await stream.launch(kernel, out, value, grid=1)
            assert int((await out.download())[0]) % 2**64 == int(value) % 2**64


async def test_do_not_specialize_is_honoured(device, compiler):
    kernel = hs.triton(triton.jit(put, do_not_specialize=["value"]))
    out = device.zeros(1, np.int32)
    async with device.open_stream() as stream:
        for value in (1, 16, 17):
            await stream.launch(kernel, out, value, grid=1)
            assert await out.download() == value
    assert len(compiler.calls) == 1


async def test_constants_go_by_position_or_by_name(device):
    function, out = triton.jit(put_constant), device.zeros(4, np.int32)
    async with device.open_stream() as stream:
        for value in (3, 4, 3, 4, 3):
            await stream.launch(hs.triton(function), out, value, 0, grid=1)
            await stream.launch(hs.triton(function, VALUE=value + 1), out, 2, grid=1)
            kernel = hs.triton(function, offset=3, num_warps=2, num_stages=1)
            await stream.launch(kernel, out, value + 2, grid=1, block=2 * device.limits.warp_size)
            assert (await out.download()).tolist() == [value, 0, value + 1, value + 2]


async def test_heuristics_see_each_launch(device):
    function = triton.heuristics({"VALUE": lambda args: args["out"].size})(triton.jit(put_constant))
    async with device.open_stream() as stream:
        for size in (3, 5, 3, 5):
            out = device.zeros(size, np.int32)
            await stream.launch(hs.triton(function), out, 2, grid=1)
            assert (await out.download())[2] == size


@loops.each
async def test_many_tasks_share_a_compilation_that_outlives_the_first(device, compiler):
    kernel, out = hs.triton(triton.jit(put_constant), VALUE=7), device.zeros(8, np.int32)
    compiler.gate.clear()
    async with device.open_stream() as stream:
        launch = partial(stream.launch, kernel, out, grid=1)
        with pytest.raises(hs.WouldBlock):
            stream.launch_nowait(kernel, out, 2, grid=1)
        async with loops.task_group() as others:
            async with loops.task_group() as first:
                first.start_soon(launch, 2)
                await anyio.to_thread.run_sync(compiler.entered.wait)
                for offset in (3, 4, 5):
                    others.start_soon(launch, offset)
                await anyio.wait_all_tasks_blocked()
                first.cancel()
            await anyio.wait_all_tasks_blocked()
            compiler.gate.set()
        stream.launch_nowait(kernel, out, 7, grid=1)
    assert (await out.download()).tolist() == [0, 0, 0, 7, 7, 7, 0, 7]
    assert len(compiler.calls) == 1


async def test_an_autotuner_runs_once_for_each_key_and_changes_nothing(device, compiler):
    pruned = []

    def prune(configs, named, **constants):
        pruned.append(named["n"])
        return configs[:3]

    function = tuned_count(prune_configs_by={"early_config_prune": prune})

    async def launch(n):
        total, state = await device.upload(np.int32([100, 0])), await device.upload(np.int32([10]))
        async with device.open_stream() as stream:
            await stream.launch(hs.triton(function), total, state, n, grid=1)
        assert [*await total.download(), *await state.download()] == [100 + n, 0, 11]

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(launch, 5)
    for n in (5, 5, 6, 6):
        await launch(n)
    assert pruned == [5, 6]
    assert function.best_config.kwargs == {"ROUNDS": 1}
    assert {source.constants[3,] for source in compiler.calls} == {2000, 0, 1}


async def test_an_autotuners_choice_is_kept_on_disk(device, compiler, tunings):
    async def compiles(function, n=5):
        """A new function object knows as little as a new process."""
        total, state = await device.upload(np.int32([100, 0])), await device.upload(np.int32([10]))
        compiler.calls.clear()
        async with device.open_stream() as stream:
            await stream.launch(hs.triton(function), total, state, n, grid=1)
        assert function.best_config.kwargs == {"ROUNDS": 1}
        assert [*await total.download(), *await state.download()] == [100 + n, 0, 11]
        return len(compiler.calls)

    assert [await compiles(tuned_count((2000, 1))) for _ in range(2)] == [2, 1]
    assert await compiles(tuned_count((2000, 1)), n=6) == 2
    assert await compiles(tuned_count((1, 2000))) == 2
    edited = tuned_count((2000, 1))
    edited.fn._unsafe_update_src(edited.fn.src.replace("was not", "was never"))
    assert await compiles(edited) == 2
    for entry in tunings.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1] + b"\x07")
    assert [await compiles(tuned_count((2000, 1))) for _ in range(2)] == [2, 1]


@pytest.mark.parametrize("memory", ["host", "unordered"])
@pytest.mark.parametrize("condition", ["signal", "future"])
async def test_no_trial_reads_what_after_still_holds_back(device, memory, condition):
    function, ready = tuned_count((0, 2000, 1)), device.signal()
    total, done = device.zeros(2, np.int32), device.signal()
    if memory == "host":
        state = given = device.zeros(1, np.int32, "host")
        view = np.asarray(state)
        producer = device.external(lambda _: view.fill(10))
    else:
        given = hs.unordered(state := device.zeros(1, np.int32))
        producer = await hs.triton(triton.jit(put)).bind(device, given, 10, grid=1)
    async with device.open_stream() as stream, device.open_stream() as other:
        await (await stream.fill(state, 1))  # on which the kernel would trap
        future = await other.launch(producer, after=ready, signal=done)
        after = iter([done if condition == "signal" else future])
        await stream.launch(hs.triton(function), total, given, 5, grid=1, after=after)
        ready.set(0)
        assert [*await total.download(), *await state.download()] == [5, 0, 11]
        assert not hasattr(function, "best_config")

        await stream.fill(total, 0)
        await stream.fill(state, 20)
        await stream.launch(hs.triton(function), total, given, 5, grid=1, after=[done, future])
    assert function.best_config.kwargs == {"ROUNDS": 1}


async def test_tuning_never_waits_for_a_signal(device):
    function, go = tuned_count((2000, 1)), device.signal()
    total, state = device.zeros(2, np.int32), device.zeros(1, np.int32)
    async with device.open_stream() as stream, device.open_stream() as other:
        await other.launch(hs.triton(triton.jit(put)), total, 100, grid=1, after=go)
        await other.fill(state, 10)
        for _ in range(2):
            await stream.launch(hs.triton(function), total, state, 0, grid=1)
            await stream.fill(state, 20)
        go.set(0)
        assert not hasattr(function, "best_config")
        await stream.launch(hs.triton(function), total, state, 0, grid=1)
    assert function.best_config.kwargs == {"ROUNDS": 1}
    assert [*await total.download(), *await state.download()] == [100, 0, 21]


@pytest.mark.parametrize("where", ["the stream", "another stream", "another device"])
async def test_trials_follow_the_work_that_writes_host_memory_unseen(backend, device, where):
    function, total = tuned_count((2000, 1)), device.zeros(2, np.int32)
    view = np.asarray(state := device.zeros(1, np.int32, "host"))
    view.fill(1)  # on which the kernel would trap

    async def produce():
        try:
            await until(lambda: unwrap(future).listeners)
            view.fill(10)
        finally:
            np.asarray(flag).fill(1)

    async with hs.open_device(backend) as second, device.open_stream() as stream:
        owner = second if where == "another device" else device
        async with owner.open_stream() as other, trio.open_nursery() as nursery:
            holder, flag = stream if where == "the stream" else other, owner.zeros(1, "i4", "host")
            future = await holder.launch(hs.triton(triton.jit(hold)), flag, grid=1)
            nursery.start_soon(produce)
            after = None if holder is stream else future
            await stream.launch(hs.triton(function), total, state, 5, grid=1, after=after)
    assert function.best_config.kwargs == {"ROUNDS": 1}
    assert [*await total.download(), *await state.download()] == [5, 0, 11]


async def test_after_does_not_put_off_the_tuning_of_plain_buffers(device):
    function, go = tuned_count((2000, 1)), device.signal()
    total, state = device.zeros(2, np.int32), device.zeros(1, np.int32)
    async with device.open_stream() as stream:
        await stream.launch(hs.triton(function), total, state, 5, grid=1, after=go)
        go.set(0)
    assert function.best_config.kwargs == {"ROUNDS": 1}


@loops.each
async def test_cancelled_tuning_changes_nothing(device):
    kernel, x = hs.triton(tuned_axpy()), await device.upload(np.ones(100, np.float32))
    y, calls = device.zeros(100, np.float32), []

    def cancelling(meta):
        calls.append(meta)
        if len(calls) == 4:  # each config has been checked, and one has been tried
            scope.cancel()
        return blocks(meta)

    async with device.open_stream() as stream:
        async with loops.cancel_scope() as scope:
            await stream.launch(kernel, x, y, 100, grid=cancelling)
        assert scope.cancelled_caught
        assert not (await y.download()).any()
        await stream.launch(kernel, x, y, 100, grid=blocks)
    assert (await y.download() == 2).all()


async def test_what_cannot_be_tuned_is_refused(device):
    out = device.zeros(2, np.int32)
    with pytest.raises(hs.CompileError, match="static_assert"):
        await hs.triton(tuned_count((0, -1))).bind(device, out, out, 5, grid=1)
    configs = [triton.Config({"BLOCK": size}) for size in (3, 4)]
    function = triton.autotune(configs, [])(triton.jit(through_table))
    table = await device.upload(np.int64([out.address]))
    with pytest.raises(hs.ArgumentError, match="would change your data"):
        await hs.triton(function).bind(device, table, grid=1, uses=[out])
    with pytest.raises(hs.ArgumentError, match="autotuner sets BLOCK"):
        hs.triton(function, BLOCK=3)
    assert not (await out.download()).any()


async def test_a_pointer_is_written_unless_it_is_only_loaded_from(device):
    buffers = [device.zeros(64, np.int64) for _ in range(8)]
    bound = await hs.triton(triton.jit(flows)).bind(device, *buffers, 5, grid=1)
    assert bound.writes == tuple(buffers[1:7])


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("%v = tt.load %p : !tt.ptr<f32>", (False,)),
        ('"tt.unheard_of"(%p) : (!tt.ptr<f32>) -> ()', (True,)),
        ("%q = tt.addptr %p, %p : i32\ntt.call @other(%q) : (!tt.ptr<f32>) -> ()", (True,)),
        ("cf.br ^bb1(%p : !tt.ptr<f32>)\n^bb1(%q: !tt.ptr<f32>):", (True,)),
        ("%v = tt.load %undefined : !tt.ptr<f32>", None),
        ("}", None),
    ],
)
def test_ir_that_is_not_understood_is_never_read_only(body, written):
    effects = find_effects(f"module {{\ntt.func public @k(%p: !tt.ptr<f32>) {{\n{body}\n}}\n}}")
    assert (effects and effects.written) == written


async def test_a_graph_replays_with_placeholders(device):
    x, y = await device.upload(np.ones(64, np.float32)), device.zeros(64, np.float32)
    kernel, args = hs.triton(tuned_axpy()), (x, hs.placeholder("y"), hs.placeholder("n"))
    with pytest.raises(hs.ArgumentError, match="examples="):
        await kernel.bind(device, *args, grid=1)
    graph = device.graph([await kernel.bind(device, *args, grid=1, examples={"y": y, "n": 16})])
    other = device.zeros(64, np.float32)
    async with device.open_stream() as stream:
        for n in (1, 3):
            await stream.launch(graph.bind(y=other, n=n))
    assert (await other.download())[:4].tolist() == [4, 2, 2, 0]
    assert not (await y.download()).any()


async def test_no_heuristic_or_grid_can_ask_about_a_placeholder(device):
    y, function = device.zeros(64, np.float32), triton.jit(axpy)

    async def bind(function, grid=1):
        n = hs.placeholder("n")
        return await hs.triton(function).bind(device, None, y, n, grid=grid, examples={"n": 16})

    def scaled(heuristic):
        return triton.heuristics({"scale": heuristic})(function)

    for ask in [
        lambda a: a["n"] == 0,
        lambda a: 1 if a["n"] else 2,
        lambda a: a["n"] in {0, 1},
        lambda a: isinstance(a["n"], int),
        lambda a: triton.cdiv(a["n"], 64),
    ]:
        tuned = triton.autotune([triton.Config({"BLOCK": 64})], [])(scaled(ask))
        for args in [(scaled(ask),), (tuned,), (function, ask)]:
            with pytest.raises(hs.ArgumentError, match="cannot use <Placeholder n>"):
                await bind(*args)
    graph = device.graph([await bind(scaled(lambda a: a["n"]), lambda a: int(a["n"] is not None))])
    async with device.open_stream() as stream:
        await stream.launch(graph.bind(n=2))
    assert (await y.download())[:3].tolist() == [1, 1, 0]


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
async def test_tensors_are_arguments(device, compiler):
    torch = pytest.importorskip("torch")
    kernel, x = hs.triton(tuned_axpy()), torch.arange(104.0, device="cuda")
    async with device.open_stream() as stream:
        for start in (0, 1, 0, 1, 0):
            y = torch.ones(100, device="cuda")
            await stream.launch(kernel, x[start:], y, 100, grid=blocks)
            assert torch.equal(y, 1 + 2 * x[start : start + 100])
        buffers = [device.zeros(100, np.float32) for _ in range(2)]
        await stream.launch(kernel, *buffers, 100, grid=blocks)
        await stream.launch(kernel, x[::2], y=y, n=100, grid=blocks)
        assert torch.equal(y, 1 + 4 * x[:100])
        with torch.cuda.stream(torch.cuda.Stream()):
            for n in (100, 99):  # the second has to be tuned
                y = torch.ones(100, device="cuda")
                await stream.launch(kernel, hs.strided(x), y, n, grid=blocks)
                assert torch.equal(y[:n], 1 + 2 * x[:n])
    assert len(compiler.calls) == 3


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
async def test_a_first_launch_follows_the_stream_that_was_current_at_the_call(
    device, compiler, monkeypatch
):
    torch, waited = pytest.importorskip("torch"), []
    wait = ForeignStreams.wait_on_host
    monkeypatch.setattr(
        ForeignStreams, "wait_on_host", lambda own, on: waited.extend(on.shown) or wait(own, on)
    )
    side, kernel = torch.cuda.Stream(), hs.triton(triton.jit(axpy))
    compiler.gate.clear()
    async with device.open_stream() as stream, trio.open_nursery() as nursery:
        with torch.cuda.stream(side):
            y = torch.ones(64, device="cuda")
            nursery.start_soon(partial(stream.launch, kernel, None, y, 64, grid=1))
            await anyio.to_thread.run_sync(compiler.entered.wait)
        compiler.gate.set()
    assert waited == [side.cuda_stream]
    assert y.tolist() == [2] * 64


async def test_bad_arguments_are_refused(device):
    function, out = triton.jit(put_constant), device.zeros(4, np.int32)
    refusals = {
        "parameter offset: it was given no value": (out, 1),
        r"takes 3 arguments \(out, VALUE, offset\), but got 4": (out, 1, 2, 3),
        "parameter out: .* upload it first": (np.zeros(4), 1, 2),
        "no pointer to complex64": (out.view(np.complex64), 1, 2),
        "hashable constant, not a list": (out, [1], 2),
        "hashable constant, not a int32 buffer": (out, out, 2),
        "does not fit in 64 bits": (out, 1, 2**64),
        "offset: expected a buffer, .* but got a list": (out, 1, (2, [3])),
    }
    async with device.open_stream() as stream:
        for message, args in refusals.items():
            with pytest.raises(hs.ArgumentError, match=message):
                await stream.launch(hs.triton(function), *args, grid=1)
        with pytest.raises(hs.ArgumentError, match="no parameter or option named num_wraps"):
            await stream.launch(hs.triton(function, num_wraps=2), out, 1, 2, grid=1)
        with pytest.raises(hs.CompileError, match="put_constant"):
            await stream.launch(hs.triton(function), 5, 1, 2, grid=1)
    with pytest.raises(hs.ArgumentError, match=r"@triton\.jit function, but got a function"):
        hs.triton(put)
    with pytest.raises(hs.ArgumentError, match="go to the launch"):
        hs.triton(function, out=out)
    with pytest.raises(hs.ArgumentError, match="device first"):
        await hs.triton(function).bind(out, 1, 2, grid=1)


async def test_a_changed_global_is_refused(device, monkeypatch):
    kernel, out = hs.triton(triton.jit(put_global)), device.zeros(1, np.int32)
    async with device.open_stream() as stream:
        for _ in range(2):
            await stream.launch(kernel, out, grid=1)
        monkeypatch.setitem(globals(), "STEP", tl.constexpr(2))
        with pytest.raises(hs.CompileError, match="STEP has changed"):
            await stream.launch(kernel, out, grid=1)


async def test_the_cpu_is_refused():
    async with hs.open_device("cpu") as device, device.open_stream() as stream:
        with pytest.raises(hs.LoadError, match="not for the cpu device"):
            await stream.launch(hs.triton(triton.jit(put)), device.zeros(1, np.int32), 2, grid=1)
