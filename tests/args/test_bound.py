"""Launches of one `Bound` share a kernarg block, which must outlive them all."""

import random

import numpy as np
import pytest

import hsastream as hs
from hsastream.engine import queues
from tests import loops
from tests.kit import ONE, open_kit


async def test_launching_again_takes_no_more_of_the_slab(kit):
    count = await kit.ints()
    bound = kit["tally"].bind(count, 0, **ONE)
    async with kit.device.open_stream() as stream:
        await (await kit.store(stream, count, 0))  # or its block is freed between the readings
        gate = await kit.hold(stream)
        await stream.launch(bound)
        used = kit.device.statistics().slab_used_bytes
        for _ in range(200):
            await stream.launch(bound)
        assert kit.device.statistics().slab_used_bytes == used
        gate.open()
    assert await count.download() == [201]


async def test_a_shared_block_outlives_the_launch_that_wrote_it(backend, monkeypatch):
    monkeypatch.setattr(queues, "SLAB_BYTES", 16384)
    async with open_kit(backend, queues=1) as kit, kit.device.open_stream() as stream:
        counts, gate, others = await kit.ints(2), kit.gate(), 0
        bound = kit["tally"].bind(counts, 0, **ONE)
        await stream.run(bound)
        await stream.run(bound)
        await gate.hold(stream)
        await stream.launch(bound)
        while not stream.statistics().backlog:  # until the slab is full
            await stream.launch(kit["tally"], counts, 1, **ONE)
            others += 1
        gate.open()
        assert list(await counts.download()) == [3, others]


async def test_bound_launches_among_others_on_several_streams(backend, monkeypatch):
    monkeypatch.setattr(queues, "RING_CAPACITY", 64)
    monkeypatch.setattr(queues, "SLAB_BYTES", 16384)
    chance, expected = random.Random(0), np.zeros(8, np.int32)
    async with open_kit(backend, queues=2) as kit:
        counts, scrap = hs.unordered(await kit.ints(8)), await kit.ints(4)
        bound = [kit["tally"].bind(counts, index, **ONE) for index in range(8)]
        streams = [kit.device.open_stream() for _ in range(3)]
        for _ in range(300):
            stream = chance.choice(streams)
            for _ in range(chance.randrange(40)):
                index, roll = chance.randrange(8), chance.random()
                expected[index] += 1
                if roll < 0.7:
                    await stream.launch(bound[index])
                else:
                    await stream.launch(kit["tally"], counts, index, **ONE)
                if roll < 0.01:
                    await stream.fill(scrap, -1)
        for stream in streams:
            await stream.wait_idle()
        assert np.array_equal(await counts.download(), expected)


async def test_a_kernel_that_changes_its_parameter_changes_no_later_launch(kit):
    source = """
    struct Words { int at[8]; };
    extern "C" __global__ void bump(int* out, Words words, int i) {
        words.at[i] += 1;
        *out += words.at[7 - i] + words.at[i];
    }"""
    out, words = await kit.ints(), np.ones((), [("at", np.int32, 8)])[()]
    bound = (await kit.device.compile(source))["bump"].bind(out, words, 2, **ONE)
    async with kit.device.open_stream() as stream:
        for _ in range(10):
            await stream.launch(bound)
    assert await out.download() == [30]


async def test_a_shared_block_survives_a_trap_on_its_queue(surviving):
    async with open_kit(surviving, queues=1) as kit, kit.device.open_stream() as stream:
        count = await kit.ints()
        bound = kit["tally"].bind(count, 0, **ONE)
        await stream.run(bound)
        with pytest.raises(hs.KernelFault):
            async with kit.device.open_stream() as doomed:
                gate = await kit.hold(stream)
                await stream.launch(bound)
                await doomed.launch(kit["trap"], **ONE)
                await stream.launch(bound)
                gate.open()
        await stream.launch(bound)
        assert await count.download() == [4]


@loops.each
async def test_a_cancelled_bound_launch_queues_nothing(kit):
    count = await kit.ints()
    bound = kit["tally"].bind(count, 0, **ONE)
    async with kit.device.open_stream() as stream:
        for _ in range(3):
            await stream.launch(bound)
        async with loops.cancel_scope() as scope:
            await loops.cancel_now(scope)
            await stream.launch(bound)
    assert await count.download() == [3]
