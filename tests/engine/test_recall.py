"""Promise 9: what a cancelled stream leaves on the device is bounded, and its loss is no secret."""

import time

import anyio
import numpy as np
import pytest
import structlog

import hsastream as hs
from hsastream.engine import queues
from tests import loops
from tests.kit import ONE, open_kit

pytestmark = pytest.mark.loops("trio", "asyncio")

MANY = 300
MOST_LEFT = 2 * queues.KEPT_TASKS + 32  # a GPU's window, which grows by the little that has run


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(queues, "RECALL_SECONDS", 0)


async def cancel(stream):
    async with loops.cancel_scope(0), stream:
        await anyio.sleep_forever()


async def succeeded(future):
    try:
        await future
    except hs.Discarded:
        return False
    return True


async def pile_up(kit, stream, work=None):
    """Gives the gate, the futures of many launches behind it, and a view of how many have run."""
    count = kit.device.zeros(1, np.int32, memory="host")
    view, gate = np.asarray(count), await kit.hold(stream)
    await gate.reached()
    work = (work or (lambda bound: bound))(kit["tally"].bind(count, 0, **ONE))
    return gate, [await stream.launch(work) for _ in range(MANY)], view


@pytest.mark.parametrize("steps", [1, 3])
async def test_a_cancelled_stream_runs_a_few_more_and_discards_the_rest(kit, at_once, steps):
    stream = kit.device.open_stream()
    graph = (lambda bound: kit.device.graph([bound] * steps)) if steps > 1 else None
    gate, futures, ran = await pile_up(kit, stream, graph)
    await cancel(stream)
    gate.open()
    outcomes = [await succeeded(future) for future in futures]
    good = outcomes.count(True)
    assert outcomes == sorted(outcomes, reverse=True)
    assert queues.KEPT_TASKS - 1 <= good <= MOST_LEFT
    async with kit.device.open_stream() as later:
        await later.run(kit["nothing"], **ONE)
    assert 0 <= ran[0] - good * steps < steps  # a graph can be cut short


async def test_what_starts_soon_enough_all_runs(kit, monkeypatch):
    monkeypatch.setattr(queues, "RECALL_SECONDS", 600)
    gate, futures, ran = await pile_up(kit, stream := kit.device.open_stream())
    await cancel(stream)
    gate.open()
    await futures[-1]
    assert ran[0] == MANY


@pytest.mark.parametrize("busy", [False, True])
async def test_readers_fail_with_recalled_work_and_an_overwrite_does_not(kit, at_once, busy):
    x, seen, spare = await kit.ints(), await kit.ints(), await kit.ints()
    stream, reader, writer = (kit.device.open_stream() for _ in range(3))
    gates = [await kit.hold(each) for each in ([stream, reader] if busy else [stream])]
    for _ in range(MANY):
        await kit.add(stream, x, 1)
    read, follower = await reader.copy(seen, x), await kit.store(reader, spare, 1)
    await writer.fill(x, 7)
    await cancel(stream)
    for gate in gates:
        gate.open()
    assert await x.download() == [7]
    assert not await succeeded(read) and not await succeeded(follower)
    with pytest.raises(hs.Discarded, match="closed before this could start"):
        await seen.download()


async def test_arguments_that_a_recalled_launch_was_first_to_use_serve_the_next(backend, at_once):
    async with open_kit(backend, queues=1) as kit:
        x, stream = await kit.ints(), kit.device.open_stream()
        seven = kit["store"].bind(hs.output(x), 7, 1, **ONE)
        gate, _, _ = await pile_up(kit, stream)
        first = await stream.launch(seven)
        await cancel(stream)
        async with kit.device.open_stream() as later:
            await later.launch(seven)
            gate.open()
        assert not await succeeded(first) and await x.download() == [7]


async def test_the_device_is_fed_while_the_event_loop_is_blocked(kit):
    async with kit.device.open_stream() as stream:
        gate, _, ran = await pile_up(kit, stream)
        gate.open()
        deadline = time.monotonic() + 60
        while ran[0] < MANY:
            assert time.monotonic() < deadline
            time.sleep(0.001)


async def test_a_device_that_is_cancelled_starts_none_of_the_rest(backend, at_once):
    with structlog.testing.capture_logs() as events:
        async with loops.cancel_scope() as scope, open_kit(backend, grace=30) as kit:
            gate, _, _ = await pile_up(kit, stream := kit.device.open_stream())
            endless = await kit.hold(stream)
            kit._gates.remove(endless)
            try:
                async with stream:
                    await loops.cancel_now(scope)
                    await anyio.sleep_forever()
            finally:
                gate.open()
    assert not [event for event in events if event["event"] == "kernel_stuck"]
    assert not await succeeded(endless.future)
