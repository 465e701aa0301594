"""Order, independence, signals and closing: promises 3, 6, 7 and 9."""

import gc
import random
import weakref

import anyio
import numpy as np
import pytest
import structlog
import trio.testing

import hsastream as hs
from hsastream.engine import queues
from tests import loops
from tests.kit import ONE, open_kit, run_script

pytestmark = pytest.mark.loops("trio", "asyncio")


async def test_the_readme_pipeline(kit, n=3000):
    x = await kit.device.upload(np.arange(n, dtype=np.float32))
    y = kit.device.zeros(n, np.float32)
    async with kit.device.open_stream("main") as stream:
        future = await stream.launch(kit["saxpy"], 2.0, x, y, n, grid=hs.cover(n))
        bound = kit["saxpy"].bind(1.0, x, y, n, grid=hs.cover(n))
        stream.launch_nowait(bound)
        await stream.run(bound)
    assert (future.done(), future.kernel, future.stream) == (True, kit["saxpy"], stream)
    assert np.array_equal(await y.download(), 4 * np.arange(n))


async def test_a_future_never_waits_for_later_work(kit):
    out = await kit.ints()
    async with kit.device.open_stream() as stream:
        first = await kit.hold(stream)
        write = await kit.store(stream, out, 1)
        second = await kit.hold(stream)
        async with anyio.create_task_group() as group:
            group.start_soon(second.future.wait)
            await anyio.wait_all_tasks_blocked()
            first.open()
            await write
            assert await out.download() == [1]
            assert not second.future.done()
            second.open()


async def test_streams_and_transfers_pass_a_held_stream(backend):
    async with open_kit(backend, queues=3) as kit:
        streams = [kit.device.open_stream() for _ in range(3)]
        gates = [await kit.hold(stream) for stream in streams[:2]]
        held = await kit.ints()
        await kit.store(streams[0], held, 1)
        await streams[1].copy(await kit.ints(), held)
        async with anyio.create_task_group() as group:
            group.start_soon(held.download)
            out = kit.device.zeros(4, np.int32)
            await kit.store(streams[2], out, 7)
            await streams[2].copy(out[:2], np.array([1, 2], np.int32))
            assert list(await out.download()) == [1, 2, 7, 7]
            for gate in gates:
                gate.open()


@loops.each
async def test_many_tasks_wait_on_one_future(kit):
    woken = []

    async def wait(future):
        await future
        woken.append(future.done())

    async with kit.device.open_stream() as stream, anyio.create_task_group() as group:
        gate = await kit.hold(stream)
        for _ in range(5):
            group.start_soon(wait, gate.future)
        async with loops.cancel_scope(0.01):
            await gate.future
        assert woken == []
        gate.open()
    assert woken == [True] * 5


@loops.each
@pytest.mark.parametrize("hazard", ["read after write", "write after read", "write after write"])
async def test_work_on_the_same_bytes_runs_in_the_order_queued(kit, hazard):
    x, y = await kit.ints(8), await kit.ints(4)

    async def read(stream):
        return await stream.launch(kit["mix"], y, x[2:6], 0, 4, grid=1, block=4)

    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        gate = await kit.hold(one)
        await (read(one) if hazard == "write after read" else kit.store(one, x[:4], 1))
        later = await (read(two) if hazard == "read after write" else kit.store(two, x[3:], 2))
        async with loops.cancel_scope(0.02):
            await later
        assert not later.done()
        gate.open()
    assert (list(await x.download()), list(await y.download())) == {
        "read after write": ([1, 1, 1, 1, 0, 0, 0, 0], [1, 1, 0, 0]),
        "write after read": ([0, 0, 0, 2, 2, 2, 2, 2], [0, 0, 0, 0]),
        "write after write": ([1, 1, 1, 2, 2, 2, 2, 2], [0, 0, 0, 0]),
    }[hazard]


async def test_readers_disjoint_slices_and_unordered_arguments_run_side_by_side(kit):
    x, out, gate = await kit.ints(4), await kit.ints(3), kit.gate()
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        await one.launch(kit["read_behind_gate"], x, out[:1], gate.flags, **ONE)
        await two.run(kit["mix"], out[1:], x, 5, 2, grid=1, block=2)
        await (await kit.store(two, hs.unordered(x[1:]), 6))
        gate.open()
    assert list(await out.download()) == [0, 5, 5]


