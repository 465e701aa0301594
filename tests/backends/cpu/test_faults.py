"""Kernels on cpu share the process, and their faults must leave it working (promise 5)."""

import numpy as np
import pytest

import hsastream as hs
from hsastream.backends.cpu import host
from hsastream.native._launch import unwrap

SOURCE = r"""
__global__ void put(float* out, long long index) { out[index] = 1; }

// With `flags[0]` set, the first block fails once the second is waiting for it.
__global__ void chain(volatile int* flags, bool sleeps) {
    if (blockIdx.x) {
        flags[1] = 1;
        while (!flags[2])
            if (sleeps) __nanosleep(1000000);
    } else {
        while (!flags[1]) {}
        assert(!flags[0]);
        flags[2] = 1;
    }
}
"""


@pytest.mark.parametrize("index", [1 << 20, (1 << 20) + 100_000, -1])
async def test_running_off_a_mapping_is_a_fault(index):
    async with hs.open_device("cpu") as device:
        kernel = (await device.compile(SOURCE))["put"]
        buffers = [device.empty(1 << 20, np.float32) for _ in range(3)]
        for buffer in buffers:
            with pytest.raises(hs.KernelFault, match="memory fault"):
                async with device.open_stream() as stream:
                    await stream.run(kernel, buffer, index, grid=1, block=1)


@pytest.mark.parametrize("sleeps", [False, True])
async def test_a_failed_assertion_stops_the_blocks_that_wait_for_it(sleeps, monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: 2)
    async with hs.open_device("cpu") as device:
        kernel = (await device.compile(SOURCE))["chain"]
        failing, sound = [await device.upload(np.int32([bad, 0, 0])) for bad in (1, 0)]
        with pytest.raises(hs.KernelFault, match=r"failed assertion in block \[0,"):
            async with device.open_stream() as stream:
                await stream.run(kernel, failing, sleeps, grid=2, block=1)
        # The threads work on. A fresh load forgets the kernel's pace, so both blocks start at once.
        kernel = (await device.compile(SOURCE))["chain"]
        async with device.open_stream() as stream:
            await stream.run(kernel, sound, sleeps, grid=2, block=1)
        assert (await sound.download()).tolist() == [0, 1, 1]


@pytest.mark.parametrize("count", [1, 1000, 1 << 16])
async def test_small_buffers_overrun_only_each_other(count):
    """They share a mapping, and all that is within a block's reach of it is ours or faults."""
    async with hs.open_device("cpu") as device:
        kernel = (await device.compile(SOURCE))["put"]
        buffer = device.empty(count, np.float32)
        region = unwrap(buffer).allocation.owner
        assert region.size > buffer.nbytes
        first = (region.address - buffer.address) // 4
        reach = 1024 * 4  # the floats in a block of the widest vectors
        last = first + region.size // 4 - 1
        async with device.open_stream() as stream:
            for index in (first, last):
                await stream.run(kernel, buffer, index, grid=1, block=1)
        for index in (first - reach, first - 1, last + 1, last + reach):
            with pytest.raises(hs.KernelFault, match="memory fault"):
                async with device.open_stream() as stream:
                    await stream.run(kernel, buffer, index, grid=1, block=1)
