"""PyTorch's tensors as arguments, on the CPU and on an NVIDIA GPU."""

import gc
import importlib
import random
import weakref

import anyio
import ml_dtypes
import numpy as np
import pytest
import trio
import trio.testing

import hsastream as hs
from hsastream.interop.foreign import ForeignStreams
from hsastream.native._launch import unwrap
from tests import loops
from tests.conftest import require
from tests.kit import ONE
from tests.optional import need

COLUMN = """extern "C" __global__ void column(int* out, int stride, int n) {
    for (int i = 0; i < n; i++) out[i * stride] = i + 1;
}"""


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    return require(request.param)


@pytest.fixture
def torch(backend):
    need("torch")
    torch = importlib.import_module("torch")
    with torch.device(backend):
        ints = torch.zeros(4, dtype=torch.int32)
        (ints * 31 + ints).add_(1).fill_(2).tolist()  # a first use may wait for every kernel
    return torch


@pytest.fixture
def ints(torch, backend):
    return lambda *shape: torch.zeros(shape, dtype=torch.int32, device=backend)


async def add(kit, stream, tensor, value, **options):
    n = tensor.numel()
    return await stream.launch(kit["add"], tensor, value, n, grid=hs.cover(n), **options)


async def test_a_launch_is_between_two_operations(kit, torch, backend):
    x = torch.arange(1000.0, device=backend, requires_grad=True)
    y = torch.nn.Parameter(torch.ones(1000, device=backend))
    async with kit.device.open_stream() as stream:
        await stream.launch(kit["saxpy"], 2.0, x * 3, y, 1000, grid=hs.cover(1000))
        assert (y + 1).tolist() == [6.0 * i + 2 for i in range(1000)]


async def test_bound_launches_uses_copies_and_fills(kit, ints):
    device, a, b, buffer = kit.device, ints(6), ints(2, 3), await kit.ints(6)
    bound = kit["add"].bind(a, 2, 6, grid=1, block=6)
    async with device.open_stream() as stream:
        await stream.fill(a[1:], 5)
        a += 1
        await stream.launch(bound)
        await stream.launch(kit["nothing"], uses=a, **ONE)
        await stream.copy(b, a)
        assert b.tolist() == [[3, 8, 8], [8, 8, 8]]
        await stream.copy(buffer, b * 2)
        await stream.copy(a, np.arange(6, dtype=np.int32))
        assert a.tolist() == list(range(6))
        array = np.zeros(6, np.int32)
        await stream.copy(buffer[:1], a[5:] + 1)
        await stream.copy(array, buffer)
    assert array.tolist() == [6] + [16] * 5


async def test_a_host_tensor_is_copied_as_an_array_is(kit, torch):
    host, buffer = torch.arange(6, dtype=torch.int32).reshape(2, 3), await kit.ints(6)
    async with kit.device.open_stream() as stream:
        await stream.copy(buffer, host.T)
        await stream.copy(host, buffer)
        assert host.tolist() == [[0, 3, 1], [4, 2, 5]]


async def test_tensors_are_checked_like_buffers(kit, torch, backend, ints):
    refused = {
        "expected a int32 buffer": torch.zeros(4, device=backend),
        "C-contiguous.*hs.strided": ints(4, 4).T,
        "cannot be shared": ints(4).to_sparse(),
        "conjugated": torch.zeros(4, dtype=torch.complex64, device=backend).conj(),
        "upload it first": np.zeros(4, np.int32),
    }
    if backend == "cuda":
        refused["move it there"] = torch.zeros(4, dtype=torch.int32)
    async with kit.device.open_stream() as stream:
        for words, tensor in refused.items():
            with pytest.raises(hs.ArgumentError, match=f"add, parameter 1.*{words}"):
                await stream.launch(kit["add"], tensor, 1, 4, **ONE)
        assert stream.statistics() == hs.StreamStatistics(0, 0)


