"""Copies between two GPUs of the fake driver."""

import contextlib
import gc

import numpy as np
import pytest

import hsastream as hs
from tests import fake_cuda, loops
from tests.fake_cuda import Link
from tests.fake_cuda.plugin import PARAMETER
from tests.kit import open_kit, until
from tests.transfers import peer_cases as cases


@pytest.fixture(autouse=True, params=[PARAMETER])
def backend(monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_GPUS", "2")
    with fake_cuda.installed():
        yield "cuda"


@pytest.fixture
async def other(backend):
    async with open_kit("cuda:1", queues=2) as kit:
        yield kit


async def test_peers_copy_directly(kit, other):
    await cases.both_ways_in_order(kit, other, "direct")
    before = fake_cuda.peer_bytes()
    with fake_cuda.counting() as made:
        await cases.kernels_on_both_sides(kit, other, "direct")
    assert fake_cuda.peer_bytes() - before == 2 * 4 * cases.LARGE
    assert not made["cuMemPoolSetAccess"]


async def test_a_gpu_that_is_open_twice_is_its_own_peer(kit):
    async with open_kit("cuda:0", check=True) as twin:
        await cases.kernels_on_both_sides(kit, twin, "direct")
        await cases.kernels_on_both_sides(twin, kit, "direct")


async def test_others_copy_through_the_host(kit, other):
    before = fake_cuda.peer_bytes()
    with fake_cuda.link(Link.ABSENT), fake_cuda.counting() as made:
        await cases.both_ways_in_order(kit, other, "host")
    assert (fake_cuda.peer_bytes(), made["cuMemPoolSetAccess"]) == (before, 0)


async def test_a_link_that_drops_bytes_is_found_out(kit, other):
    with fake_cuda.link(Link.DROPPING):
        await cases.kernels_on_both_sides(kit, other, "host")


async def test_a_driver_that_refuses_access_leaves_the_host(kit, other):
    with fake_cuda.refusing("cuMemPoolGetAccess"):
        await cases.kernels_on_both_sides(kit, other, "host")


async def test_memory_that_is_not_from_a_device_pool_goes_through_the_host(kit, other, library):
    host = await kit.device.upload(np.array([1, 2], "i4"), memory="host")
    foreign = await kit.device.from_dlpack(library.tensor([1, 2]))
    with cases.routes() as taken:
        for source in (host, foreign):
            target = await other.ints(2)
            async with other.device.open_stream() as stream:
                await stream.copy(target, source)
            assert list(await target.download()) == [1, 2]
    assert taken == {"direct": 0, "host": 16}


async def start_held_copy(stream, target, source):
    before = fake_cuda.peer_bytes()
    future = await stream.copy(target, source)
    await until(lambda: fake_cuda.peer_bytes() > before)
    return future


@loops.each
async def test_a_copy_under_way_outlasts_a_cancellation_and_its_source(kit, other):
    await cases.kernels_on_both_sides(other, kit, "direct", 5)
    source, target = await other.device.upload(np.arange(99, dtype="i4")), await kit.ints(99)
    async with other.device.open_stream() as writer:
        with fake_cuda.link(Link.HELD):
            async with loops.cancel_scope() as scope, kit.device.open_stream() as stream:
                copy = await start_held_copy(stream, target, source)
                scope.cancel()
            overwrite = await writer.fill(source, -1)
            del source
            await other.device.upload(np.full(99, -2, "i4"))  # it would take a block that was free
            assert not copy.done() and not overwrite.done()
    assert np.array_equal(await target.download(), np.arange(99))


@loops.each
@pytest.mark.parametrize("closing", ["source", "target"])
@pytest.mark.parametrize("on", ["source", "target"])
async def test_a_device_that_closes_under_a_copy(kit, closing, on):
    """The fake unmaps what is freed, so a copy from freed memory would end the process."""
    ours = await kit.ints(cases.LARGE)
    with contextlib.ExitStack() as holding:
        async with loops.cancel_scope() as scope, open_kit("cuda:1", grace=0, queues=1) as other:
            theirs = await other.ints(cases.LARGE)
            kits = (kit, other) if closing == "source" else (other, kit)
            sides = (ours, theirs) if closing == "source" else (theirs, ours)
            await cases.kernels_on_both_sides(*kits[::-1], "direct", 5)
            holding.enter_context(fake_cuda.link(Link.HELD))
            stream = kits[on == "source"].device.open_stream()
            copy = await start_held_copy(stream, *sides)
            scope.cancel()
        del theirs, sides, kits, other
        gc.collect()
    with pytest.raises((hs.Discarded, hs.DeviceLost)):
        await copy
    if closing == "source":
        with pytest.raises(hs.Discarded):
            await ours.download()
    async with kit.device.open_stream() as stream:
        await stream.fill(ours, 7)
    assert set(await ours.download()) == {7}
