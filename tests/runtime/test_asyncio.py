"""Promises 3 and 9 on asyncio: directly, on uvloop, and through trio as its guest."""

import asyncio
import contextlib
import contextvars

import numpy as np
import pytest
import trio
import uvloop

import hsastream as hs
from tests.kit import ONE, open_kit, run_script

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
    launched, unwound = [], []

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
                launched.append(True)
        except trio.Cancelled:
            unwound.append(True)
            raise

    async def main():
        async with hs.enter_from_asyncio(open_kit(backend)) as kit:
            requests = asyncio.gather(*(hs.from_asyncio(request, kit, n) for n in range(100)))
            waiting = asyncio.ensure_future(hs.from_asyncio(stuck, kit))
            while not launched:
                await asyncio.sleep(0.001)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.01)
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
        with pytest.raises(hs.ClosedResourceError):
            device.signal()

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


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


async def add_up(kit, number):
    out = kit.device.zeros(1, np.int32)
    async with kit.device.open_stream() as stream:
        for _ in range(number):
            await kit.add(stream, out, 1)
    return int((await out.download())[0])


def test_hooks_await_asyncio_and_a_failing_one_cancels_its_task_group(backend, run):
    source = """#include <hsastream/rpc.h>
    __global__ void ask(int* out) { *out = hs_call(1); printf("%d", *out); }"""

    async def main():
        items, lines = asyncio.Queue(), asyncio.Queue()
        async with open_kit(backend) as kit:
            ask, out = (await kit.device.compile(source))["ask"], await kit.ints()
            async with kit.device.open_stream(on_print=lines.put, handlers={1: items.get}) as one:
                await one.launch(ask, out, **ONE)
                await items.put(7)
                assert (await lines.get()).text == "7"
            bad = kit.device.open_stream(on_print=lines.put, handlers={1: lambda: 1 / 0})
            with pytest.raises(ExceptionGroup) as caught:
                async with asyncio.TaskGroup() as group:
                    waiter = group.create_task(kit.device.signal(1).wait())
                    group.create_task(bad.run(ask, out, **ONE))
            assert [type(error) for error in caught.value.exceptions] == [ZeroDivisionError]
            assert waiter.cancelled()

    run(main())


@pytest.mark.parametrize("again", [False, True], ids=["once", "at every turn"])
@pytest.mark.parametrize("during", ["open", "close"])
def test_cancellation_while_opening_or_closing_releases_the_device(surviving, run, during, again):
    async def use(reached, devices):
        if during == "open":
            reached.set()
        async with hs.open_device(surviving) as device:
            devices.append(device)
            device.zeros(1000, np.int32)
            reached.set()
            if during == "open":
                await asyncio.Event().wait()

    async def main():
        for turns in range(5):
            reached, devices = asyncio.Event(), []
            task = asyncio.create_task(use(reached, devices))
            await reached.wait()
            for _ in range(turns):
                await asyncio.sleep(0)
            accepted = task.cancel()
            while again and task.cancel():
                await asyncio.sleep(0.001)
            await asyncio.wait([task])
            assert task.cancelled() == accepted
            assert asyncio.all_tasks() == {asyncio.current_task()}
            for device in devices:
                with pytest.raises(hs.ClosedResourceError):
                    device.signal()

    run(main())


@pytest.mark.parametrize("guest", [False, True])
def test_a_second_loop_is_refused_the_first_ones_device_and_can_open_its_own(guest):
    async def other(kit):
        async with asyncio.timeout(30):
            with pytest.raises(RuntimeError, match="loop"):
                await add_up(kit, 1)
            if guest:
                with pytest.raises(RuntimeError, match="another asyncio loop"):
                    await hs.from_asyncio(trio.sleep, 0)
            async with open_kit("cpu") as own:
                assert await add_up(own, 2) == 2

    async def hold(opened, leave):
        async with hs.enter_from_asyncio(open_kit("cpu")) if guest else open_kit("cpu") as kit:
            opened.set_result(kit)
            await leave.wait()

    with contextlib.closing(asyncio.new_event_loop()) as first:
        opened, leave = first.create_future(), asyncio.Event()
        holder = first.create_task(hold(opened, leave))
        kit = first.run_until_complete(opened)
        try:
            asyncio.run(other(kit))
            assert first.run_until_complete(add_up(kit, 3)) == 3
        finally:
            leave.set()
            first.run_until_complete(holder)


@pytest.mark.parametrize("opener", ["asyncio", "trio"])
def test_one_device_serves_asyncio_and_its_trio_guest(surviving, run, opener):
    async def main():
        manager = open_kit(surviving)
        async with hs.enter_from_asyncio(manager) if opener == "trio" else manager as kit:
            guests = [hs.from_asyncio(add_up, kit, n) for n in range(10)]
            results = await asyncio.gather(*guests, *(add_up(kit, n) for n in range(10)))
            assert results == [*range(10)] * 2
            lines = []
            say = (await kit.device.compile('__global__ void say() { printf("hi"); }'))["say"]
            async with kit.device.open_stream(on_print=lines.append) as stream:
                await hs.from_asyncio(lambda: stream.run(say, **ONE))
                await stream.run(say, **ONE)
            assert [line.text for line in lines] == ["hi"] * 2

    run(main())


@pytest.mark.parametrize("runner", ["asyncio", "uvloop"])
@pytest.mark.parametrize("doing", ["waiting", "launching"])
def test_ctrl_c_closes_the_device(surviving, runner, doing):
    script = f"""
    import asyncio, signal, uvloop

    async def main():
        global kit
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGINT)
            while {doing == "launching"}:
                await stream.launch(kit["nothing"], **ONE)
            await stream.run(kit["nothing"], **ONE, after=kit.device.signal(1))

    try:
        {runner}.run(main())
    except KeyboardInterrupt:
        try:
            kit.device.signal()
        except hs.ClosedResourceError:
            print("closed")
    """
    result = run_script(surviving, script)
    assert (result.stdout, result.stderr) == ("closed\n", "")
