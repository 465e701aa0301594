"""How the watcher sleeps on many signals at once."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from hsastream.backends.hsa import runtime
from tests.hsa.harness import Gpu, eventually, isolated
from tests.vgpu import control

EVENTS = 4096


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


@isolated()
def test_each_of_many_rings_wakes_the_loop_and_no_thread_spins():
    with Gpu(rings=8) as gpu:
        await_held_rings(gpu, 8, lambda: eventually(asleep))


@isolated()
def test_signals_without_events_are_polled():
    with Gpu() as gpu:
        first = gpu.ring()  # ROCr needs an event for its queues
        first.wait(first.launch("append", gpu.host(2), 1))
        for _ in range(EVENTS):
            runtime.shared_runtime().create_signal(0)
        await_held_rings(gpu, 2, lambda: eventually(lambda: asleep("hs-hsa")))


@isolated()
def test_a_wait_that_the_driver_fails_is_made_again():
    with Gpu() as gpu:
        ring, gate = gpu.ring(), gpu.host(2)
        first, last = ring.hold(), ring.launch("hold", gate)
        ring.wake_at(last)
        eventually(asleep)
        control.fail_call(1, errno.ENOMEM)
        first[0] = 1  # the watcher wakes too early, and waits again
        eventually(control.failed_call)
        assert control.failed_call() == "WAIT_EVENTS"
        gate[0] = 1
        gpu.sleep_until(lambda: ring.completed() == last)
