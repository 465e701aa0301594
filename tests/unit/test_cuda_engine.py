"""The native thread, over a fake driver whose streams move only when a test says so."""

import os
import select
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from hsastream.abi.packet import Geometry, dispatch_packet
from hsastream.native import _core
from hsastream.native._cuda import ffi, lib

core = _core.lib
NOT_READY, ILLEGAL_ADDRESS = 600, 700


def number(pointer):
    return int(ffi.cast("uintptr_t", pointer))


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class FakeDriver:
    def __init__(self):
        self.queued = defaultdict(list)  # by stream
        self.finished = defaultdict(int)  # how many of those have run
        self.events = {}  # the stream of each, and how much was queued before it
        self.status = 0
        self._handles = count(1)

    def cuCtxSetCurrent(self, context):
        return 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return 0

    def cuLaunchKernel(self, *arguments):
        *_, stream, _, extra = arguments
        self.queued[number(stream)].append(ffi.cast("int *", extra[1])[0])
        return self.status

    def cuStreamWaitEvent(self, stream, event, flags):
        self.queued[number(stream)].append(self.events[number(event)])
        return 0

    def cuEventCreate(self, event, flags):
        event[0] = ffi.cast("void *", next(self._handles))
        return 0

    def cuEventRecord(self, event, stream):
        self.events[number(event)] = number(stream), len(self.queued[number(stream)])
        return 0

    def cuEventQuery(self, event):
        stream, before = self.events[number(event)]
        return self.status or (0 if self.finished[stream] >= before else NOT_READY)

    def cuEventDestroy_v2(self, event):
        del self.events[number(event)]
        return 0


class Rig:
    """An engine with two rings, on streams 1 and 2."""

    def __init__(self):
        self.driver, self.wake_fd = FakeDriver(), os.eventfd(0)
        setup = ffi.new("hs_cuda_setup *")
        self._kept = []
        for name, field in ffi.typeof("hs_cuda_driver").fields:
            if hasattr(self.driver, name):
                self._kept.append(ffi.callback(field.type, getattr(self.driver, name)))
                setattr(setup.driver, name, self._kept[-1])
        self.engine = lib.hs_cuda_start(setup)
        self.rings = {stream: self._ring(stream) for stream in (1, 2)}
        one = (1, 1, 1)
        packet = dispatch_packet(Geometry(one, one, 1), one, 1, 0, 4)
        self._image = _core.ffi.new("char[]", packet + bytes(4))
        self._plan = _core.ffi.new("hs_plan *", (self._image, 4, 4, 16))

    def _ring(self, stream):
        self._kept.append(slab := ffi.new("char[65536]"))
        ring = core.hs_ring_create(1024, number(slab), len(slab), self.wake_fd)
        assert lib.hs_cuda_attach(self.engine, number(ring), ffi.cast("void *", stream))
        return ring

    def launch(self, stream, argument=0):
        return core.hs_launch(self.rings[stream], self._plan, argument.to_bytes(4, "little"))

    def completed(self, stream):
        return core.hs_reap(self.rings[stream])

    def close(self):
        lib.hs_cuda_stop(self.engine)
        lib.hs_cuda_destroy(self.engine)
        for ring in self.rings.values():
            core.hs_ring_destroy(ring)
        os.close(self.wake_fd)


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    rig.close()
    assert not rig.driver.events


def test_a_position_completes_without_the_ones_after_it(rig):
    for _ in range(100):
        rig.launch(1)
    for position in (1, 2, 37, 99, 100):
        core.hs_wake_at(rig.rings[1], position)
        rig.driver.finished[1] = position
        assert select.select([rig.wake_fd], [], [], 20)[0]
        os.eventfd_read(rig.wake_fd)
        assert rig.completed(1) == position


def test_a_full_ring_neither_floods_its_stream_nor_holds_up_another(rig):
    for argument in range(1024):
        assert rig.launch(1, argument)
    eventually(lambda: len(rig.driver.queued[1]) >= 256)
    rig.driver.finished[2] = rig.launch(2)
    eventually(lambda: rig.completed(2) == 1)
    assert len(rig.driver.queued[1]) == 256
    rig.driver.finished[1] = 1024
    eventually(lambda: rig.completed(1) == 1024)
    assert rig.driver.queued[1] == list(range(1024))


def test_a_wait_follows_what_it_waits_for_into_the_driver(rig):
    for _ in range(600):
        rig.launch(1)
    core.hs_wait(rig.rings[2], rig.rings[1], 600)
    rig.driver.finished[1] = 100
    eventually(lambda: len(rig.driver.queued[1]) == 356)
    assert not rig.driver.queued[2]
    rig.driver.finished[1] = 500
    eventually(lambda: rig.driver.queued[2] == [(1, 600)])
    # Only the waiting stream is seen to finish, which proves that the other has.
    rig.driver.finished[2] = 1
    eventually(lambda: rig.completed(2) == 1)
    assert rig.completed(1) == 600


def test_a_fault_halts_every_ring_though_nobody_launches(rig):
    rig.launch(1)
    eventually(lambda: rig.driver.events)
    rig.driver.status = ILLEGAL_ADDRESS
    eventually(lambda: all(map(core.hs_halted, rig.rings.values())))
    failure = lib.hs_cuda_failed(rig.engine)
    assert (ffi.string(failure.call), failure.status) == (b"cuEventQuery", ILLEGAL_ADDRESS)
    assert rig.completed(1) == 0
    assert not lib.hs_cuda_pause(rig.engine)


def test_a_pause_waits_for_a_long_kernel_and_lets_other_streams_run(rig):
    rig.launch(1)
    eventually(lambda: rig.driver.events)
    rig.driver.finished[2] = 1000
    asking = threading.Event()
    with ThreadPoolExecutor() as pool:
        paused = pool.submit(lambda: asking.set() or lib.hs_cuda_pause(rig.engine))
        try:
            asking.wait()
            for _ in range(20):
                position = rig.launch(2)
                eventually(lambda position=position: rig.completed(2) == position)
            assert not paused.done()
        finally:
            rig.driver.finished[1] = 1
        assert paused.result()
    assert rig.completed(1) == 1
    rig.launch(2)
    lib.hs_cuda_resume(rig.engine)
    eventually(lambda: rig.completed(2) == 21)
