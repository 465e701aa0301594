"""What we do to the real HIP runtime's streams, and to its captures."""

import threading
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from functools import partial

import numpy as np
import pytest
import structlog
import trio

import hsastream as hs
from hsastream.backends.hsa.producer import HipStreams
from hsastream.backends.hsa.runtime import shared_runtime
from hsastream.backends.hsa.visibility import visible_gpus
from tests.backends.hsa.exchange import ExchangeTensor
from tests.backends.hsa.hip_tensor import COUNT, ROCM, Tensor
from tests.backends.hsa.test_external import FILLED, code, let_the_device_run, run
from tests.kit import ONE, open_kit
from tests.vgpu.selftest import hip

__all__ = ["run"]

NULL, LEGACY, PER_THREAD = range(3)
BLOCKING, NON_BLOCKING = range(2)
GLOBAL = 0


def streams_of(index=0):
    return HipStreams(visible_gpus(shared_runtime())[index], index)


@contextmanager
def capture(stream):
    """In HIP's default mode, as `torch.cuda.graph` has it. Fails if the capture was spoiled."""
    hip.call("hipStreamBeginCapture", stream, GLOBAL)
    graph = c_void_p()
    yield graph
    hip.call("hipStreamEndCapture", stream, byref(graph))


async def captures():
    theirs = ExchangeTensor(code())
    async with open_kit("hsa") as kit, kit.device.open_stream() as stream:

        async def add():
            await stream.launch(kit["add"], theirs, 1, COUNT, grid=1, block=COUNT)

        with capture(theirs.stream), pytest.raises(hs.ArgumentError, match="capturing"):
            await add()
        theirs.fill_behind_gate()[0] = 1
        with capture(hip.create("hipStreamCreateWithFlags", NON_BLOCKING)):
            await add()
            await stream.run(kit.device.external(lambda native: None))
    assert theirs.tolist() == (FILLED + 1).tolist()


def test_a_launch_is_refused_only_by_its_own_streams_capture_and_spoils_none(run):
    run(captures)


async def per_thread():
    theirs = ExchangeTensor(code())
    theirs.stream = ExchangeTensor.current[ROCM, 0] = c_void_p(PER_THREAD)
    async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
        gate = theirs.fill_behind_gate()
        async with trio.open_nursery() as nursery:
            add = partial(stream.launch, kit["add"], theirs, 1, COUNT, grid=1, block=COUNT)
            nursery.start_soon(add)
            await let_the_device_run(kit)
            gate[0] = 1
    assert theirs.tolist() == (FILLED + 1).tolist()


def test_a_launch_follows_the_callers_per_thread_stream(run):
    run(per_thread)


async def outlasting():
    theirs = ExchangeTensor(code())
    async with open_kit("hsa", grace=0.01) as kit, kit.device.open_stream() as stream:
        gate, five = kit.gate(), await kit.device.upload(np.int32([5]))
        write = partial(stream.launch, kit["read_behind_gate"], five, theirs, gate.flags, **ONE)
        with pytest.RaisesGroup(hs.StillRunning), structlog.testing.capture_logs():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(write)
                await gate.reached()
                nursery.cancel_scope.cancel()
        gate.open()
    assert theirs.tolist()[0] == 5


def test_a_cancelled_launch_raises_if_its_kernel_outlasts_the_grace(run):
    run(outlasting)


async def null_stream():
    free, tied = (hip.create("hipStreamCreateWithFlags", kind) for kind in (NON_BLOCKING, BLOCKING))
    streams = streams_of()
    for name in (NULL, LEGACY):
        with capture(free):
            if wait := streams.mark(name):
                wait()
        with capture(tied):
            with pytest.raises(hs.ArgumentError, match="capturing"):
                streams.mark(name)
            hip.call("hipGetLastError")


def test_the_null_stream_is_refused_while_a_blocking_stream_is_captured(run):
    run(null_stream)


async def marked(kind):
    theirs, streams = Tensor(code()), streams_of()
    if kind != "own":
        theirs.stream = c_void_p(kind)
    gate = theirs.fill_behind_gate()
    waiter = threading.Thread(target=streams.mark(theirs.stream.value or NULL))
    later = theirs.fill_behind_gate()
    waiter.start()
    waiter.join(0.2)
    early = not waiter.is_alive()
    gate[0] = 1
    waiter.join()
    later[0] = 1
    assert not early
    hip.call("hipDeviceSynchronize")


@pytest.mark.parametrize("kind", ["own", NULL, PER_THREAD])
def test_another_thread_waits_for_the_work_before_a_mark_and_no_more(run, kind):
    run(marked, kind)


async def outlived():
    theirs, streams = Tensor(code()), streams_of()
    assert streams.mark(theirs.stream.value) is None
    gate = theirs.fill_behind_gate()
    first, second = (streams.mark(theirs.stream.value) for _ in range(2))
    with capture(theirs.stream):
        gate[0] = 1
        first()
    hip.call("hipStreamDestroy", theirs.stream)
    second()
    assert theirs.tolist() == FILLED.tolist()


def test_a_marked_stream_may_be_captured_or_destroyed_before_the_wait(run):
    run(outlived)


async def pooled():
    first, other = streams_of(1), streams_of(0)
    made = first.create()
    assert streams_of(1).create() != made
    first.release()
    hip.call("hipStreamQuery", c_void_p(made))
    assert other.create() != made
    assert streams_of(1).create() == made
    hip.call("hipGetDevice", byref(current := c_int()))
    assert current.value == 0


def test_a_closed_devices_stream_serves_the_next_on_that_gpu(run):
    run(pooled, gpus=2)
