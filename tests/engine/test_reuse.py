"""A dropped buffer's memory is reused in stream order, and that never shows but in the peak."""

import gc

import anyio
import numpy as np
import pytest

import hsastream as hs
from tests.engine.test_spoiled import spoil
from tests.kit import ONE

N = 1 << 17  # items, in a block that has a region to itself
COVER = {"grid": 1, "block": 4}  # a launch counts as writing all of its buffer, whatever it does


@pytest.fixture
async def busy(kit):
    """A stream that a gate holds, with work on a dropped buffer behind that."""
    async with kit.device.open_stream() as stream:
        with kit:
            kit.held = await kit.hold(stream)
            await stream.launch(kit["store"], kit.device.empty(N, np.int32), 7, 4, **COVER)
            yield stream


@pytest.fixture
async def free(kit):
    async with kit.device.open_stream() as stream:
        yield stream


async def finishes(queueing):
    with anyio.fail_after(20):
        await (await queueing)


def steps(kit):
    mix = kit["mix"]
    x, y = hs.placeholder("x"), hs.placeholder("y")
    graph = kit.device.graph([mix.bind(y, x, 1, 4, **COVER), kit["nothing"].bind(**ONE)])

    async def nowait(stream, y, x):
        stream.launch_nowait(mix, y, x, 1, 4, **COVER)

    async def copy(stream, y, x):
        await stream.copy(y, x)
        await stream.launch(kit["add"], y, 1, 4, **COVER)

    return {
        "launch": lambda s, y, x: s.launch(mix, y, x, 1, 4, **COVER),
        "launch_nowait": nowait,
        "bound": lambda s, y, x: s.launch(mix.bind(y, x, 1, 4, **COVER)),
        "graph": lambda s, y, x: s.launch(graph.bind(x=x, y=y)),
        "copy": copy,
    }


@pytest.mark.parametrize("way", ["launch", "launch_nowait", "bound", "graph", "copy"])
async def test_a_chain_of_results_takes_three_arrays(kit, busy, way):
    device, step = kit.device, steps(kit)[way]
    await busy.fill(x := device.empty(N, np.int32), 0)
    for _ in range(40):
        await step(busy, y := device.zeros(N, np.int32), x)
        x = y
    assert device.statistics().pool_used_bytes < 3.5 * x.nbytes
    kit.held.open()
    assert list(await x[:5].download()) == [40] * 4 + [0]


async def test_another_stream_does_not_take_a_block_that_is_held_up(kit, busy, free):
    await finishes(free.fill(x := kit.device.empty(N, np.int32), 2))
    assert (await x.download() == 2).all()


async def test_a_first_use_of_one_part_holds_up_no_other_part(kit, busy, free):
    x = kit.device.empty(N, np.int32)
    await kit.store(busy, x[:8], 1)
    await finishes(kit.store(free, x[8:16], 2))


async def test_a_first_reader_of_zeros_holds_up_no_other(kit, busy, free):
    outs, zeros = [await kit.ints(), await kit.ints()], kit.device.zeros(N, np.int32)
    await busy.launch(kit["mix"], outs[0], zeros, 0, 1, **ONE)
    await finishes(free.launch(kit["mix"], outs[1], zeros, 5, 1, **ONE))
    assert await outs[1].download() == [5]


async def test_a_refused_launch_chooses_no_block(kit, busy, free):
    x = kit.device.empty(N, np.int32)
    with pytest.raises(hs.ArgumentError, match="int32 buffer"):
        await busy.launch(kit["store"], x, x, 1, **ONE)
    await finishes(free.fill(x, 2))


async def test_an_unordered_writer_is_not_taken_as_followed(kit, busy, free):
    count = await kit.ints()
    await busy.launch(kit["tally"], hs.unordered(count), 0, **ONE)
    await finishes(free.launch(kit["mix"], kit.device.empty(N, np.int32), count, 0, 1, **ONE))


async def test_zeros_are_zeros_after_a_first_use_was_refused(kit, busy):
    zeros = kit.device.zeros(N, np.int32)
    kit.held.open()
    await busy.wait_idle()
    with pytest.raises(RuntimeError, match="thread"):
        await anyio.to_thread.run_sync(lambda: zeros.address)
    assert not (await zeros.download()).any()


@pytest.mark.parametrize("holder", ["view", "bound", "finalizer"])
async def test_memory_that_can_still_be_reached_is_not_reused(kit, busy, holder):
    class Lease:
        def __del__(self):
            kept.append(self.buffer)

    await busy.fill(x := kit.device.empty(N, np.int32), 1)
    kept, out = [], kit.device.zeros(4, np.int32)
    if holder == "finalizer":
        lease = Lease()
        lease.cycle, lease.buffer = lease, x
        del lease
    else:
        kept.append(kit.device.bind_copy(out, x[:4]) if holder == "bound" else x[:4])
    del x
    gc.collect()
    for _ in range(3):
        await busy.fill(kit.device.empty(N, np.int32), 2)
    await (busy.launch(kept[0]) if holder == "bound" else busy.copy(out, kept[0][:4]))
    kit.held.open()
    assert list(await out.download()) == [1] * 4


@pytest.mark.loops("trio")
async def test_a_reused_block_passes_on_no_failure(kit, busy):
    await busy.fill(x := kit.device.empty(N, np.int32), 1)
    await spoil(kit, "exception", x)
    del x
    await busy.launch(kit["store"], y := kit.device.empty(N, np.int32), 3, 4, **COVER)
    kit.held.open()
    assert list(await y[:4].download()) == [3] * 4


async def test_a_long_chain_of_reuse_keeps_a_short_history(kit, busy):
    for _ in range(200):
        await busy.launch(kit["store"], x := kit.device.empty(N, np.int32), 1, 4, **COVER)
    assert len(x._inner.history) <= 2


async def test_a_kind_of_memory_is_known_by_its_text(device):
    assert device.empty(5000, np.int32, "".join(["ho", "st"])).memory == "host"
    assert np.asarray(device.zeros(5000, np.int32, "host")).sum() == 0
