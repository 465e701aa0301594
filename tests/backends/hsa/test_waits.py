"""How the watcher sleeps on many signals at once."""

import errno
import os
import struct
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from hsastream.abi.packet import HOST_MEMORY, PACKET_BYTES
from hsastream.backends.hsa import runtime
from tests.backends.hsa.harness import FLAGS_OFFSET, Gpu, eventually, isolated
from tests.rings import ONE_ITEM, launch_image
from tests.vgpu import control

EVENTS = 4096
DEAF = {"drop_interrupts": True}


def asleep(prefix=""):
    """Whether the other threads sleep, but for the virtual GPU's own."""
    states = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has just ended
            name = (task / "comm").read_text()
            if int(task.name) != os.getpid() and name.startswith(prefix) and "vgpu" not in name:
                states.append((task / "stat").read_text().split()[2])
    return set(states) == {"S"}


def await_held_rings(gpu, count, meanwhile):
    rings = [gpu.ring() for _ in range(count)]
    for position in (1, 2):  # the second time, each signal's event has a history
        gates = [ring.hold() for ring in rings]
        for ring in rings:
            ring.wake_at(position)
        for ring, gate in reversed(list(zip(rings, gates, strict=True))):
            meanwhile()
            assert ring.completed() < position
            gate[0] = 1
            gpu.sleep_until(lambda ring=ring, position=position: ring.completed() == position)


@isolated(DEAF)
def test_each_of_many_rings_wakes_the_loop_and_no_thread_spins():
    with Gpu(rings=8) as gpu:
        await_held_rings(gpu, 8, lambda: eventually(asleep))


@isolated(DEAF)
def test_signals_without_events_are_polled():
    with Gpu() as gpu:
        first = gpu.ring()  # ROCr needs an event for its queues
        first.wait(first.launch("append", gpu.host(2), 1))
        for _ in range(EVENTS):
            runtime.shared_runtime().create_signal(0)
        await_held_rings(gpu, 2, lambda: eventually(lambda: asleep("hs-hsa")))


@isolated(DEAF)
def test_a_wait_that_the_driver_fails_is_made_again():
    with Gpu() as gpu:
        ring, other = gpu.ring(), gpu.ring()
        gate, other_gate = ring.hold(), other.hold()
        ring.wake_at(1)
        other.wake_at(1)
        eventually(asleep)
        control.fail_call(1, errno.ENOMEM)
        other_gate[0] = 1  # the watcher wakes, and waits again for the first ring
        eventually(control.failed_call)
        assert control.failed_call() == "WAIT_EVENTS"
        gate[0] = 1
        gpu.sleep_until(lambda: ring.completed() == 1)


@isolated(DEAF)
def test_only_a_waiter_costs_an_interrupt():
    with Gpu() as gpu:
        ring, log = gpu.ring(), gpu.host(40)
        for awaited in (False, True):
            gate = ring.hold()
            control.take_counts()
            last = max(ring.launch("append", log, value) for value in range(10))
            if awaited:
                ring.wake_at(last)
                ring.wake_at(last)
                eventually(lambda: asleep("hs-hsa"))
            gate[0] = 1
            eventually(control.drained)
            assert (ring.completed(), control.take_counts().interrupts) == (last, awaited)


@isolated(DEAF)
def test_a_position_is_reported_while_a_later_one_runs():
    with Gpu() as gpu:
        ring, later_gate = gpu.ring(), gpu.host(2)
        gate, later = ring.hold(), ring.launch("hold", later_gate)
        ring.wake_at(1)
        eventually(lambda: asleep("hs-hsa"))
        gate[0] = 1
        gpu.sleep_until(lambda: ring.completed() == 1)
        later_gate[0] = 1
        ring.wait(later)


@isolated(DEAF)
def test_a_fill_of_several_rounds_ends():
    with Gpu() as gpu:
        ring, target = gpu.ring(), gpu.host(4 << 20, np.uint8)
        ring.wait(ring.fill(target, target.nbytes, b"\7"))
        assert (target == 7).all()


def watcher_wakes():
    """Whether it does in a time longer than its longest timeout."""
    (task,) = (
        task
        for task in Path("/proc/self/task").iterdir()
        if task.exists() and (task / "comm").read_text() == "hs-hsa-watcher\n"
    )

    def switches():
        return [line for line in (task / "status").read_text().splitlines() if "ctxt" in line]

    before = switches()
    time.sleep(0.25)
    return before != switches()


@isolated(DEAF)
def test_the_watcher_wakes_only_while_work_is_awaited():
    with Gpu() as gpu:
        ring = gpu.ring()
        gate = ring.hold()
        ring.wake_at(1)
        eventually(watcher_wakes)
        gate[0] = 1
        gpu.sleep_until(ring.completed)
        eventually(lambda: not watcher_wakes())


@isolated(DEAF)
def test_a_call_that_nobody_awaits_reaches_the_loop():
    with Gpu() as gpu:
        ring, entry = gpu.ring(), gpu.entries["greet"]
        gate, image = ring.hold(), bytearray(launch_image(entry, (7,), ONE_ITEM))
        for offset, word in ring.consumer.connect(entry, 2):
            struct.pack_into("<Q", image, PACKET_BYTES + offset, word)
        image[FLAGS_OFFSET] |= HOST_MEMORY
        ring.submit(bytes(image), False)
        eventually(lambda: asleep("hs-hsa"))
        gate[0] = 1
        printed = []
        gpu.sleep_until(lambda: printed.extend(ring.consumer.take()) or printed)
        assert printed[0].text == b"7\n"
        eventually(lambda: ring.completed() == 2 and not watcher_wakes())