async def test_uses_orders_what_a_kernel_reaches_indirectly(kit):
    source = """__device__ int total[2] = {1, 2};
    extern "C" __global__ void bump(int** table) { **table += total[0]; total[1] += 10; }"""
    module, target = await kit.device.compile(source), await kit.ints()
    total = module.variable("total", np.int32)
    table = await kit.device.upload(np.array([target.address], np.uint64))
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        gate = await kit.hold(one)
        await one.fill(module.variable("total", np.int32)[:1], 40)
        await two.launch(module["bump"], table, **ONE, uses=[target, total])
        gate.open()
        assert (await target.download(), list(await total.download())) == ([40], [40, 12])
    with pytest.raises(hs.LoadError, match="'absent'"):
        module.variable("absent", np.int32)


async def test_signals_hold_and_count_launches(kit):
    device, out = kit.device, await kit.ints()
    go, done = device.signal(1), device.signal(2)
    async with device.open_stream() as one, device.open_stream() as two:
        first = await kit.store(one, out, 1, after=[go], signal=done)
        last = await two.launch(kit["nothing"], **ONE, after=[first], signal=done)
        assert (one.statistics().backlog, device.statistics().in_flight) == (1, 0)
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: done.wait(lt=2))
            await anyio.wait_all_tasks_blocked()
            assert (done.value, last.done()) == (2, False)
            go.add(-1)
            go.set(1)  # it was 0 for a moment, which is enough
        assert await done.wait(eq=0) == 0
        assert last.done()
        assert (await done.wait(ne=1), await done.wait(ge=0)) == (0, 0)
    with pytest.raises(hs.ArgumentError):
        await done.wait(eq=0, lt=1)


async def test_a_stream_may_wait_for_later_work_in_the_same_queue(backend):
    async with open_kit(backend, queues=1) as kit:
        signal, order = kit.device.signal(1), await kit.ints()
        async with kit.device.open_stream() as one, kit.device.open_stream() as two:
            await one.launch(
                kit["mix"], hs.unordered(order), hs.unordered(order), 1, 1, **ONE, after=signal
            )
            await kit.store(two, hs.unordered(order), 2, signal=signal)
        assert await order.download() == [2 * 32 + 1]


async def test_a_thousand_streams_share_a_few_queues(kit):
    counts, futures = await kit.ints(1000), []
    streams = [kit.device.open_stream() for _ in range(1000)]
    start = kit.device.signal(1)
    for _ in range(10):
        for index, stream in enumerate(streams):
            after = futures[-1:] or [start]
            count = hs.unordered(counts)
            futures.append(await stream.launch(kit["tally"], count, index, **ONE, after=after))
    start.set(0)
    await futures[-1]
    assert all(future.done() for future in futures)
    assert (await counts.download() == 10).all()
    statistics = kit.device.statistics()
    assert statistics.queues <= 16 and statistics.signals <= 17
    assert statistics.in_flight == 0


@loops.each
@pytest.mark.parametrize("limit", ["ring", "slab", "backlog"])
async def test_a_full_stream_parks_the_task_and_cancelling_it_queues_nothing(
    backend, limit, monkeypatch
):
    monkeypatch.setattr(queues, "RING_CAPACITY", 64 if limit != "slab" else 1024)
    monkeypatch.setattr(queues, "SLAB_BYTES", 4096 if limit == "slab" else 65536)
    monkeypatch.setattr(queues, "PENDING_LIMIT", 80)
    async with open_kit(backend) as kit, kit.device.open_stream() as stream:
        count, signal = await kit.ints(), kit.device.signal(int(limit == "backlog"))
        gate, accepted = await kit.hold(stream), 0
        await stream.launch(kit["nothing"], **ONE, after=[signal])
        with pytest.raises(hs.WouldBlock):
            for _ in range(100):
                stream.launch_nowait(kit["tally"], count, 0, **ONE)
                accepted += 1
        async with loops.task_group() as group:
            group.start_soon(lambda: stream.launch(kit["tally"], count, 0, **ONE))
            await anyio.wait_all_tasks_blocked()
            group.cancel()
        async with loops.task_group() as group:
            group.start_soon(lambda: stream.launch(kit["tally"], count, 0, **ONE))
            await anyio.wait_all_tasks_blocked()
            gate.open()
            signal.set(0)
        assert await count.download() == [accepted + 1]


