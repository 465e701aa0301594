"""Large copies, which end in events and not in marks. These need an NVIDIA GPU."""

import numpy as np
import pytest
import trio

from tests.backends.cuda.test_gpu import needs_a_gpu, opened  # noqa: F401
from tests.kit import ONE, run_script

ITEMS = 1 << 20


async def test_they_finish_while_a_kernel_fills_the_gpu():
    source = """extern "C" __global__ void hog(volatile int* flags) {
        flags[1] = 1;
        while (!flags[0]) __nanosleep(100000);
    }"""
    values = np.arange(ITEMS, dtype=np.int32)
    async with opened() as (device, _), device.open_stream() as one, device.open_stream() as two:
        hog, flags = (await device.compile(source))["hog"], device.zeros(2, np.int32, "host")
        given, middle = await device.upload(values, memory="host"), device.empty(ITEMS, np.int32)
        back = device.empty_like(given)
        view, result = np.asarray(flags), np.asarray(back)
        await one.launch(hog, flags, grid=4 * device.limits.compute_units, block=1024)
        try:
            while not view[1]:
                await trio.lowlevel.checkpoint()
            await two.copy(middle, given)
            await (await two.copy(back, middle))
            assert (result == values).all()
        finally:
            view[0] = 1


async def test_other_streams_follow_them():
    async with opened() as (device, module), device.open_stream() as one:
        host, there = device.zeros(ITEMS, np.int32, "host"), device.empty(ITEMS, np.int32)
        async with device.open_stream() as two:
            for turn in range(300):
                await one.copy(there, host)
                await (one, two)[turn % 2].launch(module["add"], there[-1:], 1, **ONE)
                await two.copy(host, there)
        assert (await host.download())[-1] == 300


@pytest.mark.parametrize("where", ["one", "two"])
def test_a_fault_straight_after_one_names_its_kernel(where):
    script = f"""
    SOURCE = 'extern "C" __global__ void wild(int* x, long long at) {{ *(volatile int*)at = *x; }}'

    async def main():
        try:
            async with hs.open_device() as device:
                wild, there = (await device.compile(SOURCE))["wild"], device.empty(1 << 26, "i4")
                host = device.empty(1 << 26, "i4", "host")
                async with device.open_stream() as one, device.open_stream() as two:
                    await one.copy(there, host)
                    await {where}.run(wild, there, 4096, **ONE)
        except hs.KernelFault as fault:
            print(fault.kernel.name)

    trio.run(main)
    """
    assert run_script("cuda", script).stdout == "wild\n"
