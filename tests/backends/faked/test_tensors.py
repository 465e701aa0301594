"""Work on another library's tensors runs on that library's stream, and the host waits for none."""

import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import hsastream as hs
from hsastream.interop import exports
from tests import fake_cuda, loops
from tests.backends.faked.watching import round_trips, still_waiting
from tests.fake_cuda.tensor import DEFAULT_STREAM, call, create
from tests.kit import ONE, open_kit, run_script, until

FOUR = {"grid": 1, "block": 4}


@pytest.mark.parametrize("default", [False, True])
@pytest.mark.parametrize("form", ["launch", "launch_nowait", "bound", "graph", "placeholder"])
async def test_a_launch_lies_between_the_librarys_calls(kit, stream, library, form, default):
    x, y, add = library.tensor([0] * 4), library.tensor([0] * 4), kit["add"]
    with library.on(DEFAULT_STREAM if default else library.stream()):
        release = library.hold()
        x.fill(5)
        if form == "launch":
            future = await stream.launch(add, x, 2, 4, **FOUR)
        elif form == "launch_nowait":
            future = stream.launch_nowait(add, x, 2, 4, **FOUR)
        elif form == "bound":
            future = await stream.launch(add.bind(x, 2, 4, **FOUR))
        elif form == "graph":
            future = await stream.launch(kit.device.graph([add.bind(x, 1, 4, **FOUR)] * 2))
        else:
            graph = kit.device.graph([add.bind(hs.placeholder("x"), 1, 4, **FOUR)] * 2)
            future = await stream.launch(graph.bind(x=x))
        y.copy_from(x)
        assert await still_waiting(kit, future)
        release()
        assert y.tolist() == [7] * 4


async def test_a_launch_needs_no_store_and_no_wait(kit, stream, library):
    x = library.tensor([0] * 4)
    with library.on(library.stream()), fake_cuda.counting() as made:
        for _ in range(10):
            await stream.launch(kit["add"], x, 1, 4, **FOUR)
        assert x.tolist() == [10] * 4
    assert made["cuLaunchKernel"] == 10
    assert not made.keys() & {"cuStreamWriteValue64", "cuStreamWaitValue64", "cuStreamWaitEvent"}


async def test_the_library_follows_our_earlier_work_through_the_launch(kit, stream, library):
    x, y, ours = library.tensor([0] * 4), library.tensor([0] * 4), await kit.ints(4)
    gate = await kit.hold(stream)
    await kit.store(stream, ours, 3)
    with library.on(library.stream()) as theirs:
        future = await stream.launch(kit["mix"], x, ours, 1, 4, **FOUR)
        y.copy_from(x)
        assert await still_waiting(kit, future) and library.busy(theirs)
        gate.open()
        assert y.tolist() == [4] * 4


@pytest.mark.parametrize("size", [4, 1 << 17])  # a large copy ends in an event
async def test_copies_and_fills(kit, stream, library, size):
    x, y, z = (library.tensor(np.zeros(size)) for _ in range(3))
    ours = await kit.ints(size)
    with library.on(library.stream()):
        release = library.hold()
        x.fill(5)
        futures = [await stream.copy(ours, x), await stream.fill(x, 0x01020304)]
        futures += [await kit.add(stream, ours, 1), await stream.copy(y, ours)]
        z.copy_from(y)
        assert await still_waiting(kit, *futures)
        release()
        assert (z.tolist(), x.tolist()) == ([6] * size, [0x01020304] * size)


async def test_one_of_our_streams_keeps_its_order_across_several_of_theirs(kit, stream, library):
    tensors, total = [library.tensor([n]) for n in range(30)], await kit.ints()
    theirs, expected = [library.stream(), library.stream(), DEFAULT_STREAM], 0
    with library.on(theirs[0]):
        release = library.hold()
    for n, tensor in enumerate(tensors):
        with library.on(theirs[n % 3]):
            future = await stream.launch(kit["mix"], total, tensor, 0, 1, **ONE)
        await kit.add(stream, total, 1)
        expected = (expected * 31 + n + 1) % 2**32
    assert await still_waiting(kit, future) and all(map(library.busy, theirs))
    release()
    assert (await total.download()).view(np.uint32) == [expected]


