"""A cancellation that is held back is raised once, and one from elsewhere loses no work."""

import asyncio
import threading

import anyio
import numpy as np
import pytest

import hsastream as hs
from hsastream.engine.engine import Engine
from tests import loops
from tests.kit import ONE, open_kit, shrink_copies, until
from tests.optional import needs

CALLS = """#include <hsastream/rpc.h>
__global__ void ask(int* out) { *out = hs_call(1); }
__global__ void say() { printf("a"); printf("b"); }"""


async def turns():
    """A stray cancellation would be raised here."""
    for _ in range(5):
        await anyio.lowlevel.checkpoint()


async def cancel_and_open(scope, reached, gate):
    await until(reached.is_set)
    scope.cancel()
    await turns()
    gate.set()


@loops.each
@pytest.mark.parametrize("method", ["__init__", "release"])
async def test_opening_and_closing_keep_a_cancellation_in_its_scope(monkeypatch, method):
    reached, gate, engines = threading.Event(), threading.Event(), []
    real = getattr(Engine, method)

    def held(engine, *args, **options):
        reached.set()
        gate.wait()
        real(engine, *args, **options)
        engines.append(engine)

    monkeypatch.setattr(Engine, method, held)
    async with loops.task_group() as group:
        async with loops.cancel_scope() as scope:
            group.start_soon(cancel_and_open, scope, reached, gate)
            async with hs.open_device("cpu"):
                pass
        await turns()
    assert scope.cancelled_caught or (method, loops.current()) == ("release", "trio")
    assert [(engine.closed, engine.calls.wake_fd) for engine in engines] == [(True, -1)]


@loops.each
async def test_a_tensor_launch_is_cancelled_after_its_work_and_only_once():
    tensor = needs("torch").zeros(1)
    reached, gate = threading.Event(), threading.Event()

    def call(_):
        reached.set()
        gate.wait()
        tensor.add_(1)

    async with hs.open_device("cpu") as device, loops.task_group() as group:
        stream = device.open_stream()
        async with loops.cancel_scope() as scope:
            group.start_soon(cancel_and_open, scope, reached, gate)
            await stream.launch(device.external(call, writes=[tensor]))
        before = tensor.item()
        await turns()
        await stream.wait_idle()
        assert scope.cancelled_caught and (before, tensor.item()) == (1, 1)


def cancel_all_others():
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()


async def sweep_until(condition):
    while not condition():
        cancel_all_others()
        await asyncio.sleep(0)


@pytest.mark.loops("asyncio")
async def test_cancelling_every_task_does_not_touch_an_external_call(device):
    calls, go = [], device.signal(1)
    async with device.open_stream() as stream:
        future = await stream.launch(device.external(calls.append), after=go)
        go.set(0)
        await sweep_until(future.done)
        await future
    assert len(calls) == 1


@pytest.mark.loops("asyncio")
@pytest.mark.parametrize("delay", range(0, 12, 2))
async def test_cancelling_every_task_loses_no_background_copy(monkeypatch, delay):
    shrink_copies(monkeypatch, 256)
    values = np.arange(2000, dtype=np.int32)
    async with hs.open_device("cpu") as one, hs.open_device("cpu") as two:
        source, target = await one.upload(values), two.zeros(2000, np.int32)
        async with one.open_stream() as stream:
            await stream.copy(target, source)
            for _ in range(delay):
                await asyncio.sleep(0)
            cancel_all_others()
        assert np.array_equal(await target.download(), values)


@pytest.mark.loops("asyncio")
async def test_cancelling_every_task_fails_a_waiting_handler_aloud():
    async with open_kit("cpu") as kit:
        ask, reached = (await kit.device.compile(CALLS))["ask"], asyncio.Event()

        async def handler():
            reached.set()
            await asyncio.Event().wait()

        with pytest.raises(RuntimeError, match="cancelled from elsewhere"):
            async with kit.device.open_stream(handlers={1: handler}) as stream:
                await stream.launch(ask, await kit.ints(), **ONE)
                await reached.wait()
                cancel_all_others()


@pytest.mark.loops("asyncio")
async def test_a_hook_that_is_cancelled_from_elsewhere_still_hears_the_rest():
    heard = []

    async def hook(message):
        heard.append(message.text)
        if len(heard) == 1:
            await asyncio.Event().wait()

    async with hs.open_device("cpu") as device:
        say = (await device.compile(CALLS))["say"]
        with pytest.raises(RuntimeError, match="cancelled from elsewhere"):
            async with device.open_stream(on_print=hook) as stream:
                await stream.launch(say, **ONE)
                await until(lambda: heard)
                cancel_all_others()
    assert heard == ["a", "b"]


class Stop(BaseException):
    pass


@loops.each
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("kind", [asyncio.CancelledError, GeneratorExit, Stop])
async def test_any_exception_of_an_external_call_is_raised_as_an_error(device, kind, held):
    def call(_):
        raise kind

    go = device.signal(int(held))
    with pytest.raises(Stop if kind is Stop else RuntimeError) as caught:
        async with device.open_stream() as stream:
            await stream.launch(device.external(call), after=go)
            go.set(0)
    assert kind is Stop or type(caught.value.__cause__) is kind
