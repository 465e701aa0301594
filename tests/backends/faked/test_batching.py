"""A backlog of short kernels goes to the driver as graphs, and gives the same values."""

import itertools

import anyio
import numpy as np

from tests import fake_cuda
from tests.kit import ONE, until


async def run_backlog(kit, stream):
    """Two kernels in turn, with arguments that change. Gives the driver calls that it took."""
    out, one, expected = await kit.ints(), await kit.device.upload(np.ones(1, np.int32)), 0
    with fake_cuda.counting() as made:
        gate = await kit.hold(stream)
        for n in range(400):
            await stream.launch(kit["mix"], out, one, n, 1, **ONE)
            await stream.launch(kit["add"], out, n, 1, **ONE)
            expected = (expected * 31 + 1 + 2 * n) % 2**32
        gate.open()
        assert (await out.download()).view(np.uint32) == [expected]
    return made


async def test_a_backlog_takes_fewer_launches_than_it_has_kernels(kit, stream):
    with anyio.fail_after(60):  # a kernel joins a batch only once it has been seen to be short
        while not (made := await run_backlog(kit, stream))["cuGraphLaunch"]:
            pass
    assert made["cuGraphLaunch"] + made["cuLaunchKernel"] < 800


async def test_a_batch_that_the_driver_refuses_goes_out_one_by_one(kit, stream):
    with fake_cuda.refusing("cuGraphExecKernelNodeSetParams_v2"), anyio.fail_after(60):
        while not (made := await run_backlog(kit, stream))["cuGraphExecKernelNodeSetParams"]:
            pass
    assert (made["cuGraphLaunch"], made["cuLaunchKernel"]) == (0, 801)


async def test_a_request_with_small_copies_goes_out_as_one_launch(kit, stream):
    x, frame = await kit.ints(64), np.arange(64, dtype=np.int32)

    async def request(salt):
        with fake_cuda.counting() as made:
            await stream.copy(x, frame + salt)
            for _ in range(6):
                await kit.add(stream, x, 1)
            assert (await x.download() == frame + salt + 6).all()
        return made

    with anyio.fail_after(60):
        for salt in itertools.count():
            if (made := await request(salt))["cuGraphLaunch"] and not made["cuMemcpyAsync"]:
                break
    assert made["cuGraphLaunch"] + made["cuLaunchKernel"] < 8


async def test_a_kernel_that_spins_holds_back_no_earlier_launch(kit, stream):
    source = """extern "C" __global__ void spin(long long address, const volatile int*) {
        volatile int* words = (volatile int*)address;
        for (words[1] = 1; !words[0];) {}
    }"""
    spin, x, words = (await kit.device.compile(source))["spin"], await kit.ints(), np.ones(2, "i4")
    spinning = spin.bind(words.ctypes.data, None, **ONE)  # no argument shows that it may wait
    storing, nothing = kit["store"].bind(x, 1, 1, **ONE), kit["nothing"].bind(**ONE)
    for work in spinning, storing, nothing:  # so that each is known to be short
        await stream.run(work)
        for _ in range(100):
            await stream.launch(work)
        await stream.run(work)
    words[:] = 0
    gate = await kit.hold(stream)
    for work in *[nothing] * 300, *[storing] * 10, spinning:  # the last ones stay in the ring
        await stream.launch(work)
    gate.open()
    try:
        await until(lambda: words[1])  # so the batches were cut before anybody asked
        with anyio.fail_after(20):
            assert await x.download() == [1]
    finally:
        words[0] = 1
        await stream.wait_idle()