async def test_two_of_our_streams_are_ordered_by_a_tensor(kit, stream, library):
    x = library.tensor([0] * 4)
    async with kit.device.open_stream() as second:
        with library.on(library.stream()):
            release = library.hold()
            await stream.launch(kit["store"], x, 5, 4, **FOUR)
        with library.on(library.stream()):
            future = await second.launch(kit["add"], x, 2, 4, **FOUR)
            waiting = await still_waiting(kit, future)
            release()
            assert waiting and x.tolist() == [7] * 4


async def test_a_launch_on_two_libraries_tensors_is_ordered_with_both(kit, stream, library):
    first, second = library.stream(), library.stream()
    x, after = library.tensor([1] * 4), library.tensor([0] * 4)
    y = library.elsewhere(second, library.tensor([0] * 4))
    with library.on(second):
        release = library.hold()
        y.fill(5)
    with library.on(first):
        future = await stream.launch(kit["mix"], x, y, 0, 4, **FOUR)
    assert await still_waiting(kit, future)
    release()
    await future
    with library.on(first):
        release = library.hold()
        future = await stream.launch(kit["mix"], x, y, 0, 4, **FOUR)
    with library.on(second):
        after.copy_from(x)
        assert await still_waiting(kit, future) and library.busy(second)
        release()
        assert after.tolist() == [36 * 31 + 5] * 4


async def test_the_host_waits_for_a_library_that_hides_its_stream(kit, stream, library):
    x, futures = library.tensor([0] * 4, shows_stream=False), []

    async def launch():
        futures.append(await stream.launch(kit["add"], x, 2, 4, **FOUR))

    with library.on(library.stream()):
        release = library.hold()
        x.fill(5)
        with pytest.raises(hs.ArgumentError, match="may have to be waited for"):
            stream.launch_nowait(kit["add"], x, 2, 4, **FOUR)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(launch)
            await until(lambda: stream.statistics().in_flight)
            await round_trips(kit)
            early = bool(futures)
            release()
        assert not early and futures[0].done() and x.tolist() == [7] * 4


@loops.each
@pytest.mark.parametrize("shows_stream", [False, True])
async def test_a_cancelled_launch_raises_unless_its_library_follows(backend, library, shows_stream):
    async with open_kit(backend, grace=0.01) as kit, kit.device.open_stream() as stream:
        x, gate = library.tensor([0], shows_stream=shows_stream), kit.gate()
        five, outcomes = await kit.device.upload(np.int32([5])), []

        async def write():
            try:
                await stream.run(kit["read_behind_gate"], five, x, gate.flags, **ONE)
            except hs.StillRunning:
                outcomes.append("raised")

        async with loops.task_group() as group:
            group.start_soon(write)
            await gate.reached()
            group.cancel()
        gate.open()
        await stream.wait_idle()
        assert (outcomes, x.tolist()) == ([] if shows_stream else ["raised"], [5])


async def test_a_launch_waits_for_a_signal_and_holds_no_stream_meanwhile(kit, stream, library):
    x, go = library.tensor([1] * 4), kit.device.signal(1)
    add = kit["add"].bind(x, 2, 4, **FOUR)
    with library.on(library.stream()) as theirs:
        with pytest.raises(hs.WouldBlock):
            stream.launch_nowait(add, after=go)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: stream.launch(add, after=go))
            await wait_all_tasks_blocked()
            await until(lambda: not library.busy(theirs))
            assert x.tolist() == [1] * 4
            go.set(0)
        assert x.tolist() == [3] * 4


async def test_a_held_stream_refuses_work_before_the_drivers_queue_is_full(kit, stream, library):
    x, accepted = library.tensor([0] * 4), 0
    add = kit["add"].bind(x, 1, 4, **FOUR)
    with library.on(library.stream()):
        release = library.hold()
        with pytest.raises(hs.WouldBlock):
            while accepted < 1000:
                stream.launch_nowait(add)
                accepted += 1
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stream.launch, add)
            await wait_all_tasks_blocked()
            release()
        assert 100 < accepted < 256 and x.tolist() == [accepted + 1] * 4


async def test_a_tensor_lives_until_its_launch_has_finished(kit, stream, library):
    x = library.tensor([0] * 4)
    alive, release = weakref.ref(x), library.hold()
    await stream.launch(kit["add"], x, 1, 4, **FOUR)
    del x
    gc.collect()
    assert alive() is not None
    release()
    await stream.run(kit["nothing"], **ONE)
    gc.collect()
    assert alive() is None


