"""Another library's memory lives by that library's rules, whichever way a tensor comes in."""

import gc
import threading
import weakref
from functools import partial

import anyio
import numpy as np
import pytest
import structlog

import hsastream as hs
from hsastream.native._launch import unwrap
from tests import loops
from tests.interop.cancelling import cancel_when
from tests.kit import ONE, open_kit, until

torch = pytest.importorskip("torch")

FOUR = {"grid": 1, "block": 4}


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no NVIDIA GPU")
    return request.param


@pytest.fixture
async def stream(kit):
    async with kit.device.open_stream() as stream:
        with kit:
            yield stream


@pytest.fixture
def ints(backend):
    return lambda count=4, value=0: torch.full((count,), value, dtype=torch.int32, device=backend)


BOUND = ["bound", "graph", "placeholder", "bind_fill", "bind_copy", "external"]
WAYS = ["launch", "fill", "copy", "array", *BOUND]


async def writer(kit, way, x):
    """Gives a function of a stream that sets four integers of `x` to 7."""
    device, store = kit.device, kit["store"]
    sevens = await device.upload(np.full(4, 7, np.int32))
    eager = {
        "launch": lambda s: s.launch(store, x, 7, 4, **FOUR),
        "fill": lambda s: s.fill(x, 7),
        "copy": lambda s: s.copy(x, sevens),
        "array": lambda s: s.copy(x, np.full(4, 7, np.int32)),
    }
    if way in eager:
        return eager[way]
    open_step = store.bind(hs.placeholder("x"), 7, 4, **FOUR)
    work = {
        "bound": lambda: store.bind(x, 7, 4, **FOUR),
        "graph": lambda: device.graph([store.bind(x, 7, 4, **FOUR)] * 2),
        "placeholder": lambda: device.graph([open_step] * 2).bind(x=x),
        "bind_fill": lambda: device.bind_fill(x, 7),
        "bind_copy": lambda: device.bind_copy(x, sevens),
        "external": lambda: device.external(lambda _: x.data.fill_(7), writes=[x]),
    }[way]()
    return lambda s: s.launch(work)


async def test_a_write_bumps_the_version_and_a_read_does_not(kit, stream, ints):
    for way in WAYS:
        write = await writer(kit, way, x := ints())
        for _ in range(2):
            before = x._version
            await write(stream)
            assert x._version > before and x.tolist() == [7] * 4, way
    before = x._version
    await stream.launch(kit["mix"], ints(), x, 0, 4, **FOUR)
    await stream.copy(np.empty(4, np.int32), x)
    assert x._version == before


def swap(x):
    x.data = torch.zeros_like(x)


def regrow(x):
    x.resize_(1 << 16).resize_(4).zero_()


@pytest.mark.parametrize("move", [swap, regrow])
async def test_bound_work_follows_a_tensor_to_its_new_memory(kit, stream, ints, move):
    for way in BOUND:
        write = await writer(kit, way, x := ints())
        await write(stream)
        move(x)
        bystanders = [ints() for _ in range(20)]
        await write(stream)
        assert x.tolist() == [7] * 4 and not any(each.any() for each in bystanders), way


async def test_bound_work_refuses_a_tensor_whose_memory_is_gone(kit, stream, ints):
    for way in BOUND:
        write = await writer(kit, way, x := ints(8)[4:])
        x.untyped_storage().resize_(0)
        with pytest.raises(hs.ArgumentError, match=r"no memory|freed or resized"):
            await write(stream)


@pytest.mark.parametrize("way", ["bound", "graph", "bind_fill"])
async def test_bound_work_refuses_a_tensor_that_has_shrunk(kit, stream, ints, way):
    write = await writer(kit, way, x := ints())
    whole, x.data = x.detach(), x.data[:2]
    with pytest.raises(hs.ArgumentError, match="shrunk"):
        await write(stream)
    assert not whole.any()


async def test_one_tensor_that_has_changed_type_strands_no_other(kit, stream, ints):
    bound = kit["mix"].bind(out := ints(), source := ints(), 1, 4, **FOUR)
    out.data, source.data = ints(), source.data.half()
    with pytest.raises(hs.ArgumentError, match="float16"):
        await stream.launch(bound)


