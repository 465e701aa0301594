"""Promises 2, 8 and 9: memory is given back, costs grow in step, and the loop is spared."""

import contextlib
import gc
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import trio
import trio.testing

import hsastream as hs
from hsastream.native._launch import unwrap
from hsastream.transfers import fills, staging
from tests import vgpu
from tests.conftest import require
from tests.kit import ONE, open_kit, run_script, until


@pytest.mark.parametrize("size", [16, 4096])
async def test_many_small_transfers_at_once_hold_little_memory(device, size):
    async def request(value):
        assert (
            await (await device.upload(np.full(size, value, np.uint8))).download() == value
        ).all()

    async with trio.open_nursery() as nursery:
        for number in range(1000):
            nursery.start_soon(request, number % 256)
    assert device.statistics().pool_bytes <= 16 << 20


@pytest.mark.parametrize("size", [1, 3000, 64 << 10, 256 << 10, (256 << 10) + 1, 3 << 20])
async def test_the_pool_keeps_its_bound_for_every_block_size(device, size):
    bound = unwrap(device).engine.resources.pool.most_cached = 2 << 20
    blocks = [device.empty(size, np.uint8) for _ in range(4 * bound // max(size, 256) + 2)]
    assert device.statistics().pool_bytes > 3 * bound
    del blocks
    await until(lambda: device.statistics().pool_bytes <= bound)


@pytest.mark.parametrize("size", [256 << 10, 5 << 20])
async def test_an_empty_pool_is_not_out_of_memory(size):
    require("hsa")
    if not vgpu.active():
        pytest.skip("it fills the GPU, which other tests and the desktop share")
    async with hs.open_device("hsa") as device:
        memory = device.limits.memory_bytes
        tiles = [device.empty(size, np.uint8) for _ in range(memory * 7 // 10 // size)]
        del tiles
        assert device.empty(memory // 2, np.uint8).nbytes == memory // 2


async def test_memory_and_modules_are_given_back_while_a_kernel_runs():
    async with open_kit("cpu") as kit, kit.device.open_stream() as stream:
        device, gate = kit.device, await kit.hold(stream)
        bound = unwrap(device).engine.resources.pool.most_cached = 4 << 20
        for mebibytes in range(2, 12):
            async with device.open_stream() as other:
                await other.fill(device.empty(mebibytes << 20, np.uint8), 1)
        for _ in range(20):
            module = await device.compile("__global__ void dropped() {}")
            async with device.open_stream() as other:
                await other.launch(module["dropped"], **ONE)
        before = mapped_modules()
        del module, other
        gc.collect()
        await until(lambda: device.statistics().pool_bytes <= bound + (2 << 20))
        await until(lambda: mapped_modules() < before)
        assert not gate.future.done()
        gate.open()


def mapped_modules():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return len({line.split()[4] for line in lines if "memfd:kernels" in line})


@pytest.mark.parametrize("what", ["variable", "slice of a variable", "buffer"])
def test_an_export_outlives_its_module_and_its_device(what):
    script = f"""
    import gc
    SOURCE = "__device__ int bins[4]; __global__ void count() {{ bins[threadIdx.x] = 7; }}"

    async def main():
        async with hs.open_device() as device, device.open_stream() as stream:
            module = await device.compile(SOURCE)
            bins = module.variable("bins", np.int32)
            await stream.run(module["count"], grid=1, block=4, uses=[bins])
            await stream.copy(copy := device.empty_like(bins), bins)
            choices = {{"variable": bins, "slice of a variable": bins[2:], "buffer": copy}}
            return np.from_dlpack(choices[{what!r}])

    array = trio.run(main)
    gc.collect()
    print(array[-2:])
    """
    assert run_script("cpu", script).stdout == "[7 7]\n"


async def test_large_host_zeros_are_cleared_off_the_loop(device, monkeypatch):
    size = 8 * staging.ON_LOOP_BYTES
    await device.upload(np.ones(size, np.uint8), "host")
    views, host_view = [], staging.host_view
    with monkeypatch.context() as patch:
        patch.setattr(fills, "host_view", lambda *args: views.append(args) or host_view(*args))
        large, small = device.zeros(size, np.uint8, "host"), device.zeros(1, np.uint8, "host")
    assert [args[0].nbytes for args in views] == [1]
    assert not np.asarray(large).any() and not np.asarray(small).any()


def test_closing_at_once_keeps_the_exception(surviving):
    class Loaded(trio.abc.Instrument):
        def before_task_step(self, task):
            time.sleep(0.002)  # lets the device's threads get ahead, as on a busy machine

    async def main():
        async with hs.open_device(surviving):
            raise KeyError

    for _ in range(10):
        with pytest.raises(KeyError):
            trio.run(main, instruments=[Loaded()])


async def cancel_readers(kit, n):
    x, out, go = await kit.ints(), await kit.ints(n), kit.device.signal(1)
    async with kit.device.open_stream() as slow:
        await kit.store(slow, x, 1, after=go)
        for index in range(n):
            with contextlib.suppress(KeyError):
                async with kit.device.open_stream() as stream:
                    await stream.launch(kit["mix"], out[index : index + 1], x, 0, 1, **ONE)
                    raise KeyError
        go.set(0)


async def discard_unordered_launches(kit, n):
    counter, never = hs.unordered(await kit.ints()), kit.device.signal(1)
    for _ in range(n):
        with contextlib.suppress(KeyError):
            async with kit.device.open_stream() as stream:
                await stream.launch(kit["tally"], counter, 0, **ONE, after=never)
                raise KeyError


async def import_and_export(kit, n):
    kept = [np.from_dlpack(await kit.device.from_dlpack(np.zeros(4))) for _ in range(n)]
    kept += [np.from_dlpack(kit.device.empty(4, np.int32)) for _ in range(n)]
    for array in kept:
        await kit.device.from_dlpack(array)


async def wait_for_distinct_bounds(kit, n):
    signal = kit.device.signal(0)
    async with trio.open_nursery() as nursery:
        for bound in range(n):
            nursery.start_soon(lambda bound=bound: signal.wait(ge=bound + 1))
        await trio.testing.wait_all_tasks_blocked()
        for _ in range(n):
            signal.add(1)


async def follow_a_long_list(kit, n):
    signals = [kit.device.signal(1) for _ in range(n)]
    async with kit.device.open_stream() as stream:
        await stream.launch(kit["nothing"], **ONE, after=signals)
        for signal in reversed(signals):
            signal.set(0)


async def hold_many_streams(kit, n):
    go, x = kit.device.signal(1), await kit.ints()
    futures = [
        await kit.device.open_stream().launch(
            kit["mix"], await kit.ints(), x, 0, 1, **ONE, after=go
        )
        for _ in range(n)
    ]
    go.set(0)
    for future in futures:
        await future


GROWING = [cancel_readers, discard_unordered_launches, import_and_export]
GROWING += [wait_for_distinct_bounds, follow_a_long_list, hold_many_streams]


@pytest.mark.parametrize("grow", GROWING)
async def test_ten_times_as_many_take_about_ten_times_the_calls(grow):
    async def calls(n):
        count = 0

        def profile(frame, event, _):
            nonlocal count
            count += frame.f_globals.get("__name__", "").startswith("hsastream.")

        async with open_kit("cpu") as kit:
            try:
                sys.setprofile(profile)
                await grow(kit, n)
            finally:
                sys.setprofile(None)
        return count

    assert await calls(600) < 20 * await calls(60)