async def test_a_stream_that_is_capturing_is_refused(kit, stream, library):
    x = library.tensor([0] * 4)
    with library.on(library.stream()):
        with library.capturing(), pytest.raises(hs.ArgumentError, match="capturing a graph"):
            await stream.fill(x, 1)
        with library.capturing(), pytest.raises(hs.ArgumentError, match="capturing a graph"):
            await stream.launch(kit["add"], x, 1, 4, **FOUR)
        await stream.fill(x, 2)
        assert x.tolist() == [2] * 4


@pytest.mark.parametrize("shows_stream", [True, False])
async def test_an_import_follows_the_producer_without_waiting(kit, stream, library, shows_stream):
    x = library.tensor([0] * 4, shows_stream=shows_stream)
    with library.on(library.stream()):
        release = library.hold()
        x.fill(5)
        buffer = await kit.device.from_dlpack(x)
    assert await still_waiting(kit, await kit.add(stream, buffer, 2))
    release()
    assert list(await buffer.download()) == [7] * 4


async def test_an_import_does_not_hold_the_producer_behind_our_work(kit, stream, library):
    x, out = library.tensor([5]), await kit.ints()
    first, gate = await kit.device.from_dlpack(x), kit.gate()
    await stream.launch(kit["read_behind_gate"], first, out, gate.flags, **ONE)
    with library.on(library.stream()) as theirs:
        again = await kit.device.from_dlpack(x)
        await until(lambda: not library.busy(theirs))
    async with kit.device.open_stream() as second:
        waiting = await still_waiting(kit, await kit.store(second, again, 9))
        gate.open()
    assert waiting and (await out.download(), x.tolist()) == ([5], [9])


@pytest.mark.parametrize("default", [False, True])
@pytest.mark.parametrize("size", [4, 1 << 17])
async def test_an_export_holds_the_consumers_stream_and_not_the_host(
    kit, stream, library, default, size
):
    source, buffer = await kit.device.upload(np.full(size, 5, np.int32)), await kit.ints(size)
    y, gate = library.tensor(np.zeros(size)), await kit.hold(stream)
    # By then the driver has it. An export that finds the backend's thread late has to block.
    assert await still_waiting(kit, await stream.copy(buffer, source))
    with library.on(DEFAULT_STREAM if default else library.stream()) as theirs:
        y.copy_from(library.from_dlpack(buffer))
        assert await still_waiting(kit, gate.future) and library.busy(theirs)
        gate.open()
        assert y.tolist() == [5] * size


@pytest.mark.parametrize("size", [4, 1 << 17])
async def test_a_dropped_export_is_not_reused_under_its_consumer(kit, library, size):
    device, y = kit.device, library.tensor(np.zeros(size))
    buffer = await device.upload(np.full(size, 5, np.int32))
    await buffer.wait_idle()
    release = library.hold()
    y.copy_from(tensor := library.from_dlpack(buffer))
    del buffer, tensor
    others = [await device.upload(np.full(size, 9, np.int32)) for _ in range(4)]
    for other in others:
        await other.wait_idle()
    used = device.statistics().pool_used_bytes
    release()
    assert y.tolist() == [5] * size
    await until(lambda: device.statistics().pool_used_bytes < used)


async def test_a_dropped_export_waits_for_its_stream_to_be_named_again(kit, library, monkeypatch):
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    device, y, other = kit.device, library.tensor([0] * 4), await kit.ints(4)
    buffer = await device.upload(np.full(4, 5, np.int32))
    for each in (buffer, other):
        await each.wait_idle()
    with library.on(library.stream()):
        release = library.hold()
        y.copy_from(library.from_dlpack(buffer))
        with fake_cuda.counting() as made:
            del buffer, each
            gc.collect()
            with library.capturing():
                library.from_dlpack(other)
        assert not made["cuEventRecord"]
        library.from_dlpack(other)
        others = [await device.upload(np.full(4, 9, np.int32)) for _ in range(4)]
        for each in others:
            await each.wait_idle()
        used = device.statistics().pool_used_bytes
        release()
        assert y.tolist() == [5] * 4
    await until(lambda: device.statistics().pool_used_bytes < used)


