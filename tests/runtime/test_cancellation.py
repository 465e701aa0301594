"""Promise 3: what a timeout or a cancellation leaves behind, on every loop."""

import asyncio

import anyio
import numpy as np
import pytest

import hsastream as hs
from tests import loops
from tests.kit import ONE, open_kit
from tests.runtime.test_asyncio import add_up

pytestmark = pytest.mark.loops(*loops.NAMES, "uvloop")


async def assert_no_longer_cancelled():
    await anyio.lowlevel.checkpoint()
    assert loops.current() == "trio" or not asyncio.current_task().cancelling()


async def test_each_loop_cancels_in_its_own_way():
    heard = []
    async with loops.cancel_scope() as scope:
        scope.cancel()
        for _ in range(2):
            try:
                await anyio.sleep(0.001)
            except anyio.get_cancelled_exc_class() as error:
                heard.append(type(error).__name__)
    once = ["CancelledError"]
    assert heard == {"trio": ["Cancelled"] * 2, "anyio": once * 2}.get(loops.current(), once)


async def test_tasks_share_a_device_and_a_timeout_spoils_only_its_own_output(kit):
    results, out = {}, await kit.ints()

    async def request(number):
        results[number] = await add_up(kit, number)

    async with loops.task_group() as group:
        for number in range(30):
            group.start_soon(request, number)
        async with loops.cancel_scope() as scope, kit.device.open_stream() as stream:
            await kit.store(stream, out, 1, after=kit.device.signal(1))
            scope.deadline = anyio.current_time()
        assert scope.cancelled_caught
        with pytest.raises(hs.Discarded):
            await out.download()
        await assert_no_longer_cancelled()
    assert results == {number: number for number in range(30)}


async def test_a_timeout_leaves_the_work_running_and_other_waiters_waiting(kit):
    async with kit.device.open_stream() as stream:
        gate, out, array = await kit.hold(stream), await kit.ints(), np.int32([-1])
        future = await kit.store(stream, out, 5)
        waits = [future.wait, stream.wait_idle, out.wait_idle, out.download]
        async with loops.task_group() as group:
            group.start_soon(future.wait)
            for wait in [*waits, kit.device.signal(1).wait, lambda: stream.copy(array, out)]:
                async with loops.cancel_scope(0.005) as scope:
                    await wait()
                assert scope.cancelled_caught
            gate.open()
            group.start_soon(stream.wait_idle)
            await future
        assert (await out.download(), array) == ([5], [-1])


async def test_a_task_that_was_just_cancelled_queues_nothing(surviving):
    async with open_kit(surviving) as kit, kit.device.open_stream() as stream:
        x, one = await kit.ints(), await kit.device.upload(np.int32([1]))
        for call in [
            lambda: kit.add(stream, x, 1),
            lambda: stream.fill(x, 1),
            lambda: stream.copy(x, one),
            lambda: stream.copy(x, np.int32([1])),
        ]:
            async with loops.cancel_scope() as scope:
                await loops.cancel_now(scope)
                await call()
            assert scope.cancelled_caught
        assert await x.download() == [0]


async def test_a_timeout_around_a_whole_device_is_a_timeout(surviving):
    async with loops.cancel_scope() as scope, open_kit(surviving) as kit:
        await kit.device.open_stream().launch(kit["nothing"], **ONE, after=kit.device.signal(1))
        scope.deadline = anyio.current_time()
    assert scope.cancelled_caught
    await assert_no_longer_cancelled()


@pytest.mark.parametrize("during", ["open", "close"])
async def test_cancelling_a_task_that_opens_or_closes_releases_the_device(surviving, during):
    async def use(reached, devices):
        if during == "open":
            reached.set()
        async with hs.open_device(surviving) as device:
            devices.append(device)
            device.zeros(1000, np.int32)
            reached.set()
            if during == "open":
                await anyio.sleep_forever()

    for turns in range(5):
        reached, devices = anyio.Event(), []
        async with loops.task_group() as group:
            group.start_soon(use, reached, devices)
            await reached.wait()
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            group.cancel()
        assert loops.current() == "trio" or asyncio.all_tasks() == {asyncio.current_task()}
        for device in devices:
            with pytest.raises(hs.ClosedResourceError):
                device.signal()