async def test_a_strided_tensor(device, ints):
    column, square = (await device.compile(COLUMN))["column"], ints(3, 3)
    async with device.open_stream() as stream:
        await stream.launch(column, hs.strided(square[:, 1]), 3, 3, **ONE)
        assert square.tolist() == [[0, 1, 0], [0, 2, 0], [0, 3, 0]]
    with pytest.raises(hs.ArgumentError, match="another library's tensor"):
        hs.strided([0, 0, 0])


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "bfloat16"])
async def test_small_floats_cross_both_ways(device, torch, backend, name):
    values = [0.5, -2.0, 3.0]
    tensor = torch.tensor(values).to(getattr(torch, name)).to(backend)
    array = await (await device.from_dlpack(tensor)).download()
    assert (array.dtype, array.astype(float).tolist()) == (getattr(ml_dtypes, name), values)
    back = torch.from_dlpack(await device.upload(array))
    assert (back.dtype, back.cpu().float().tolist()) == (tensor.dtype, values)


@loops.each
async def test_a_cancelled_launch_queued_nothing(kit, ints):
    tensor, go = ints(4), kit.device.signal(1)
    async with kit.device.open_stream() as stream:
        async with loops.cancel_scope(0.01) as scope:
            await add(kit, stream, tensor, 1, after=go)
        go.set(0)
    assert scope.cancelled_caught and tensor.tolist() == [0] * 4


async def test_a_tensor_is_let_go_when_its_work_has_finished(kit, ints):
    async with kit.device.open_stream() as stream:
        tensor = ints(4)
        alive = weakref.ref(tensor)
        await add(kit, stream, tensor, 1)
        del tensor
    gc.collect()
    assert alive() is None


async def test_a_tensor_on_our_memory_is_ordered_with_its_buffer(kit, torch):
    buffer, go = await kit.ints(4), kit.device.signal(1)
    tensor = torch.from_dlpack(buffer)
    async with kit.device.open_stream() as first, kit.device.open_stream() as second:
        await kit.store(first, buffer, 7, after=go)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(add, kit, second, tensor[1:], 1)
            await trio.testing.wait_all_tasks_blocked()
            go.set(0)
        assert tensor.tolist() == [7, 8, 8, 8]


async def test_a_failed_call_on_a_tensor_is_raised_at_once_and_then_forgotten(kit, ints):
    tensor = ints(4)
    async with kit.device.open_stream() as stream:
        with pytest.raises(ZeroDivisionError):
            await stream.launch(kit.device.external(lambda native: 1 / 0, writes=[tensor]))
        await stream.wait_idle()
        tensor.fill_(2)
        buffer = await kit.ints(4)
        await stream.copy(array := np.zeros(4, np.int32), tensor)
        await stream.copy(buffer, tensor)
    assert list(array) == [2] * 4
    assert list(await buffer.download()) == [2] * 4


@loops.each
async def test_the_stream_is_noted_before_another_task_runs(kit, ints, monkeypatch):
    foreign, tensor, turns, seen = unwrap(kit.device).part(ForeignStreams), ints(4), [], []
    current = foreign.current
    monkeypatch.setattr(foreign, "current", lambda each: seen.append(len(turns)) or current(each))

    async def other():
        while True:
            turns.append(None)
            await anyio.lowlevel.checkpoint()

    async with kit.device.open_stream() as stream, loops.task_group() as nursery:
        nursery.start_soon(other)
        for work in (
            lambda: add(kit, stream, tensor, 1),
            lambda: stream.fill(tensor, 1),
            lambda: stream.copy(tensor, np.ones(4, np.int32)),
        ):
            for ahead in range(60, 66):  # one of these makes it the call that yields
                await stream.wait_idle()
                for _ in range(ahead):
                    await stream.launch(kit["nothing"], **ONE)
                seen.clear()
                before = len(turns)
                await work()
                # A kernel that starts at once asks for the stream from C, and has not yielded.
                assert (seen or [len(turns)]) == [before]
        nursery.cancel()


async def test_a_spoiled_import_stays_spoiled_for_work_on_tensors(kit, ints):
    imported = await kit.device.from_dlpack(ints(4))
    async with kit.device.open_stream() as stream:
        with pytest.raises(ZeroDivisionError):
            await stream.run(kit.device.external(lambda native: 1 / 0, writes=[imported]))
        with pytest.raises(ZeroDivisionError):
            await stream.run(kit.device.bind_copy(ints(4), imported))


async def test_a_bound_launch_keeps_the_memory_that_it_was_given(kit, torch, ints):
    tensor = ints(4)
    storage = weakref.ref(tensor.untyped_storage())
    bound = kit["add"].bind(tensor, 1, 4, grid=1, block=4)
    tensor.data = ints(4)
    assert storage() is not None
    del bound
    assert storage() is None