async def test_a_dropped_export_outlasts_any_capture(kit, library, monkeypatch):
    pauses, device, buffer = [], kit.device, await kit.ints(4)
    monkeypatch.setattr(exports, "time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr(exports, "lasting_stream", lambda stream, place: stream)
    await buffer.wait_idle()
    with library.on(library.stream()):
        library.from_dlpack(buffer)
        with library.capturing():
            used = device.statistics().pool_used_bytes
            del buffer
            await until(lambda: sum(pauses) > 61)
            assert device.statistics().pool_used_bytes == used
        await until(lambda: device.statistics().pool_used_bytes < used)


async def test_an_export_that_asks_for_no_order_gets_none(kit, stream):
    buffer, gate = await kit.ints(), await kit.hold(stream)
    future = await kit.store(stream, buffer, 5)
    with fake_cuda.counting() as made:
        buffer.__dlpack__(stream=-1)
    assert not future.done() and not made["cuStreamWaitValue64"]
    gate.open()


async def test_our_buffer_that_comes_back_as_a_tensor_keeps_its_history(kit, stream, library):
    buffer = await kit.ints(4)
    x, gate = library.from_dlpack(buffer), await kit.hold(stream)
    await kit.store(stream, buffer, 5)
    async with kit.device.open_stream() as second:
        waiting = await still_waiting(kit, await second.launch(kit["add"], x, 2, 4, **FOUR))
        gate.open()
    assert waiting and x.tolist() == [7] * 4


async def test_a_strided_tensor_shows_its_stream_too(kit, stream, library):
    x = library.tensor([0] * 4)
    with library.on(library.stream()):
        release = library.hold()
        x.fill(5)
        assert await still_waiting(
            kit, await stream.launch(kit["add"], hs.strided(x), 2, 4, **FOUR)
        )
        release()
        assert x.tolist() == [7] * 4


async def test_a_kernel_that_calls_the_host_has_finished_when_its_launch_returns(kit, library):
    source = """#include <hsastream/rpc.h>
    extern "C" __global__ void ask(int* x) { *x = hs_call(1, *x); }"""
    ask, x = (await kit.device.compile(source))["ask"], library.tensor([-7])
    async with kit.device.open_stream(handlers={1: abs}) as stream:
        with library.on(library.stream()):
            future = await stream.launch(ask, x, **ONE)
            assert future.done() and x.tolist() == [7]


def test_a_fault_on_the_librarys_stream_names_its_kernel_and_reaches_the_library(backend):
    script = """
    from tests.fake_cuda.tensor import CudaError, Library

    async def main(library):
        x = library.tensor([0])
        try:
            async with open_kit("cuda") as kit, kit.device.open_stream() as stream:
                with library.on(library.stream()):
                    await stream.run(kit["add"], x, 1, 1, **ONE)
                    await stream.run(kit["trap_writing"], x, **ONE)
        except hs.KernelFault as fault:
            print(fault.kernel.name)
        try:
            x.tolist()
        except CudaError as error:
            print(error.args[1])

    trio.run(main, Library())
    """
    assert run_script(backend, script).stdout.split() == ["trap_writing", "719"]


async def test_a_stream_that_takes_a_destroyed_ones_place_is_not_taken_for_it(kit, stream, library):
    x, first = library.tensor([0] * 4), create("cuStreamCreate", 1)
    with library.on(first):
        release = library.hold()
        await stream.launch(kit["store"], x, 1, 4, **FOUR)
    call("cuStreamDestroy_v2", first)
    with library.on(library.stream()):
        future = await stream.launch(kit["add"], x, 2, 4, **FOUR)
        waiting = await still_waiting(kit, future)
        release()
        assert waiting and x.tolist() == [3] * 4


async def test_no_stream_that_a_call_was_given_is_destroyed(backend):
    given = []
    async with hs.open_device(backend) as device, device.open_stream() as stream:
        await stream.run(device.external(given.append))
        await stream.run(device.external(given.append), after=device.signal(0))
    for native in given:
        call("cuStreamSynchronize", native)
    assert len(given) == 2


async def test_launch_nowait_refuses_a_graph_whose_second_part_would_wait(kit, stream, library):
    x, held, go = library.tensor([0] * 4), await kit.ints(4), kit.device.signal(1)
    steps = [kit.device.bind_fill(hs.placeholder("x"), 1), kit["mix"].bind(x, held, 0, 4, **FOUR)]
    async with kit.device.open_stream() as other:
        await kit.store(other, held, 5, after=go)
        with pytest.raises(hs.WouldBlock):
            stream.launch_nowait(kit.device.graph(steps).bind(x=x))
        go.set(0)
    assert x.tolist() == [0] * 4