@loops.each
async def test_each_accepted_launch_runs_once_under_random_cancellation(backend, monkeypatch):
    monkeypatch.setattr(queues, "RING_CAPACITY", 64)
    monkeypatch.setattr(queues, "SLAB_BYTES", 8192)
    total, tasks = 40_000, 8
    accepted = np.zeros(total, np.int32)

    async def launcher(kit, counts, first):
        chance = random.Random(first)
        async with kit.device.open_stream() as stream:
            for number in range(first, total, tasks):
                async with loops.cancel_scope() as scope:
                    roll = chance.random()
                    if roll < 0.1:
                        scope.deadline = anyio.current_time() + (roll - 0.02) / 1000
                    future = await stream.launch(kit["tally"], counts, number, **ONE)
                    accepted[number] = 1
                    if roll < 0.04:
                        await future

    async with open_kit(backend, queues=3) as kit:
        counts = await kit.ints(total)
        async with anyio.create_task_group() as group:
            for first in range(tasks):
                group.start_soon(launcher, kit, hs.unordered(counts), first)
        assert 0 < accepted.sum() < total
        assert np.array_equal(await counts.download(), accepted)


@loops.each
async def test_launch_always_checks_for_cancellation_and_yields_on_a_budget(kit):
    count, turns = await kit.ints(), []

    async def bystander():
        while True:
            turns.append(None)
            await anyio.lowlevel.checkpoint()

    async with kit.device.open_stream() as stream, loops.task_group() as group:
        await stream.run(kit["tally"], count, 0, **ONE)
        async with loops.cancel_scope() as scope:
            await loops.cancel_now(scope)
            await stream.launch(kit["tally"], count, 0, **ONE)
        group.start_soon(bystander)
        for _ in range(640):
            await stream.launch(kit["tally"], count, 0, **ONE)
        group.cancel()
    assert len(turns) >= 9
    assert await count.download() == [641]


@pytest.mark.loops("trio")
async def test_everything_else_is_a_checkpoint(kit):
    device, buffer, large = kit.device, await kit.ints(), await kit.ints(1 << 15)
    async with device.open_stream() as stream:
        future = await stream.run(kit["nothing"], **ONE)
        for call in [
            future.wait,
            stream.wait_idle,
            buffer.download,
            device.signal(0).wait,
            lambda: device.upload(np.zeros(1 << 14)),
            lambda: stream.copy(large, np.zeros(large.shape, np.int32)),
            lambda: stream.copy(np.zeros(1, np.int32), buffer),
            lambda: stream.run(kit["nothing"], **ONE),
        ]:
            with trio.testing.assert_checkpoints():
                await call()


@loops.each
@pytest.mark.parametrize("how", ["cancelled", "exception", "cancelled while closing"])
async def test_an_interrupted_stream_closes_at_once_and_discards_its_backlog(kit, how):
    out, signal = await kit.ints(), kit.device.signal(1)
    async with loops.cancel_scope() as scope:
        try:
            async with kit.device.open_stream() as stream:
                gate = await kit.hold(stream)
                await kit.add(stream, out, 1)
                unpublished = await kit.add(stream, out, 10, after=[signal])
                if how == "exception":
                    raise KeyError("alone")
                scope.cancel()
                if how == "cancelled":
                    await anyio.sleep_forever()
        except KeyError:
            assert how == "exception"
    assert not gate.future.done()
    with pytest.raises(hs.Discarded):
        await unpublished
    with pytest.raises(hs.ClosedResourceError):
        await kit.add(stream, out, 100)
    async with kit.device.open_stream() as later:
        await kit.store(later, hs.output(out), 32)
        signal.set(0)
        gate.open()
    assert await out.download() == [32]


@loops.each
async def test_work_that_needs_discarded_work_fails(kit):
    out = await kit.ints()
    with pytest.raises(hs.Discarded):
        async with kit.device.open_stream() as consumer:
            async with loops.cancel_scope() as scope:
                async with kit.device.open_stream() as producer:
                    await kit.store(producer, out, 1, after=[kit.device.signal(1)])
                    await kit.add(consumer, out, 1)
                    scope.cancel()
    with pytest.raises(hs.Discarded):
        await out.download()


async def test_a_lone_exception_leaves_the_device_unwrapped(backend):
    with pytest.raises(KeyError):
        async with hs.open_device(backend) as device, device.open_stream():
            raise KeyError
    with pytest.raises(hs.ClosedResourceError):
        device.empty(1, np.int32)


