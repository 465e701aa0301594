"""Two devices in one nursery: each backend beside a `cpu`."""

import numpy as np
import pytest

import hsastream as hs
from tests import loops
from tests.kit import ONE, open_kit, shrink_copies


@pytest.fixture
async def other():
    async with open_kit("cpu") as kit:
        yield kit


@loops.each
async def test_after_takes_a_future_or_a_signal_of_another_device(kit, other):
    for first, second in [(kit, other), (other, kit)]:
        done = first.device.signal(1)
        async with first.device.open_stream() as one, second.device.open_stream() as two:
            gate = await first.hold(one)
            held = await one.launch(first["nothing"], **ONE, signal=done)
            waiting = [await two.launch(second["nothing"], **ONE, after=[x]) for x in (held, done)]
            async with loops.cancel_scope(0.02):
                await waiting[0]
            assert not any(future.done() for future in waiting)
            gate.open()


@pytest.mark.parametrize("on", ["the source's stream", "the target's stream"])
async def test_a_copy_between_devices_is_ordered_on_both(kit, other, on, monkeypatch):
    shrink_copies(monkeypatch, 100)
    for first, second in [(kit, other), (other, kit)]:
        source, target = (
            await first.device.upload(np.arange(999, dtype="i4")),
            await second.ints(999),
        )
        async with first.device.open_stream() as one, second.device.open_stream() as two:
            gate = await first.hold(one)
            await first.add(one, source, 1)
            copy = await (one if on == "the source's stream" else two).copy(target, source)
            await first.store(one, source, -1)
            await second.add(two, target, 10)
            assert not copy.done()
            gate.open()
        assert np.array_equal(await target.download(), np.arange(999) + 11)


async def test_a_failure_crosses_devices(kit, other):
    source, target = await other.ints(), await kit.ints()
    async with other.device.open_stream() as bad, kit.device.open_stream() as stream:
        trap = await bad.launch(other["trap_writing"], source, **ONE)
        await stream.copy(target, source)
        skipped = await kit.add(stream, target, 1)
        async with kit.device.open_stream() as follower:
            for future in (await kit.add(follower, await kit.ints(), 1, after=trap), skipped):
                with pytest.raises(hs.KernelFault, match="trap_writing"):
                    await future
    with pytest.raises(hs.KernelFault, match="trap_writing"):
        await target.download()


async def test_a_stream_copies_only_to_or_from_its_own_device(kit, other):
    async with kit.device.open_stream() as stream:
        with pytest.raises(hs.ArgumentError, match="own device"):
            await stream.copy(await other.ints(), await other.ints())


@loops.each
@pytest.mark.parametrize("closes_first", ["the stream's device", "the other"])
async def test_a_discarded_copy_neither_succeeds_nor_holds_a_device_open(backend, closes_first):
    async with open_kit(backend, grace=0) as outer:
        async with open_kit("cpu", grace=0) as inner:
            near, far = (inner, outer) if closes_first == "the stream's device" else (outer, inner)
            source, target = await near.ints(), await far.ints()
            async with loops.cancel_scope() as scope:
                async with near.device.open_stream() as stream:
                    gate = await near.hold(stream)
                    near._gates.clear()
                    await stream.copy(target, source)
                    waiter = far.device.open_stream()
                    dependent = await far.add(waiter, target, 1)
                    scope.cancel()
            with pytest.raises(hs.Discarded):
                await dependent
        gate.open()