@loops.each
async def test_a_cancelled_launch_hides_no_failure_that_it_followed(kit, ints):
    device, go, spoiled = kit.device, kit.device.signal(1), await kit.ints(4)
    broken = await device.open_stream().launch(
        device.external(lambda _: 1 / 0, writes=[spoiled]), after=go
    )
    async with loops.cancel_scope(0.01):
        await device.open_stream().launch(kit["mix"], spoiled, ints(), 0, 4, **FOUR, after=broken)
    go.set(0)
    with pytest.raises(ZeroDivisionError):
        await spoiled.download()


async def test_bound_work_keeps_the_memory_of_a_tensor_that_has_changed_type(kit, stream, ints):
    write = await writer(kit, "placeholder", x := ints())
    old, x.data = x.detach(), x.data.half()
    await write(stream)
    assert (old.tolist(), x.tolist()) == ([7] * 4, [0] * 4)


@pytest.mark.parametrize("way", ["launch", "fill", "array", "graph", "external"])
async def test_waiting_work_is_refused_if_its_tensor_moves(kit, ints, way):
    write, go = await writer(kit, way, x := ints()), kit.device.signal(1)
    old = x.detach()

    async def meddle(stream):
        await until(lambda: stream.statistics().backlog > 1)
        swap(x)
        go.set(0)

    async with kit.device.open_stream() as stream, anyio.create_task_group() as group:
        await stream.launch(kit["nothing"], **ONE, after=go)
        group.start_soon(meddle, stream)
        with pytest.raises(hs.ArgumentError, match="other memory"):
            await write(stream)
    assert old.tolist() == x.tolist() == [0] * 4


@pytest.mark.parametrize("fault", ["short", "negated", "gaps"])
async def test_a_tensor_that_would_be_misread_is_refused(kit, stream, ints, fault):
    for way in WAYS:
        await (await writer(kit, way, x := ints(8)[4:]))(stream)  # its layout is now known
        if fault == "short":
            x.untyped_storage().resize_(20)
        elif fault == "negated":
            x = torch._neg_view(x)
        elif way.startswith("bind_"):
            x = hs.strided(ints(8)[::2])
        else:
            continue
        with pytest.raises(hs.ArgumentError, match=r"resized|lazily|C-contiguous"):
            await (await writer(kit, way, x))(stream)


@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (2, 1)])
async def test_a_copy_into_items_that_overlap_is_refused(kit, stream, strides):
    target = torch.zeros(12, dtype=torch.int32).as_strided((4, 3), strides)
    for each in (target, target.numpy()):
        with pytest.raises(hs.ArgumentError, match="share their memory"):
            await stream.copy(each, (await kit.ints(12)).reshape(4, 3))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
async def test_a_copy_of_a_transposed_tensor_keeps_its_place(kit, stream):
    buffer, out, go = await kit.ints(4), await kit.ints(4), kit.device.signal(1)
    turned = torch.from_dlpack(buffer).view(2, 2).T
    await stream.copy(buffer, np.arange(4, dtype=np.int32))
    await kit.add(stream, buffer, 10, after=go)
    async with anyio.create_task_group() as group:
        group.start_soon(stream.copy, out, turned)
        await until(lambda: stream.statistics().backlog > 1)
        go.set(0)
    assert list(await out.download()) == [10, 12, 11, 13]


@loops.each
@pytest.mark.parametrize("way", ["launch", "fill", "array", "graph", "external"])
async def test_waiting_work_that_is_cancelled_has_done_nothing(kit, stream, ints, way):
    write, go = await writer(kit, way, x := ints(value=1)), kit.device.signal(1)
    await stream.launch(kit["nothing"], **ONE, after=go)
    async with loops.cancel_scope(0.01) as scope:
        await write(stream)
    go.set(0)
    await stream.run(kit["add"], x, 1, 4, **FOUR)
    assert scope.cancelled_caught and x.tolist() == [2] * 4


