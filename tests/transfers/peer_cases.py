"""What a copy between two GPUs must do by either route. Each backend's tests bring the GPUs."""

import contextlib

import numpy as np
import pytest

import hsastream as hs
from hsastream.abi.packet import PEER_MEMORY
from hsastream.transfers import chunked
from tests.kit import ONE
from tests.transfers import test_several_devices as shared

LARGE = 80_000  # items, which no backend copies with a kernel
WILD = 'extern "C" __global__ void wild() { *(volatile int*)0x700000000000 = 1; }'


@contextlib.contextmanager
def routes():
    """The bytes that were pulled from a peer, and those that were read by the host."""
    taken, pull, read = {"direct": 0, "host": 0}, chunked.HostCopy.pull, chunked.HostCopy.read

    def count_pull(self, source, offset, size):
        taken["direct"] += size
        return pull(self, source, offset, size)

    def count_read(self, target, *rest):
        taken["host"] += target.nbytes
        return read(self, target, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked.HostCopy, "pull", count_pull)
        patch.setattr(chunked.HostCopy, "read", count_read)
        yield taken


async def kernels_on_both_sides(first, second, route, size=LARGE):
    """Kernels write both buffers just before the copy, and one reads the target just after."""
    source = await first.device.upload(np.arange(size + 3, dtype="i4"))
    target = await second.ints(size + 2)
    async with first.device.open_stream() as one, second.device.open_stream() as two:
        with routes() as taken:
            for stream in (one, two):
                await first.add(one, source[3:5], 1)
                await second.store(two, target[1:3], -1)
                await stream.copy(target[1:-1], source[3:])
                await (await second.add(two, target[1:3], 10))
    expected = np.array([0, *range(3, size + 3), 0])
    expected[1:3] += 12
    assert np.array_equal(await target.download(), expected)
    assert taken == {"direct": 0, "host": 0, route: 2 * 4 * size}


async def both_ways_in_order(kit, other, route):
    for size in (LARGE, 5):
        await kernels_on_both_sides(kit, other, route, size)
        await kernels_on_both_sides(other, kit, route, size)
    for on in ("the source's stream", "the target's stream"):
        with pytest.MonkeyPatch.context() as patch, routes() as taken:
            await shared.test_a_copy_between_devices_is_ordered_on_both(kit, other, on, patch)
        assert bool(taken["direct"]) == (route == "direct")


async def a_loss_fails_the_copy(kit, other, lost_side):
    """`other` loses its GPU just as a direct copy is given to a ring."""
    ours, theirs = await kit.ints(LARGE), await other.ints(LARGE)
    target, source = (theirs, ours) if lost_side == "target" else (ours, theirs)
    submit, module = chunked.HostCopy._submit, await other.device.compile(WILD)

    async def lose_then_submit(self, op):
        assert op.flags & PEER_MEMORY
        with pytest.raises(hs.KernelFault):
            async with other.device.open_stream() as stream:
                await stream.run(module["wild"], **ONE)
        return await submit(self, op)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked.HostCopy, "_submit", lose_then_submit)
        with pytest.raises(hs.KernelFault):
            async with kit.device.open_stream() as stream:
                await stream.copy(target, source)
    if lost_side == "source":
        with pytest.raises(hs.KernelFault):
            await ours.download()
    async with kit.device.open_stream() as stream:
        await stream.fill(ours, 7)
    assert set(await ours.download()) == {7}
