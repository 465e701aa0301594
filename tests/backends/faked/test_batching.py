"""A backlog of short kernels goes to the driver as graphs, and gives the same values."""

import itertools

import anyio
import numpy as np

from tests import fake_cuda
from tests.kit import ONE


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
