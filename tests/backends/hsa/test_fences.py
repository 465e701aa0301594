"""The fences of each packet. The rig's rules fail these tests if one is too weak."""

import numpy as np
import pytest

from hsastream.backends.hsa.caches import least_scope
from hsastream.native._hsa import lib
from tests.backends.hsa.harness import BLOCK, Gpu, eventually, isolated
from tests.vgpu import control


@pytest.mark.parametrize(
    ("processor", "scope"),
    [
        *((name, "AGENT") for name in ("gfx803", "gfx90a", "gfx942", "gfx1030", "gfx1151")),
        *((name, "SYSTEM_ACQUIRE") for name in ("gfx1200", "gfx1201", "gfx1250", "gfx1310")),
    ],
)
def test_the_least_scope_is_no_weaker_than_that_of_hip(monkeypatch, processor, scope):
    monkeypatch.delenv("AMD_OPT_FLUSH", raising=False)
    assert least_scope(processor) == getattr(lib, f"HS_HSA_{scope}")
    monkeypatch.setenv("AMD_OPT_FLUSH", "1")
    assert least_scope(processor) == getattr(lib, f"HS_HSA_{scope}")
    monkeypatch.setenv("AMD_OPT_FLUSH", "0")
    assert least_scope(processor) == lib.HS_HSA_SYSTEM


def fences(ring, place):
    """The system-scope acquires and releases of one kernel."""
    control.take_counts()
    ring.wait(ring.launch("append", place, 1))
    return control.take_counts()[:2]


def warm(gpu):
    """A ring and a zeroed log in device memory, with no fence owed to a kernel."""
    ring, log = gpu.ring(), gpu.allocate(BLOCK, "device")
    ring.fill(log, BLOCK, b"\0")
    assert fences(ring, log) == (1, 0)
    return ring, log


@isolated()
def test_a_kernel_fences_for_what_it_touches():
    with Gpu() as gpu:
        ring, log = warm(gpu)
        assert fences(ring, log) == (0, 0)
        assert fences(ring, gpu.host(2)) == (1, 1)
        assert fences(ring, log) == (0, 0)
        lib.hs_hsa_device_set_scope(gpu.backend._watcher.native, lib.HS_HSA_SYSTEM_ACQUIRE)
        assert fences(ring, log) == (1, 0)
        gpu.backend.import_stream()
        assert fences(ring, log) == (1, 1)


@isolated()
def test_new_memory_is_acquired_and_old_memory_released():
    with Gpu() as gpu:
        ring, log = warm(gpu)
        block = gpu.backend.allocate(BLOCK, "device")
        assert [fences(ring, log), fences(ring, log)] == [(1, 0), (0, 0)]
        gpu.backend.free(block, BLOCK, "device")
        assert control.take_counts().system_releases == 1


@isolated()
def test_kernels_and_transfers_in_any_order_on_any_queue():
    rng = np.random.default_rng(4)
    with Gpu() as gpu:
        rings, log = [gpu.ring(8) for _ in range(3)], gpu.allocate(BLOCK, "device")
        seen, count = gpu.host(1), 0
        ring = rings[0]
        last = ring.fill(log, 4, b"\0")
        for _ in range(600):
            following = rings[rng.integers(3)]
            if following is not ring or last - ring.completed() > 4:
                ring.wait(last)
            ring, choice = following, rng.random()
            if choice < 0.6:
                last, count = ring.launch("append", log, 1), count + 1
            elif choice < 0.8:
                last, count = ring.fill(log, 4, b"\0"), 0
            else:
                ring.wait(last := ring.copy(seen, log, 4))
                assert seen[0] == count
        ring.wait(last)


@isolated()
def test_a_transfer_is_acquired_after_it_ends_not_when_it_is_queued():
    with Gpu() as gpu:
        (ring, log), other = warm(gpu), gpu.ring()
        gate = other.hold()
        filled = other.fill(log, 4, b"\0")
        assert fences(ring, log) == (0, 0)
        gate[0] = 1
        other.wait(filled)
        assert fences(ring, log) == (1, 0)


@isolated()
def test_arguments_are_acquired_before_their_block_is_reused():
    with Gpu() as gpu:
        ring, log = gpu.ring(slab_bytes=4096), gpu.allocate(BLOCK, "device")
        ring.fill(log, BLOCK, b"\0")
        for value in range(300):
            position = ring.launch("append", log, value)
            eventually(lambda position=position: ring.completed() == position)
