"""The native consumer, driven through bare rings."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from hsastream.abi.packet import Geometry
from hsastream.backends import cpu
from hsastream.backends.base import Priority
from hsastream.backends.cpu.compiler import HostCompiler
from hsastream.compiler.base import Image
from tests.rings import BareRing, launch_image

SOURCE = r"""
#define KERNEL extern "C" __global__ void
KERNEL add(int* out) { atomicAdd(out, 1); }
KERNEL add_together(int* out) { __syncthreads(); atomicAdd(out, 1); }
KERNEL gate(volatile int* flags) {
    atomicAdd((int*)flags + 1, 1);
    while (!flags[0]) __nanosleep(50000);
}
__device__ __noinline__ int descend(volatile int* above) {
    volatile int here[999] = {*above};
    return *above < 0 ? 0 : descend(here) + here[1];
}
__device__ void misbehave(int* how) {
    if (blockIdx.x != gridDim.x - 1 || threadIdx.x != 5) return;
    assert(how[0] != 0);
    if (how[0] == 1) __trap();
    if (how[0] == 2) __builtin_trap();
    if (how[0] == 3) *(volatile int*)(size_t)(how[1] + 0x120) = 1;
    if (how[0] == 4) how[1] = descend(how);
    if (how[0] == 5) how[1] = how[0] / how[1];
}
KERNEL fault(int* how) { misbehave(how); }
KERNEL fault_together(int* how) { __syncthreads(); misbehave(how); __syncthreads(); }
"""
SLAB = 1 << 16


class Rig(contextlib.AbstractContextManager):
    def __init__(self, code, rings=2, priorities=None):
        self.wake = os.eventfd(0)
        self.backend = cpu.open_backend(cpu.discover()[0], self.wake, rings)
        self.program = self.backend.load(Image(code))
        self.slabs = [self.backend.allocate(SLAB, "kernarg") for _ in range(rings)]
        self.rings = [BareRing(64, slab, SLAB, self.wake) for slab in self.slabs]
        priorities = priorities or [Priority.NORMAL] * rings
        self.consumers = [
            self.backend.consume(ring.address, priority)
            for ring, priority in zip(self.rings, priorities, strict=True)
        ]

    def launch(self, ring, name, array, groups=1, block=1, timed=False):
        (entry,) = (entry for entry in self.program.entries if entry.info.name == name)
        geometry = Geometry((groups * block, 1, 1), (block, 1, 1), 1)
        link = self.consumers[ring].connect(entry, 0) if entry.rpc else ()
        return self.rings[ring].submit(launch_image(entry, [array], geometry, link), timed)

    def wait(self, ring, position):
        """Whether the position completed, rather than the ring halting."""
        self.rings[ring].wake_at(position)
        while self.rings[ring].completed() < position:
            if self.rings[ring].halted():
                return False
            assert select.select([self.wake], [], [], 60)[0]
            os.eventfd_read(self.wake)
        return True

    def __exit__(self, *_):
        self.backend.close(stuck=False)
        self.program.unload()
        for ring, slab in zip(self.rings, self.slabs, strict=True):
            ring.destroy()
            self.backend.free(slab, SLAB, "kernarg")
        os.close(self.wake)


@pytest.fixture(scope="module")
def code():
    return HostCompiler().compile(SOURCE, []).code


@pytest.fixture
def rig(code):
    with Rig(code) as rig:
        yield rig


def test_a_launch_that_holds_every_core_does_not_hold_another_queue(rig):
    flags, count = np.zeros(2, np.int32), np.zeros(1, np.int32)
    held = rig.launch(0, "gate", flags, groups=1000)
    try:
        while flags[1] < min(rig.backend.limits.compute_units, 32):
            os.sched_yield()
        assert rig.wait(1, rig.launch(1, "add_together", count, groups=500, block=64))
        assert count[0] == 500 * 64
    finally:
        flags[0] = 1
    assert rig.wait(0, held)
    assert flags[1] == 1000


def test_queues_take_turns_through_waits(rig):
    count, seen = np.zeros(1, np.int32), np.zeros(2000, np.int32)
    for turn in range(len(seen)):
        added = rig.launch(0, "add", count, groups=turn % 50 + 1, block=100)
        rig.rings[1].follow(rig.rings[0], added)
        copied = rig.rings[1].copy(seen[turn:], count, 4)
        last = rig.rings[0].follow(rig.rings[1], copied)
        if turn % 20 == 19:
            assert rig.wait(0, last)
            assert rig.wait(1, copied)
    np.testing.assert_array_equal(seen, np.cumsum(np.arange(2000) % 50 + 1) * 100)


@pytest.mark.parametrize("pattern", [b"\7", b"\1\1\1\1", b"abc", bytes(range(200))])
def test_large_fills_and_copies_stay_in_bounds(rig, pattern):
    size = 1_200_000
    filled, copied = np.zeros((2, size + 2), np.uint8)
    rig.rings[0].fill(filled[1:], size, pattern)
    last = rig.rings[0].copy(copied[1:], filled[1:], size)
    assert rig.wait(0, last)
    assert filled.tobytes() == copied.tobytes() == b"\0" + pattern * (size // len(pattern)) + b"\0"


def test_times_are_on_the_monotonic_clock(rig):
    count, before = np.zeros(1, np.int32), time.monotonic()
    position = rig.launch(0, "add", count, groups=100, timed=True)
    assert rig.wait(0, position)
    start, end = rig.consumers[0].times(position)
    assert before <= start < end <= time.monotonic()


@pytest.mark.parametrize("kernel", ["fault", "fault_together"])
def test_a_fault_halts_its_ring_until_a_restart(rig, kernel):
    reasons = ["failed assertion", "trap", "trap", "address 0x120", "stack overflow"]
    if rig.backend.info.arch == "x86_64":
        reasons.append("division by zero")
    count = np.zeros(1, np.int32)
    for done, (how, reason) in enumerate([*enumerate(reasons)] * 2):
        order = np.array([how, 0], np.int32)
        failed = rig.launch(0, kernel, order, groups=1 if done < len(reasons) else 999, block=64)
        behind = rig.launch(0, "add", count)
        assert not rig.wait(0, behind)
        fault = rig.consumers[0].fault()
        assert reason in fault.reason
        assert (fault.fatal, rig.rings[0].completed(), count[0]) == (False, failed - 1, done)
        rig.rings[0].cancel(failed)
        rig.consumers[0].restart()
        assert rig.wait(0, behind)


def run_script(code, tmp_path, script):
    (tmp_path / "code").write_bytes(code)
    opening = "from hsastream.native._core import ffi\n"
    opening += f"from {__name__} import *\ncode = Path(sys.argv[1]).read_bytes()\n"
    command = [sys.executable, "-X", "faulthandler", "-c", opening + script, tmp_path / "code"]
    root = Path(__file__).parents[3]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=100)


def test_a_crash_on_another_thread_reaches_the_earlier_handler(code, tmp_path):
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "rig = Rig(code); ffi.cast('int*', 8)[0] = 1"
    )
    result = run_script(code, tmp_path, script)
    assert result.returncode == -signal.SIGSEGV
    assert "Fatal Python error" in result.stderr


def test_the_process_exits_though_a_kernel_never_ends(code, tmp_path):
    script = (
        "rig = Rig(code)\n"
        "leaked = ffi.cast('int*', rig.backend.allocate(SLAB, 'host'))\n"
        "flags = np.frombuffer(ffi.buffer(leaked, 8), np.int32)\n"
        "rig.launch(0, 'gate', flags, groups=99)\n"
        "while not flags[1]: os.sched_yield()\n"
        "rig.backend.close(stuck=True)"
    )
    result = run_script(code, tmp_path, script)
    assert (result.returncode, result.stderr) == (0, "")


def footprint_after(code, cycles):
    count = np.zeros(1, np.int32)
    for _ in range(cycles):
        with Rig(code) as rig:
            assert rig.wait(0, rig.launch(0, "add_together", count, groups=4, block=8))
    process = Path("/proc/self")
    threads, descriptors = (len(list((process / name).iterdir())) for name in ("task", "fd"))
    mappings = (process / "maps").read_text().count("\n")
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return np.array([threads, descriptors, mappings, resident])


def check_footprint(code):
    before = footprint_after(code, 50)
    growth = footprint_after(code, 1000) - before
    # A joined thread can linger in /proc for a moment, and malloc may add an arena.
    assert (growth <= [2, 0, 16, 4 << 20]).all(), growth


def test_opening_and_closing_leaves_nothing(code, tmp_path):
    """In a process of its own, where no earlier test's device is still being released."""
    result = run_script(code, tmp_path, "check_footprint(code)")
    assert (result.returncode, result.stderr) == (0, "")
