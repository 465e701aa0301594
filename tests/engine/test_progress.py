"""Promises 1, 7 and 9: nothing is held up by work that it does not need, or by what has gone."""

import contextlib

import anyio
import numpy as np
import pytest

import hsastream as hs
from hsastream.engine import queues
from tests import loops
from tests.kit import ONE, open_kit, until

pytestmark = pytest.mark.loops("trio", "asyncio")

WORKER = r"""
#include <hsastream/rpc.h>
__global__ void worker() { while (hs_call(1) > 0); }
__global__ void say() { printf("hello\n"); }
"""


@pytest.mark.parametrize("queues", [2, 4])
@pytest.mark.parametrize("endless", ["worker", "gate", "gate with many waiting"])
async def test_short_requests_pass_a_kernel_that_never_ends(backend, endless, queues):
    stop = anyio.Event()

    async def request(kit):
        out = kit.device.zeros(1, np.int32)
        async with kit.device.open_stream() as stream:
            for _ in range(3):
                await kit.add(stream, out, 1)
        assert await out.download() == [3]

    async with (
        open_kit(backend, queues=queues) as kit,
        kit.device.open_stream(handlers={1: stop.wait}) as stream,
    ):
        if endless == "worker":
            held = await stream.launch((await kit.device.compile(WORKER))["worker"], **ONE)
        else:
            held = (gate := await kit.hold(stream)).future
        for _ in range(20 if "many" in endless else 0):
            await kit.device.open_stream().launch(kit["nothing"], **ONE, after=held)
        with anyio.fail_after(30):
            async with anyio.create_task_group() as group:
                for _ in range(40):
                    group.start_soon(request, kit)
        assert not held.done()
        stop.set() if endless == "worker" else gate.open()


async def test_streams_that_wait_leave_a_queue_for_others(backend):
    async with open_kit(backend, queues=4) as kit:
        gates = [await kit.hold(kit.device.open_stream()) for _ in range(2)]
        for gate in gates * 3:
            await kit.device.open_stream().launch(kit["nothing"], **ONE, after=gate.future)
        with anyio.fail_after(30):
            await kit.device.open_stream().run(kit["nothing"], **ONE)


@pytest.mark.parametrize("mebibytes", [[65], [40, 40], [8] * 10], ids=str)
async def test_copies_from_arrays_never_wait_for_their_stream(kit, mebibytes):
    go, buffers = kit.device.signal(1), []
    with anyio.fail_after(60):
        async with kit.device.open_stream() as stream:
            await stream.launch(kit["nothing"], **ONE, after=go)
            for value, size in enumerate(mebibytes, 1):
                array = np.full(size << 17, value, np.int64)
                buffers.append(kit.device.empty_like(array))
                await stream.copy(buffers[-1], array)
                array[:] = 0
            go.set(0)
    for value, buffer in enumerate(buffers, 1):
        assert (await buffer.download() == value).all()


@pytest.mark.parametrize("free", range(3))
async def test_a_refused_launch_leaves_nothing_behind(kit, free):
    count, signal = await kit.ints(), kit.device.signal(5)
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        other, own = await kit.hold(one), await kit.hold(two)
        for _ in range(queues.PENDING_LIMIT - 1 - free):
            two.launch_nowait(kit["nothing"], **ONE)
        with pytest.raises(hs.ArgumentError):
            two.launch_nowait(kit["tally"], count, 0, **ONE, after=[other.future, None])
        with pytest.raises(hs.ArgumentError):
            two.launch_nowait(kit["tally"], count, 0.5, **ONE, after=other.future, signal=signal)
        for _ in range(free):
            two.launch_nowait(kit["nothing"], **ONE)
        with pytest.raises(hs.WouldBlock):
            two.launch_nowait(kit["tally"], count, 0, **ONE, after=other.future, signal=signal)
        own.open()
        with anyio.fail_after(30):
            await two.run(kit["nothing"], **ONE)
        assert (await count.download(), signal.value) == ([0], 5)
        other.open()


@pytest.mark.parametrize("closed", ["before", "after"])
async def test_a_signal_of_a_closed_device_discards_what_it_holds(kit, closed):
    out = await kit.ints()
    with anyio.fail_after(30), pytest.raises((hs.Discarded, hs.ClosedResourceError)):
        async with kit.device.open_stream() as stream:
            async with hs.open_device("cpu") as other:
                signal = other.signal(1)
                if closed == "after":
                    await kit.store(stream, out, 1, after=signal)
            if closed == "before":
                await kit.store(stream, out, 1, after=signal)
    if closed == "after":
        with pytest.raises(hs.Discarded):
            await out.download()


@loops.each
@pytest.mark.parametrize("kind", ["on_print", "handlers"])
@pytest.mark.parametrize("leaving", ["cancelled", "exception"])
async def test_a_hook_with_tasks_of_its_own_is_stopped_quietly(backend, kind, leaving):
    started, stopped = anyio.Event(), []

    async def hook(*_):
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(anyio.sleep_forever)
                started.set()
                await anyio.sleep_forever()
        finally:
            stopped.append(True)

    async with hs.open_device(backend, grace=60) as device:
        kernel = (await device.compile(WORKER))["say" if kind == "on_print" else "worker"]
        hooks = {kind: hook if kind == "on_print" else {1: hook}}
        with contextlib.suppress(KeyError):
            async with loops.cancel_scope() as scope, device.open_stream(**hooks) as stream:
                await stream.launch(kernel, **ONE)
                await started.wait()
                if leaving == "exception":
                    raise KeyError
                scope.cancel()
        await until(lambda: stopped)


@loops.each
async def test_fills_and_copies_yield_on_a_budget(kit):
    x, y, turns = await kit.ints(), await kit.ints(), []

    async def bystander():
        while True:
            turns.append(None)
            await anyio.lowlevel.checkpoint()

    async with kit.device.open_stream() as stream, loops.task_group() as group:
        group.start_soon(bystander)
        for queue in (lambda: stream.fill(x, 1), lambda: stream.copy(y, x)):
            await stream.wait_idle()
            turns.clear()
            for _ in range(320):
                await queue()
            assert 4 <= len(turns) < 100
        group.cancel()
