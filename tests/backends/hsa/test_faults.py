"""Traps, memory faults, and closing with work in flight."""

import select

import numpy as np
import pytest

from hsastream.backends.hsa.runtime import HsaError
from hsastream.errors import DeviceUnavailable
from tests.backends.hsa.harness import Gpu, eventually, isolated

UNMAPPED = 0x7000_0000_0000


@isolated()
def test_a_trap_halts_one_ring_and_restart_resumes_it():
    with Gpu() as gpu:
        ring, other = gpu.ring(), gpu.ring()
        for timed in (False, True):
            log, copy, queue = gpu.host(4), gpu.host(4), gpu.host(2, np.uint64)
            ring.launch("append", log, 1)
            failed = ring.launch("trap", timed=timed)
            ring.launch("append", log, 2)
            ring.copy(copy, log, 16)
            ring.launch("which_queue", queue)
            gpu.sleep_until(ring.halted)
            fault = ring.consumer.fault()
            assert "trap" in fault.reason and not fault.fatal
            assert ring.completed() == failed - 1 and not copy.any()
            other.wait(other.launch("append", gpu.host(2), 0))
            last = ring.launch("append", log, 3)
            ring.cancel(failed)
            ring.consumer.restart()
            ring.wait(last)
            assert (log.tolist(), copy.tolist()) == ([3, 1, 2, 3], [2, 1, 2, 0])
            assert queue[0] == ring.consumer._hardware


@isolated()
def test_a_refused_copy_halts_its_ring():
    with Gpu() as gpu:
        ring, log = gpu.ring(), gpu.host(2)
        failed, last = ring.copy(0, log, 4), ring.launch("append", log, 5)
        gpu.sleep_until(ring.halted)
        assert "hsa_amd_memory_async_copy" in ring.consumer.fault().reason
        ring.cancel(failed)
        ring.consumer.restart()
        ring.wait(last)
        assert log.tolist() == [1, 5]


@isolated()
def test_a_queue_that_cannot_be_replaced_loses_only_this_device():
    def refuse():
        raise HsaError("hsa_queue_create", 0x1008, "no resources")

    gpu = Gpu()
    ring, other = gpu.ring(), gpu.ring()
    ring.launch("trap")
    gpu.sleep_until(ring.halted)
    ring.consumer._create_hardware = refuse
    ring.consumer.restart()
    assert ring.halted() and other.halted() and other.consumer.fault().fatal
    gpu.backend.close(stuck=True)
    with Gpu() as fresh:
        ring = fresh.ring()
        ring.wait(ring.launch("append", fresh.host(2), 1))


@isolated(gpus=2)
def test_a_memory_fault_loses_that_gpu_alone():
    gpu, twin = Gpu(1), Gpu(1)
    rings = gpu.ring(), gpu.ring(), twin.ring()
    rings[0].launch("append", UNMAPPED, 1)
    twin.sleep_until(rings[2].halted)
    for ring in rings:
        fault = ring.consumer.fault()
        assert ring.halted() and fault.fatal and hex(UNMAPPED) in fault.reason
    gpu.backend.close(stuck=True)
    twin.backend.close(stuck=False)
    with pytest.raises(DeviceUnavailable, match=r"memory fault.*new process"):
        Gpu(1)
    with Gpu(0) as other:
        ring = other.ring()
        ring.wait(ring.launch("append", other.host(2), 1))


def lose(index):
    gpu = Gpu(index)
    ring = gpu.ring()
    ring.launch("append", UNMAPPED + (index << 20), 1)
    gpu.sleep_until(ring.halted)
    eventually(lambda: hex(UNMAPPED + (index << 20)) in ring.consumer.fault().reason)
    assert ring.consumer.fault().fatal
    return gpu


@isolated(gpus=3)
def test_a_fault_on_each_gpu_is_reported():
    for index in (1, 0, 2):
        lose(index).backend.close(stuck=True)


@isolated()
def test_a_stuck_close_starts_nothing_more():
    gpu = Gpu()
    ring, log = gpu.ring(), gpu.host(3)
    gate = ring.hold()
    ring.launch("append", log, 1)
    ring.fill(log[2:], 4, b"\1")
    gpu.backend.close(stuck=True)
    gate[0] = 1
    with Gpu() as fresh:
        later, done = fresh.ring(), fresh.host(2)
        later.launch("append", done, 1)
        eventually(lambda: later.completed())
    assert not log.any() and not select.select([gpu.wake_fd], [], [], 0)[0]
