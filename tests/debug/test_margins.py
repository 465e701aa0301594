"""A checking device finds the overrun of a slice, or says that it cannot."""

import numpy as np
import pytest
from structlog.testing import capture_logs

import hsastream as hs
from tests.kit import ONE, open_kit

SOURCE = 'extern "C" __global__ void poke(int* other, int* y, int index) { y[index] = 7; }'
gpus = pytest.mark.parametrize("backend", ["hsa", "cuda"], indirect=True)


@pytest.fixture
async def kit(backend):
    async with open_kit(backend, check=True) as kit:
        yield kit


@pytest.fixture
async def poke(kit):
    return (await kit.device.compile(SOURCE))["poke"]


@pytest.fixture
def unguarded():
    with capture_logs() as events:
        yield lambda: [each["argument"] for each in events if each["event"] == "unguarded argument"]


@pytest.mark.parametrize(("form", "index"), [("plain", 10), ("bound", -1), ("graph", 15)])
async def test_an_overrun_into_the_next_row(kit, poke, unguarded, form, index):
    rows = kit.device.zeros((4, 10), np.int32)
    with pytest.raises(hs.KernelFault, match=rf"y \(parameter 2\): index {index} of 10"):
        async with kit.device.open_stream() as stream:
            if form == "plain":
                await stream.launch(poke, None, rows[1], index, **ONE)
            else:
                bound = poke.bind(None, rows[1], index, **ONE)
                await stream.launch(bound if form == "bound" else kit.device.graph([bound]))
            await stream.fill(rows[2], 1)  # which waits, and so excuses nothing
    assert not unguarded()


async def test_neighbours_that_are_written_by_right(kit, poke):
    device, rows = kit.device, kit.device.zeros((4, 10), np.int32)
    async with device.open_stream() as first, device.open_stream() as second:
        for value in range(10):
            await first.launch(poke, rows[0], rows[1], 9, **ONE)
            await second.fill(rows[2], value)
            await second.launch(poke, None, rows[3], value, **ONE)
    assert list((await rows.download()).sum(1)) == [0, 7, 90, 70]


@gpus
async def test_a_neighbour_that_is_written_meanwhile(kit, poke, unguarded):
    device, y = kit.device, kit.device.zeros(8, np.int32)
    source = """extern "C" __global__ void hold(volatile int* gate, int* y) {
        for (gate[0] = 1; !gate[1];) {} }"""
    hold, gate = (await device.compile(source))["hold"], device.zeros(2, np.int32, "host")
    await gate.wait_idle()
    words = np.asarray(gate)
    async with device.open_stream() as held, device.open_stream() as free:
        await held.launch(hold, gate, y[:4], **ONE)
        while not words[0]:
            await free.run(kit["nothing"], **ONE)
        await (await free.fill(y[4:], 3))
        words[1] = 1
    assert unguarded() == ["y (parameter 2)"]


@gpus
async def test_a_slice_of_host_memory_is_named_once(kit, poke, unguarded):
    y = kit.device.zeros(8, np.int32, "host")
    async with kit.device.open_stream() as stream:
        for _ in range(2):
            await stream.launch(poke, y, y[:4], 0, **ONE)
    assert unguarded() == ["y (parameter 2)"]
