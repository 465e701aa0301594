"""hsastream as a guest of asyncio."""

import asyncio
import contextvars

import pytest
import trio

import hsastream as hs
from tests.kit import ONE, open_kit

REQUEST = contextvars.ContextVar("REQUEST")


def test_results_errors_and_context_cross_over(backend):
    async def work(value):
        async with open_kit(backend) as kit, kit.device.open_stream() as stream:
            out = await kit.ints()
            await kit.store(stream, out, value)
            return REQUEST.get(), int((await out.download())[0])

    async def main():
        REQUEST.set("mine")
        assert await hs.from_asyncio(work, 3) == ("mine", 3)
        with pytest.raises(hs.ArgumentError, match="out of range"):
            await hs.from_asyncio(work, 2**40)

    for _ in range(2):
        asyncio.run(main())


def test_many_requests_share_a_device_and_one_can_time_out(backend):
    unwound = []

    async def request(kit, number):
        async with kit.device.open_stream() as stream:
            out = await kit.ints()
            for _ in range(number):
                await kit.add(stream, out, 1)
        return int((await out.download())[0])

    async def stuck(kit):
        try:
            async with kit.device.open_stream() as stream:
                await stream.launch(kit["nothing"], **ONE, after=kit.device.signal(1))
        except trio.Cancelled:
            unwound.append(True)
            raise

    async def main():
        async with hs.enter_from_asyncio(open_kit(backend)) as kit:
            requests = asyncio.gather(*(hs.from_asyncio(request, kit, n) for n in range(100)))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(hs.from_asyncio(stuck, kit), 0.2)
            assert unwound == [True]
            assert await requests == list(range(100))
        with pytest.raises(trio.ClosedResourceError):
            kit.device.empty(1, "i4")

    asyncio.run(main())


def test_errors_cross_a_held_device_in_both_directions():
    async def main():
        with pytest.raises(hs.DeviceUnavailable):
            async with hs.enter_from_asyncio(hs.open_device("tpu")):
                pass
        with pytest.raises(KeyError):
            async with hs.enter_from_asyncio(hs.open_device("cpu")) as device:
                raise KeyError
        assert device._scheduler.closed

    asyncio.run(main())


def test_a_loop_that_ends_with_a_call_running_unwinds_it():
    unwound = []

    async def forever():
        try:
            async with hs.open_device("cpu"):
                unwound.append(False)
                await trio.sleep_forever()
        finally:
            unwound.append(True)

    async def main():
        task = asyncio.create_task(hs.from_asyncio(forever))
        while not unwound:
            await asyncio.sleep(0.001)
        return task

    assert asyncio.run(main()).cancelled()
    assert unwound == [False, True]


def test_plain_asyncio_is_told_what_to_do():
    async def main():
        with pytest.raises(RuntimeError, match="from_asyncio"):
            async with hs.open_device("cpu"):
                pass
        async with hs.enter_from_asyncio(open_kit("cpu")) as kit:
            stream, buffer = kit.device.open_stream(), kit.device.zeros(1, "i4")
            future = stream.launch_nowait(kit["nothing"], **ONE)
            for call in (
                lambda: stream.launch(kit["nothing"], **ONE),
                lambda: stream.fill(buffer, 1),
                lambda: kit.device.compile(""),
                future.wait,
                buffer.download,
                stream.wait_idle,
            ):
                with pytest.raises(RuntimeError, match="from_asyncio"):
                    await call()

    asyncio.run(main())