async def test_the_device_waits_for_streams_that_were_never_closed(backend):
    async with open_kit(backend) as kit:
        out = kit.device.zeros(1, np.int32, memory="host")
        view, stream = np.asarray(out), kit.device.open_stream()
        for _ in range(200):
            await kit.add(stream, out, 1)
    assert view[0] == 200


@loops.each
async def test_a_stuck_kernel_is_logged_and_its_memory_left_alone(backend):
    with structlog.testing.capture_logs() as events:
        async with loops.cancel_scope() as scope, open_kit(backend, grace=0.05) as kit:
            async with kit.device.open_stream("s") as stream:
                gate = await kit.hold(stream)
                kit._gates.clear()
                await gate.reached()
                scope.cancel()
    gate.open()
    assert [event["work"] for event in events if event["event"] == "kernel_stuck"] == [
        "kernel gate on <Stream s>"
    ]
    with pytest.raises(hs.DeviceLost):
        await gate.future


async def test_timing(kit):
    buffer = await kit.ints(1000)
    async with kit.device.open_stream(timing=True) as stream:
        gate = await kit.hold(stream)
        others = [await kit.store(stream, buffer, 1), await stream.fill(buffer, 258)]
        with pytest.raises(RuntimeError, match="not finished"):
            _ = gate.future.duration
        await gate.reached()
        await anyio.sleep(0.02)
        gate.open()
    assert gate.future.duration >= 0.015
    assert all(future.duration > 0 for future in others)
    async with kit.device.open_stream() as stream:
        with pytest.raises(RuntimeError, match="timing=True"):
            _ = (await stream.run(kit["nothing"], **ONE)).duration


@pytest.mark.parametrize("padding", range(2))
async def test_a_ring_full_of_waits_wakes_the_launcher(kit, padding):
    x = await kit.ints()

    async def take_turns(*streams):
        for stream in streams * 1500:
            await stream.launch(kit["add"], x, 1, 1, **ONE)

    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        gate = await kit.hold(one)
        for _ in range(padding):
            await one.launch(kit["nothing"], **ONE)
        async with anyio.create_task_group() as group:
            group.start_soon(take_turns, one, two)
            await anyio.wait_all_tasks_blocked()
            gate.open()
    assert await x.download() == [3000]


@loops.each
async def test_an_abandoned_download_does_not_keep_the_device_open(backend):
    async with open_kit(backend, grace=0) as kit:
        async with loops.cancel_scope() as scope:
            async with kit.device.open_stream() as stream:
                gate = await kit.hold(stream)
                kit._gates.clear()
                await gate.reached()
                scope.deadline = anyio.current_time() + 0.05
                await gate.flags.download()
    gate.open()
    with pytest.raises(hs.DeviceLost):
        await gate.future


@loops.each
async def test_the_device_reports_skipped_work_of_a_stream_that_was_never_closed(backend):
    with pytest.raises(hs.Discarded):
        async with open_kit(backend) as kit:
            x, bare = await kit.ints(), kit.device.open_stream()
            async with loops.cancel_scope() as scope:
                async with kit.device.open_stream() as stream:
                    await kit.store(stream, x, 1, after=kit.device.signal(1))
                    await kit.add(bare, x, 1)
                    scope.cancel()


async def test_would_block_says_why(kit):
    async with kit.device.open_stream("full") as stream:
        go = kit.device.signal(1)
        with pytest.raises(hs.WouldBlock, match="full> is 1,024 launches ahead"):
            while True:
                stream.launch_nowait(kit["nothing"], **ONE, after=go)
        go.set(0)


async def test_a_closed_stream_goes_without_the_collector(kit):
    gc.disable()
    try:
        async with kit.device.open_stream("brief") as stream:
            future = await stream.launch(kit["nothing"], **ONE)
            assert future.stream is stream
        gone = weakref.ref(stream)
        del stream
        assert gone() is None
        assert future.stream.name == "brief"
    finally:
        gc.enable()


def test_statistics_in_a_signal_handler_disturb_no_wait():
    script = """
    import signal

    async def main():
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            signal.signal(signal.SIGALRM, lambda *_: (kit.device.statistics(), stream.statistics()))
            signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
            for _ in range(3000):
                with trio.fail_after(20):
                    await stream.run(kit["nothing"], **ONE)
            signal.setitimer(signal.ITIMER_REAL, 0)
            print("done")

    trio.run(main)
    """
    assert run_script("cpu", script).stdout == "done\n"
