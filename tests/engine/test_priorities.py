"""Each priority has queues of its own, so urgent work never waits for a queue behind the rest."""

import contextlib

import anyio
import numpy as np
import pytest

import hsastream as hs
from tests.kit import ONE, open_kit


@pytest.mark.parametrize(
    ("busy", "other"), [("normal", "high"), ("low", "high"), ("low", "normal")]
)
async def test_a_stream_runs_while_every_queue_of_another_priority_is_held(backend, busy, other):
    async with open_kit(backend, queues=1) as kit, contextlib.AsyncExitStack() as stack:
        x = await kit.ints()
        held = [
            await stack.enter_async_context(kit.device.open_stream(priority=busy)) for _ in range(3)
        ]
        with kit, anyio.fail_after(20):
            gates = [await kit.hold(stream) for stream in held]
            await gates[0].reached()
            async with kit.device.open_stream(priority=other) as stream:
                await stream.copy(x, np.array([4], np.int32))
                await kit.add(stream, x, 1)
                await stream.copy(got := np.zeros(1, np.int32), x)
            assert got == [5]
            assert not any(gate.future.done() for gate in gates)


async def test_priority_changes_no_order(kit):
    x, device = await kit.ints(), kit.device
    async with device.open_stream(priority="low") as low:
        async with device.open_stream(priority="high") as high:
            gate = await kit.hold(low)
            await kit.store(low, x, 10)
            await high.launch(kit["mix"], x, x, 1, 1, **ONE)
            await kit.add(low, x, 2)
            gate.open()
    assert await x.download() == [10 * 32 + 1 + 2]


@pytest.mark.parametrize("priority", ["urgent", 1, None, ["high"]])
async def test_an_unknown_priority_is_refused(device, priority):
    with pytest.raises(hs.ArgumentError, match='"high", "normal" or "low"'):
        device.open_stream(priority=priority)
