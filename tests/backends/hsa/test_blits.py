"""Small copies and fills, which run as kernels. The rig's rules fail a fence that is too weak."""

import os

import numpy as np

from hsastream.backends import hsa
from hsastream.backends.hsa import compiler
from hsastream.backends.hsa.libraries import find_loaded
from hsastream.errors import CompileError
from tests.backends.hsa.harness import BLOCK, Gpu, eventually, isolated
from tests.kit import thread_names
from tests.vgpu import control

MOST_HOST_BYTES = 16 << 10


def used_a_copy_engine():
    """ROCr makes an engine's queue for its first copy."""
    return "vgpu-sdma" in thread_names()


def counts(ring, position):
    """Looks without asking to be woken, which would take an interrupt."""
    eventually(lambda: ring.completed() == position and control.drained())
    return control.take_counts()


@isolated()
def test_any_size_and_alignment_stays_in_bounds():
    rng = np.random.default_rng(1)
    with Gpu(blits=True) as gpu:
        ring, device = gpu.ring(), gpu.allocate(BLOCK, "device")
        source, seen = (gpu.host(MOST_HOST_BYTES, np.uint8) for _ in range(2))
        source[:] = rng.integers(0, 256, source.size)
        expected = source.copy()
        ring.copy(device, source, source.size)
        for count in (1, 15, 16, 17, 255, 257):
            for period in (1, 2, 3, 4, 8, 12, 16, 32):
                size, pattern = count * period, rng.bytes(period)
                filled, copied, origin = map(int, rng.integers(0, source.size - size, 3))
                ring.copy(device + copied, source[origin:], size)
                expected[copied : copied + size] = source[origin : origin + size]
                ring.fill(device + filled, size, pattern)
                expected[filled : filled + size] = list(pattern * count)
                ring.wait(ring.copy(seen, device, seen.size))
                np.testing.assert_array_equal(seen, expected)
        assert not used_a_copy_engine()


@isolated()
def test_only_host_memory_takes_system_fences_and_nothing_interrupts():
    with Gpu(blits=True) as gpu:
        ring, device, host = gpu.ring(), gpu.allocate(BLOCK, "device"), gpu.host(4)
        counts(ring, ring.fill(device, BLOCK, b"\0"))
        assert counts(ring, ring.fill(device, 16, b"\7\0\0\0")) == (0, 0, 0)
        assert counts(ring, ring.copy(device + 16, device, 16)) == (0, 0, 0)
        assert counts(ring, ring.copy(host, device + 16, 16)) == (1, 1, 0)
        assert host.tolist() == [7] * 4


@isolated()
def test_arguments_are_acquired_once_in_each_lap_of_the_ring():
    with Gpu(blits=True) as gpu:
        ring, device = gpu.ring(8), gpu.allocate(BLOCK, "device")
        counts(ring, ring.fill(device, 4, b"\0"))
        acquires = [counts(ring, ring.fill(device, 4, b"\0")).system_acquires for _ in range(16)]
        assert acquires == ([0] * 7 + [1]) * 2


@isolated()
def test_kernels_and_copy_engines_see_each_other_on_any_queue():
    rng = np.random.default_rng(2)
    with Gpu(blits=True) as gpu:
        rings, device = [gpu.ring(8) for _ in range(2)], gpu.allocate(BLOCK, "device")
        source, seen = (gpu.host(BLOCK, np.uint8) for _ in range(2))
        source[:] = 200
        value, ring = 200, rings[0]
        last = ring.copy(device, source, BLOCK)
        for turn in range(200):
            following = rings[rng.integers(2)]
            if following is not ring or last - ring.completed() > 4:
                ring.wait(last)
            ring, choice, size = following, rng.integers(3), int(rng.choice([8, BLOCK]))
            if choice == 0:
                last, value = ring.fill(device, 8, bytes([turn])), turn
            elif choice == 1:
                last, value = ring.copy(device, source, size), 200
            else:
                ring.wait(last := ring.copy(seen, device, size))
                assert seen[:8].tolist() == [value] * 8
        ring.wait(last)
        assert used_a_copy_engine()


@isolated()
def test_they_are_timed_and_survive_a_restart():
    with Gpu(blits=True) as gpu:
        ring, filled, copied, spared = gpu.ring(), gpu.host(3), gpu.host(3), gpu.host(3)
        failed = ring.launch("trap")
        dependent = ring.fill(spared, 12, b"\1")
        timed = ring.fill(filled, 12, np.int32([1, 2, 3]).tobytes(), timed=True)
        last = ring.copy(copied, filled, 12, timed=True)
        gpu.sleep_until(ring.halted)
        ring.cancel(failed)
        ring.cancel(dependent)
        ring.consumer.restart()
        ring.wait(last)
        assert copied.tolist() == [1, 2, 3] and not spared.any()
        (start, end), (next_start, next_end) = map(ring.consumer.times, (timed, last))
        assert start < end < next_end and start < next_start
        assert not used_a_copy_engine()


@isolated()
def test_without_hiprtc_the_copy_engines_serve():
    def missing(_):
        raise CompileError("there is no hiprtc")

    compiler.HiprtcCompiler.library_path = missing
    with Gpu(blits=True) as gpu:
        ring, host = gpu.ring(), gpu.host(2)
        ring.wait(ring.fill(host, 8, b"\5\0\0\0"))
        assert host.tolist() == [5, 5] and used_a_copy_engine()


@isolated()
def test_opening_does_not_load_the_compiler():
    backend = hsa.open_backend(hsa.discover()[0], os.eventfd(0), 1)
    assert find_loaded(compiler.LIBRARY_NAMES) is None
    backend.close(stuck=False)
