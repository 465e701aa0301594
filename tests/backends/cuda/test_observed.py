"""What the core tells `cuda` about who can observe a launch. A `cpu` ring is made to listen."""

import contextlib
import ctypes

import anyio
import pytest

from hsastream.native._core import ffi
from hsastream.native._launch import unwrap
from tests import loops
from tests.kit import ONE, open_kit
from tests.rings import probe

SOURCE = """
#include "core/ring.h"
#include <stdlib.h>
void listen_to(hs_ring *ring) { ring->unobserved = calloc(ring->capacity, sizeof(uint32_t)); }
void stop(hs_ring *ring) {
    free(ring->unobserved);
    ring->unobserved = NULL;
}
int observed(hs_ring *ring, uint64_t position) { return hs_ring_observed(ring, position); }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return probe(SOURCE, tmp_path_factory.mktemp("probe"))


@contextlib.asynccontextmanager
async def held_stream(library):
    """Gives a kit, a stream behind a gate, and a test of whether its Task is observed."""
    async with open_kit("cpu") as kit, kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        ring = ctypes.c_void_p(int(ffi.cast("uintptr_t", unwrap(gate.future).queue.ring)))
        library.listen_to(ring)
        try:
            yield kit, stream, lambda task: library.observed(ring, ctypes.c_uint64(task.position))
        finally:
            library.stop(ring)
            gate.open()


async def test_a_launch_is_observed_until_its_future_is_dropped(library):
    async with held_stream(library) as (kit, stream, observed):
        future = await stream.launch(kit["nothing"], **ONE)
        task = unwrap(future)
        assert observed(task)
        del future
        assert not observed(task)


async def test_a_launch_with_a_signal_stays_observed(library):
    async with held_stream(library) as (kit, stream, observed):
        signal = kit.device.signal(1)
        assert observed(unwrap(await stream.launch(kit["nothing"], **ONE, signal=signal)))


@loops.each
@pytest.mark.parametrize("dropped", ["before", "after"])
@pytest.mark.parametrize("asker", ["a download", "another stream"])
async def test_a_launch_is_observed_once_other_work_needs_it(library, asker, dropped):
    async with held_stream(library) as (kit, stream, observed), loops.task_group() as group:
        out = await kit.ints()
        futures = [await kit.add(stream, out, 1)]
        task, later = unwrap(futures[0]), unwrap(await stream.launch(kit["nothing"], **ONE))
        if dropped == "before":
            futures.clear()
            assert not observed(task)
        if asker == "a download":
            group.start_soon(out.download)
            await anyio.wait_all_tasks_blocked()
        else:
            await kit.add(kit.device.open_stream(), out, 1)
        futures.clear()
        assert observed(task) and not observed(later)
        group.cancel()
