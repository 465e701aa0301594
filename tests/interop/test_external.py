"""Library calls in a stream's order. Here the library is NumPy, or nothing at all."""

import threading

import anyio
import numpy as np
import pytest

import hsastream as hs
from tests import loops
from tests.kit import until


def bump(buffer):
    """The calls of a GPU's function only queue, so this one's work is over before theirs begins."""
    view = np.asarray(buffer)

    def function(native):
        view[...] += 1

    return function


async def test_it_gets_the_vendors_stream(device, backend):
    seen = []

    def note(native):
        seen.append((native, threading.get_ident()))

    async with device.open_stream() as stream:
        future = await stream.run(device.external(note))
    ((native, thread),) = seen
    assert future.kernel is None
    assert (native is None) == (thread != threading.get_ident()) == (backend == "cpu")
    assert native is None or native > 2


async def test_it_is_not_called_before_a_signal_allows(device):
    calls, go, done = [], device.signal(1), device.signal(1)
    async with device.open_stream() as stream:
        future = await stream.launch(device.external(calls.append), after=go, signal=done)
        await anyio.wait_all_tasks_blocked()
        assert not calls and not future.done()
        go.set(0)
        await future
    assert (len(calls), done.value) == (1, 0)


async def test_a_reader_on_another_stream_waits_for_it(kit):
    device, go = kit.device, kit.device.signal(1)
    counter, out = device.zeros(1, np.int32, memory="host"), await kit.ints()
    call = device.external(bump(counter), writes=counter)
    async with device.open_stream() as first, device.open_stream() as second:
        await first.launch(call, after=go)
        reader = await second.copy(out, counter)
        await anyio.wait_all_tasks_blocked()
        assert not reader.done()
        go.set(0)
    assert list(await out.download()) == [1]
    assert call.writes == (counter,)


async def test_its_future_waits_for_earlier_work_on_its_buffers(kit):
    device, buffer = kit.device, await kit.ints()
    async with device.open_stream() as first, device.open_stream() as second:
        gate = await kit.hold(first)
        write = await kit.store(first, buffer, 5)
        futures = [await second.launch(device.external(id, reads=[buffer])) for _ in range(3)]
        await gate.reached()
        assert not any(future.done() for future in futures)
        gate.open()
        await futures[0]
        assert write.done()


@pytest.mark.parametrize("held", [False, True])
async def test_an_exception_fails_the_launch_and_its_readers(kit, held):
    device, buffer, go = kit.device, await kit.ints(), kit.device.signal(int(held))

    def broken(native):
        raise KeyError("mine")

    async with device.open_stream() as stream:
        future = await stream.launch(device.external(broken, writes=[buffer]), after=go)
        later = await kit.add(stream, buffer, 1)
        go.set(0)
        for wait in (future.wait, later.wait, buffer.download, buffer.download):
            with pytest.raises(KeyError, match="mine"):
                await wait()
        await stream.fill(buffer, 3)
    assert list(await buffer.download()) == [3]


async def test_an_exception_that_nobody_awaits_is_raised_when_the_stream_closes(device):
    with pytest.raises(ZeroDivisionError):
        async with device.open_stream() as stream:
            await stream.launch(device.external(lambda native: 1 / 0))


@loops.each
async def test_a_discarded_call_is_never_made(device):
    calls, go = [], device.signal(1)
    async with loops.cancel_scope() as scope:
        async with device.open_stream() as stream:
            future = await stream.launch(device.external(calls.append), after=go)
            scope.cancel()
    go.set(0)
    with pytest.raises(hs.Discarded):
        await future
    assert not calls


async def test_it_may_export_only_what_it_declared(kit):
    device, ours, other = kit.device, await kit.ints(8), await kit.ints()
    async with device.open_stream() as stream:
        await stream.run(device.external(lambda native: ours[2:4].__dlpack__(), reads=[ours]))
        with pytest.raises(BufferError, match="reads= and writes="):
            await stream.run(device.external(lambda native: other.__dlpack__(), reads=[ours]))


async def test_many_calls_behind_a_kernel_keep_their_order(kit):
    calls = []
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        for index in range(200):
            await stream.launch(kit.device.external(lambda native, i=index: calls.append(i)))
        gate.open()
        await until(lambda: len(calls) == 200)
    assert calls == list(range(200))


async def test_it_is_timed(device):
    async with device.open_stream(timing=True) as stream:
        future = await stream.run(device.external(id))
    assert 0 <= future.duration < 60


async def test_a_function_that_returns_a_coroutine_fails(device):
    async with device.open_stream() as stream:
        with pytest.raises(TypeError, match="never ran"):
            await stream.run(device.external(lambda native: anyio.sleep(0)))


async def test_closing_during_a_call_keeps_the_users_exception():
    running, release = threading.Event(), threading.Event()
    try:
        with pytest.raises(KeyError):
            async with hs.open_device("cpu", grace=0) as device:
                call = device.external(lambda native: running.set() or release.wait())
                await device.open_stream().launch(call)
                await until(running.is_set)
                raise KeyError
    finally:
        release.set()


async def test_refusals(device):
    async def waits(native):
        pass

    for function in (waits, 3):
        with pytest.raises(hs.ArgumentError, match="plain function"):
            device.external(function)
    with pytest.raises(hs.ArgumentError, match="writes=: expected buffers"):
        device.external(id, writes=[np.zeros(3)])
    async with device.open_stream() as stream:
        with pytest.raises(hs.ArgumentError, match="already has its arguments"):
            await stream.launch(device.external(id), 1)
