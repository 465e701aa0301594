"""With no core for the backend's thread, a waiter on an idle device submits for itself."""

import os

import numpy as np
import pytest

from tests.backends.faked.watching import still_waiting
from tests.kit import ONE, open_kit


@pytest.fixture(autouse=True)
def _one_core():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    yield
    os.sched_setaffinity(0, allowed)


async def test_round_trips_give_right_values_and_a_gate_still_holds(backend):
    async with open_kit(backend) as kit, kit.device.open_stream() as stream:
        x, step = await kit.ints(), kit.device.graph([kit["nothing"].bind(**ONE)] * 2)
        for n in range(300):
            await stream.copy(x, np.array([n], np.int32))
            await kit.add(stream, x, 1)
            await stream.run(step)
            assert await x.download() == [n + 1]
            if n % 100 == 50:
                gate = await kit.hold(stream)
                assert await still_waiting(kit, await kit.add(stream, x, 1))
                gate.open()
                assert await x.download() == [n + 2]


async def test_work_that_nobody_awaits_still_runs(backend):
    async with open_kit(backend) as kit, kit.device.open_stream() as stream:
        for _ in range(5):
            for _ in range(50):
                await stream.run(kit["nothing"], **ONE)
            gate = await kit.hold(stream)
            await gate.reached()
            gate.open()
            await gate.future
        assert stream.statistics().in_flight == 0