@loops.each
async def test_a_cancelled_launch_drops_its_conditions_and_its_signal(kit, stream, ints):
    x, done = ints(), kit.device.signal(1)
    async with loops.cancel_scope(0.01):
        await stream.launch(kit["store"], x, 7, 4, **FOUR, after=kit.device.signal(1), signal=done)
    await stream.run(kit["add"], x, 1, 4, **FOUR)
    assert (x.tolist(), done.value) == ([1] * 4, 1)


@loops.each
async def test_running_work_that_is_cancelled_comes_before_what_the_library_does_next(
    kit, stream, ints
):
    x, five, gate = ints(1), await kit.device.upload(np.int32([5])), kit.gate()
    x.fill_(0).item()  # loading its kernel would wait for ours

    async def write():
        try:
            await stream.run(kit["read_behind_gate"], five, x, gate.flags, **ONE)
        finally:
            x.fill_(1)

    await cancel_when(lambda: gate._view[1], write, gate.open)
    await stream.wait_idle()
    assert x.tolist() == [1]


@loops.each
async def test_a_cancellation_reaches_the_handler_that_a_kernel_waits_for(kit, ints):
    source = (
        "#include <hsastream/rpc.h>\n__global__ void ask(int* x) { *x = hs_call(1) + hs_call(1); }"
    )
    ask, x, calls = (await kit.device.compile(source))["ask"], ints(1), []
    stream = kit.device.open_stream(handlers={1: lambda: calls.append(1) or anyio.sleep_forever()})
    await cancel_when(lambda: calls, lambda: stream.launch(ask, x, **ONE))
    assert (stream.statistics().in_flight, calls) == (0, [1])
    with pytest.raises(hs.Discarded, match="was cancelled while its kernel was calling"):
        await stream.wait_idle()


@loops.each
async def test_a_handler_is_not_called_once_the_launch_has_been_cancelled():
    source = """#include <hsastream/rpc.h>
        __global__ void ask(int* x, volatile int* gate) {
            for (gate[1] = 1; !gate[0];) __nanosleep(100000);
            *x = hs_call(1);
        }"""
    async with open_kit("cpu") as kit, anyio.create_task_group() as group:
        ask, gate, calls = (await kit.device.compile(source))["ask"], kit.gate(), []
        stream = kit.device.open_stream(handlers={1: lambda: calls.append(1) or 0})
        x, order = torch.zeros(1, dtype=torch.int32), unwrap(stream)

        async def open_once_refused():
            await until(lambda: order.last and order.last.session)
            gate.open()

        group.start_soon(open_once_refused)
        await cancel_when(lambda: gate._view[1], lambda: stream.launch(ask, x, gate.flags, **ONE))
        assert (stream.statistics().in_flight, calls) == (0, [])
        with pytest.raises(hs.Discarded, match="was cancelled while its kernel was calling"):
            await stream.wait_idle()


@loops.each
@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_graph_that_fails_halfway_raises_once_its_kernel_has_ended(cancelled):
    async with open_kit("cpu") as kit:
        device, gate, x = kit.device, kit.gate(), torch.zeros(1, dtype=torch.int32)
        five, stream = await device.upload(np.int32([5])), device.open_stream()
        read = kit["read_behind_gate"].bind(five, x, gate.flags, **ONE)
        graph, seen = device.graph([read, device.external(lambda _: None, writes=[five])]), []

        async def launch():
            try:
                with pytest.raises(hs.Discarded):
                    await stream.launch(graph)
            finally:
                seen.append(int(x))

        async def open_later():
            await anyio.sleep(0.02)
            gate.open()

        async with anyio.create_task_group() as outer:
            async with loops.cancel_scope() as scope, anyio.create_task_group() as group:
                group.start_soon(launch)
                await gate.reached()
                with pytest.raises(ZeroDivisionError):
                    async with stream:
                        raise ZeroDivisionError
                outer.start_soon(open_later)
                if cancelled:
                    scope.cancel()
        assert seen == [5]


