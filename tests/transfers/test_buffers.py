"""Buffers, copies and fills."""

import gc

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.native._launch import unwrap
from tests import loops
from tests.kit import ONE, open_kit, shrink_copies


@pytest.fixture(params=["whole", "chunked"])
def chunks(request, monkeypatch):
    if request.param == "chunked":
        shrink_copies(monkeypatch, 200)


def views():
    base = np.arange(6 * 7 * 20, dtype=np.int32).reshape(6, 7, 20)
    return [base, base.T, base[::2, 1:, ::-3], base[2, 3, 4:5].reshape(()), base[:0], base[..., 0]]


async def test_strided_arrays_give_numpys_answer(device, chunks):
    async with device.open_stream() as stream:
        for index, source in enumerate(views()):
            target = views()[index]
            assert np.array_equal(await (await device.upload(source)).download(), source)
            buffer = device.empty_like(source)
            await stream.copy(buffer, np.array(-source))
            whole = target.base.copy()
            await stream.copy(target, buffer)
            assert np.array_equal(target, -source)
            assert (target.base != whole).sum() == np.count_nonzero(source)


async def test_every_kind_of_dtype_survives(device):
    record = np.dtype([("a", "u1"), ("b", "f8", (2,))])
    for dtype in (bool, "i1", "u2", "f2", "c16", ">f4", "S3", "M8[s]", record):
        array = np.arange(1, 6).astype(dtype)
        assert np.array_equal(await (await device.upload(array)).download(), array)
    with pytest.raises(hs.ArgumentError, match="plain values"):
        await device.upload(np.array([None]))


async def test_slices_and_views_share_memory(kit):
    buffer = kit.device.zeros((4, 6), np.int32)
    expected = np.zeros((4, 6), np.int32)
    async with kit.device.open_stream() as stream:
        await kit.store(stream, buffer[1:3], 1)
        await kit.store(stream, buffer[-1][2:], 2)
        await stream.fill(buffer.reshape(-1)[3:8].view(np.uint8), 1)
    expected[1:3], expected[-1, 2:], expected.flat[3:8] = 1, 2, 0x01010101
    assert np.array_equal(await buffer.download(), expected)
    assert (buffer[3:1].shape, buffer[2:99].shape, len(buffer)) == ((0, 6), (2, 6), 4)
    for index in (slice(None, None, 2), (0, 1), "a"):
        with pytest.raises(hs.ArgumentError, match="contiguous"):
            buffer[index]
    with pytest.raises(IndexError):
        buffer[4]


@pytest.mark.parametrize("memory", ["device", "host"])
async def test_fill(device, memory):
    record = np.dtype([("a", "u1"), ("b", "<u2")])
    cases = [("u1", 7), ("i2", -2), ("f4", 1.5), ("f8", np.pi), ("c16", 1 + 2j), (record, (1, 515))]
    async with device.open_stream() as stream:
        for dtype, value in cases:
            for n in (3, 30_001):
                buffer, expected = device.zeros(n, dtype, memory), np.zeros(n, dtype)
                await stream.fill(buffer[1:-1], value)
                expected[1:-1] = value
                assert np.array_equal(await buffer.download(), expected)


async def test_bad_copies_and_fills_are_refused(device):
    buffer, frozen = device.zeros((2, 3), np.int32), np.zeros((2, 3), np.int32)
    frozen.flags.writeable = False
    async with device.open_stream() as stream:
        for target, source, message in [
            (buffer, np.zeros((2, 3)), "float64 into int32"),
            (buffer, np.zeros((3, 2), np.int32), r"\(3, 2\) into \(2, 3\)"),
            (buffer, [[1] * 3] * 2, "not list"),
            (frozen, buffer, "read-only"),
            (frozen.copy(), frozen, "must be a Buffer"),
        ]:
            with pytest.raises(hs.ArgumentError, match=message):
                await stream.copy(target, source)
        for value in (1.5, 2**31, np.int64(2**40), "1", None, [1, 2], float("nan")):
            with pytest.raises(hs.ArgumentError, match="cannot fill"):
                await stream.fill(buffer, value)
        for dtype, value in [("S2", b"abc"), ("i4,i4", (1.5, 2)), ("f4", b"1.5"), ("f2", 1e9)]:
            with pytest.raises(hs.ArgumentError, match="cannot fill"):
                await stream.fill(device.empty(2, dtype), value)
    with pytest.raises(hs.ArgumentError, match=r"stream\.copy"):
        await device.upload(device.empty(1, np.int32, memory="host"))
    for shape in (-1, (2, 1.0), None):
        with pytest.raises(hs.ArgumentError, match="shape"):
            device.empty(shape, np.int32)