async def test_a_call_that_runs_later_has_the_modes_of_its_launch(device, torch):
    modes, go = [], device.signal(1)
    async with device.open_stream() as stream:
        with torch.no_grad():
            call = device.external(lambda native: modes.append(torch.is_grad_enabled()))
            await stream.launch(call, after=go)
        go.set(0)
    assert modes == [False]


async def test_a_matrix_product_between_two_kernels(kit, torch, backend):
    device, weights = kit.device, torch.full((8, 8), 2.0, device=backend)
    ones = await device.upload(np.ones((8, 8), np.float32))
    a, c = device.zeros((8, 8), np.float32), device.empty((8, 8), np.float32)

    def product(native):
        torch.matmul(torch.from_dlpack(a), weights, out=torch.from_dlpack(c))

    async with device.open_stream() as stream:
        for reads in ([a], [a, weights]):
            await stream.launch(kit["saxpy"], 1.0, ones, a, 64, grid=hs.cover(64))
            await stream.launch(device.external(product, reads=reads, writes=[c]))
            await stream.launch(kit["saxpy"], 1.0, ones, c, 64, grid=hs.cover(64))
    assert (await c.download() == 33).all()


@pytest.mark.parametrize("seed", range(4))
async def test_random_programs_mix_operations_and_launches(kit, torch, backend, ints, seed):
    """Each task has its own tensors and torch stream. They share our streams and one buffer."""
    device, n, on_gpu = kit.device, 1 << 10, backend == "cuda"
    streams, tally = [device.open_stream() for _ in range(3)], await kit.ints(n)
    tallies = []

    async def program(choices):
        theirs = torch.cuda.Stream() if on_gpu and choices.random() < 0.7 else None
        tensors, model = [ints(n) for _ in range(3)], [np.zeros(n, np.int32) for _ in range(3)]
        buffer, held = await kit.ints(n), np.zeros(n, np.int32)
        if on_gpu:
            torch.cuda.synchronize()
        for step in range(60):
            # The current stream belongs to the thread, so each task sets it at each turn.
            if on_gpu:
                torch.cuda.set_stream(theirs or torch.cuda.default_stream())
                torch.cuda._sleep(choices.choice([0, 0, 100_000]))
            (i, j), stream = choices.sample(range(3), 2), choices.choice(streams)
            x, y, kind = tensors[i], tensors[j], choices.randrange(8)
            if kind == 0:
                tensors[i], model[i] = x * 31 + y, model[i] * 31 + model[j]
            elif kind == 1:
                await stream.launch(kit["mix"], x, y, step, n, grid=hs.cover(n))
                model[i] = model[i] * 31 + model[j] + step
            elif kind == 2:
                await stream.launch(kit["mix"], buffer, y, step, n, grid=hs.cover(n))
                held = held * 31 + model[j] + step
            elif kind == 3:
                await stream.copy(x, buffer)
                model[i] = held.copy()
            elif kind == 4:
                call = device.external(lambda _, x=x, y=y: x.add_(y), reads=[y], writes=[x])
                await stream.launch(call)
                model[i] = model[i] + model[j]
            elif kind == 5:
                call = device.external(lambda _: torch.from_dlpack(buffer).add_(1), writes=buffer)
                await stream.launch(call)
                held = held + 1
            elif kind == 6:
                imported = await device.from_dlpack(y + 1)
                await stream.launch(kit["mix"], buffer, imported, 0, n, grid=hs.cover(n))
                held = held * 31 + model[j] + 1
            else:
                await kit.add(stream, tally, step)
                tallies.append(step)
            if choices.random() < 0.3:
                await trio.lowlevel.checkpoint()
        if on_gpu:
            torch.cuda.set_stream(theirs or torch.cuda.default_stream())
        assert [each.tolist() for each in tensors] == [each.tolist() for each in model]
        assert (await buffer.download()).tolist() == held.tolist()

    try:
        async with trio.open_nursery() as nursery:
            for task in range(3):
                nursery.start_soon(program, random.Random(f"{seed} {task}"))
    finally:
        if on_gpu:
            torch.cuda.set_stream(torch.cuda.default_stream())
    assert (await tally.download() == sum(tallies)).all()
