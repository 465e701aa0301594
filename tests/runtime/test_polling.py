"""A wait that polls shares the event loop."""

import math

import anyio
import pytest

from hsastream.backends.cpu.backend import HostBackend
from hsastream.native._launch import unwrap
from hsastream.runtime import polling
from tests import loops
from tests.kit import open_kit


@loops.each
@pytest.mark.parametrize("timer", ["opens the gate", "cancels the wait"])
def test_timers_fire_while_a_wait_polls(backend, timer, monkeypatch):
    async def main():
        async with open_kit(backend) as kit, kit.device.open_stream() as stream:
            gate = await kit.hold(stream)
            monkeypatch.setattr(polling, "_SLACK", math.inf)  # so the wait never goes to sleep
            async with loops.task_group() as group:
                group.start_soon(gate.future.wait)
                for _ in range(5):
                    await anyio.sleep(0.001)
                asleep = bool(unwrap(gate.future).listeners)
                gate.open() if timer == "opens the gate" else group.cancel()
            done = gate.future.done()
            gate.open()
            assert not asleep and done == (timer == "opens the gate")

    monkeypatch.setattr(HostBackend, "worth_polling", True)
    loops.run(main)
