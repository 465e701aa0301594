"""DLPack with NumPy. `tests/backends/cuda` and `tests/backends/hsa` have the GPU libraries."""

import gc
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

import hsastream as hs
from tests.kit import ONE, open_kit, until


@pytest.fixture
async def cpu():
    async with open_kit("cpu") as kit:
        yield kit


async def test_an_import_shares_memory_and_keeps_it_while_in_flight(cpu):
    array = np.zeros((2, 3), np.int32)
    alive = weakref.ref(array)
    async with cpu.device.open_stream() as stream:
        await (await cpu.store(stream, (await cpu.device.from_dlpack(array))[1], 7))
        assert array.tolist() == [[0] * 3, [7] * 3]
        gate = await cpu.hold(stream)
        await cpu.store(stream, await cpu.device.from_dlpack(array), 8)
        del array
        gc.collect()
        assert alive() is not None
        gate.open()
    await until(lambda: alive() is None)


async def test_an_export_waits_for_queued_work(kit):
    memory = "device" if kit.device.backend == "cpu" else "host"
    buffer = kit.device.zeros(5, np.int32, memory)
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        gate = await kit.hold(one)
        await kit.store(one, buffer, 1)
        await kit.add(two, buffer, 2)
        opener = threading.Timer(0.02, gate.open)
        opener.start()
        array = np.from_dlpack(buffer[1:])
        assert (array.tolist(), array.ctypes.data) == ([3] * 4, buffer.address + 4)
        opener.join()


async def test_an_export_that_would_deadlock_says_what_to_do(cpu):
    buffer, signal = await cpu.ints(), cpu.device.signal(1)
    async with cpu.device.open_stream() as stream:
        await cpu.store(stream, buffer, 1, after=signal)
        with pytest.raises(BufferError, match="wait_idle"):
            np.from_dlpack(buffer)
        signal.set(0)
        await buffer.wait_idle()
        assert np.from_dlpack(buffer) == [1]


async def test_an_export_outlives_the_device():
    async with hs.open_device("cpu") as device:
        array = np.from_dlpack(await device.upload(np.arange(100_000)))
    gc.collect()
    assert array.sum() == 99_999 * 50_000


@pytest.mark.parametrize("own", [False, True])
async def test_two_imports_of_the_same_memory_are_ordered(cpu, own):
    array = np.from_dlpack(first := await cpu.ints(4)) if own else np.zeros(4, np.int32)
    first = first if own else await cpu.device.from_dlpack(array)
    second = await cpu.device.from_dlpack(array[2:])
    async with cpu.device.open_stream() as one, cpu.device.open_stream() as two:
        gate = await cpu.hold(one)
        await cpu.store(one, first, 1)
        await cpu.add(two, second, 10)
        await one.device.zeros(1, np.int32).download()
        gate.open()
    assert array.tolist() == [1, 1, 11, 11]


async def test_what_cannot_be_shared_is_refused(cpu):
    array = np.zeros((4, 4), np.int32)
    for tensor, message in [(array.T, "contiguous"), (array[:, ::2], "contiguous"), ([1], "list")]:
        with pytest.raises(hs.ArgumentError, match=message):
            await cpu.device.from_dlpack(tensor)
    array.flags.writeable = False
    frozen = await cpu.device.from_dlpack(array)
    async with cpu.device.open_stream() as stream:
        await stream.run(cpu["mix"], await cpu.ints(), frozen, 0, 1, **ONE)
        for write in (
            cpu.store(stream, frozen, 1),
            stream.fill(frozen, 1),
            stream.copy(frozen, array),
        ):
            with pytest.raises(hs.ArgumentError, match=r"read-only|writable"):
                await write


@pytest.mark.parametrize("dtype", [bool, "u1", "f2", ml_dtypes.bfloat16, "c8", "c16"])
async def test_dtypes_cross_in_both_directions(cpu, dtype):
    array = np.arange(6).astype(dtype)
    async with hs.open_device("cpu") as other:
        shared = await other.from_dlpack(await cpu.device.upload(array))
        assert shared.dtype == array.dtype
        assert np.array_equal(await shared.download(), array)


async def test_kernels_take_half_bfloat16_and_complex_buffers(device):
    source = """
    #include <hip/hip_fp16.h>
    #include <hip/hip_bf16.h>
    extern "C" __global__ void scale(__half* h, __hip_bfloat16* b, float2* c, __half by_h,
                                     __hip_bfloat16 by_b) {
        int i = threadIdx.x;
        h[i] = __float2half(__half2float(h[i]) * __half2float(by_h));
        b[i] = __float2bfloat16(__bfloat162float(b[i]) * __bfloat162float(by_b));
        c[i] = make_float2(-c[i].y, c[i].x);
    }"""
    arrays = [np.arange(4).astype(dtype) for dtype in ("f2", ml_dtypes.bfloat16, "c8")]
    buffers = [await device.upload(array) for array in arrays]
    async with device.open_stream() as stream:
        await stream.fill(buffers[1][:1], 1.5)
        await stream.launch(
            (await device.compile(source))["scale"], *buffers, 2, 0.5, grid=1, block=4
        )
    assert [(await buffer.download()).tolist() for buffer in buffers] == [
        [0, 2, 4, 6],
        [0.75, 0.5, 1, 1.5],
        [0, 1j, 2j, 3j],
    ]