async def test_overlapping_copies_act_as_in_numpy(device):
    expected = np.arange(5000, dtype=np.int32)
    buffer = await device.upload(expected)
    async with device.open_stream() as stream:
        await stream.copy(buffer[1:], buffer[:-1])
        await stream.copy(buffer[:-7], buffer[7:])
    expected[1:] = expected[:-1]
    expected[:-7] = expected[7:]
    assert np.array_equal(await buffer.download(), expected)


async def test_an_array_is_not_read_after_copy_returns(kit):
    array, buffer = np.arange(100, dtype=np.int32), await kit.ints(100)
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        await stream.copy(buffer, array)
        array[:] = -1
        gate.open()
    assert list(await buffer.download()) == list(range(100))


@loops.each
async def test_an_array_is_not_written_after_copy_is_cancelled(kit, chunks):
    array, buffer = np.full(500, -1, np.int32), await kit.ints(500)
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        async with loops.cancel_scope(0.02) as scope:
            await stream.copy(array, buffer)
        gate.open()
        await kit.store(stream, buffer, 3)
    assert scope.cancelled_caught
    assert (array == -1).all()
    assert (await buffer.download() == 3).all()


async def test_a_download_is_not_torn_by_a_later_write(kit, chunks):
    buffer, seen = await kit.ints(2000), []

    async def download():
        seen.append(await buffer.download())

    async with kit.device.open_stream() as stream, trio.open_nursery() as nursery:
        nursery.start_soon(download)
        value = 0
        while not seen:
            value += 1
            await stream.fill(buffer, value)
    assert len(set(seen[0])) == 1


@loops.each
@pytest.mark.parametrize("timed_out", [False, True])
async def test_a_dropped_buffer_is_not_reused_under_a_kernel(kit, timed_out):
    device = kit.device
    gc.collect()  # on cuda, to free an earlier device's pinned memory would wait for the gate
    await kit.ints()
    async with device.open_stream() as stream, device.open_stream() as other:
        gate = await kit.hold(stream)
        before = device.statistics().pool_used_bytes
        x = device.empty(1000, np.int32)
        address = x.address
        await kit.store(stream, x, 1)
        write = await kit.store(stream, x, 1)
        if timed_out:
            async with loops.cancel_scope(0.01):
                await write
        del x
        gc.collect()
        y = device.empty(1000, np.int32)
        await (await kit.store(other, y, 2))
        gate.open()
        await write
        assert (await y.download() == 2).all()
        del y
        assert device.statistics().pool_used_bytes == before
        again = [device.empty(1000, np.int32) for _ in range(2)]
        assert address in [buffer.address for buffer in again]


async def test_a_dropped_module_stays_loaded_for_its_kernels(kit):
    out = await kit.ints()
    module = await kit.device.compile('extern "C" __global__ void put(int* p) { *p = 9; }')
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        await stream.launch(module["put"], out, **ONE)
        del module
        gc.collect()
        await trio.testing.wait_all_tasks_blocked()
        gate.open()
    assert await out.download() == [9]


async def test_a_host_view_is_live_and_outlives_the_device(backend):
    async with open_kit(backend) as kit:
        buffer = kit.device.zeros(8, np.int32, memory="host")
        view = np.asarray(buffer[4:])
        async with kit.device.open_stream() as stream:
            await kit.store(stream, buffer, 5)
        del buffer
        np.asarray(kit.device.empty(8, np.int32, memory="host"))[:] = 0
        with pytest.raises(hs.ArgumentError, match="download"):
            np.asarray(kit.device.empty(1, np.int32))
    gc.collect()
    assert list(view) == [5] * 4


async def test_the_pool_reuses_memory_and_reports_running_out(device):
    for _ in range(50):
        device.empty(3 << 20, np.uint8)
    assert device.statistics().pool_bytes == 3 << 20
    with pytest.raises(hs.OutOfMemory):
        device.empty(1 << 50, np.uint8)
    assert await device.zeros(1, np.int32).download() == [0]


async def test_the_pool_gives_back_what_it_cannot_justify_keeping(device):
    unwrap(device).engine.resources.pool.most_cached = 4 << 20
    buffers = [device.empty(3 << 20, np.uint8) for _ in range(4)]
    del buffers
    with trio.fail_after(60):
        while device.statistics().pool_bytes > 4 << 20:
            await trio.sleep(0.001)


@pytest.mark.parametrize("side", [4, 20, 40])
@pytest.mark.parametrize("inward", [False, True])
async def test_a_copy_with_a_view_of_its_own_bytes_transposes(device, monkeypatch, side, inward):
    shrink_copies(monkeypatch, 256)
    start = np.arange(side * side, dtype=np.int32).reshape(side, side)
    buffer = await device.upload(start, "host")
    async with device.open_stream() as stream:
        await stream.copy(*(buffer, np.asarray(buffer).T)[:: 1 if inward else -1])
    assert (np.asarray(buffer) == start.T).all()