@loops.each
async def test_a_cancelled_copy_does_not_wait_for_the_work_before_it():
    async with open_kit("cpu", grace=0.01) as kit, kit.device.open_stream() as stream:
        x, go, reached = torch.zeros(1, dtype=torch.int32), threading.Event(), threading.Event()
        call = kit.device.external(lambda _: reached.set() or go.wait(), writes=[x])
        async with anyio.create_task_group() as group:
            group.start_soon(stream.launch, call)
            await until(reached.is_set)
            with structlog.testing.capture_logs() as events:
                copy = partial(stream.copy, np.zeros(1, np.int32), x)
                await cancel_when(lambda: stream.statistics().backlog, copy)
            go.set()
        assert "kernel_stuck" not in [event["event"] for event in events]


@loops.each
async def test_a_cancelled_copy_from_another_device_never_writes_the_tensor(kit, stream, ints):
    x, go = ints(value=1), kit.device.signal(1)
    async with hs.open_device("cpu") as other:
        sevens = await other.upload(np.full(4, 7, np.int32))
        await stream.launch(kit["nothing"], **ONE, after=go)
        await cancel_when(lambda: stream.statistics().backlog > 1, lambda: stream.copy(x, sevens))
        go.set(0)
        await stream.wait_idle()
    assert x.tolist() == [1] * 4


async def test_work_has_its_place_from_the_call(kit, stream, ints):
    x, go, seen = ints(), kit.device.signal(1), await kit.ints(4)
    async with kit.device.open_stream() as later, anyio.create_task_group() as group:
        group.start_soon(lambda: stream.launch(kit["store"], x, 7, 4, **FOUR, after=go))
        await until(lambda: stream.statistics().backlog)
        group.start_soon(later.copy, seen, x)
        await until(lambda: later.statistics().backlog)
        go.set(0)
    assert list(await seen.download()) == [7] * 4


async def test_a_waiting_reader_fails_with_its_writer(kit, stream, ints):
    x, go, errors = ints(), kit.device.signal(1), []

    async def attempt(on, work, **options):
        with pytest.raises(ZeroDivisionError):
            await on.launch(work, **options)
        errors.append(work)

    async with kit.device.open_stream() as later, anyio.create_task_group() as group:
        broken = kit.device.external(lambda _: 1 / 0, writes=[x])
        group.start_soon(lambda: attempt(stream, broken, after=go))
        await until(lambda: stream.statistics().backlog)
        group.start_soon(attempt, later, kit["mix"].bind(ints(), x, 0, 4, **FOUR))
        await until(lambda: later.statistics().backlog)
        go.set(0)
    assert len(errors) == 2


async def test_a_failed_launch_lets_go_of_its_tensor(kit, ints):
    async def request():
        alive = weakref.ref(x := ints())
        with pytest.raises(ZeroDivisionError):
            async with kit.device.open_stream() as stream:
                await stream.run(kit.device.external(lambda _: 1 / 0, writes=[x]))
        return alive

    alive = await request()
    await until(lambda: (gc.collect(), alive())[1] is None)


async def test_writes_lists_tensors(kit, ints):
    x, y = ints(), ints()
    assert [id(each) for each in kit["mix"].bind(x, y, 0, 4, **FOUR).writes] == [id(x)]
    assert [id(each) for each in kit.device.external(print, [y], [x]).writes] == [id(x)]


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
async def test_a_launch_holds_no_tensor_that_its_stream_keeps_safe(kit, stream, ints):
    x = ints(1 << 20)
    torch.cuda._sleep(50_000_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(100):
        await stream.launch(kit["mix"], y := torch.zeros_like(x), x, 1, 4, **FOUR)
        x = y
    assert torch.cuda.max_memory_allocated() - before <= 2 * x.nbytes and x[0] == 100


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
async def test_a_copy_follows_what_torch_has_queued_for_a_pinned_tensor(kit, stream, ints):
    sevens, ours = ints(value=7), await kit.ints(4)
    pinned = torch.zeros(4, dtype=torch.int32, pin_memory=True)
    torch.cuda._sleep(50_000_000)
    pinned.copy_(sevens, non_blocking=True)
    await stream.copy(ours, pinned)
    assert list(await ours.download()) == [7] * 4
