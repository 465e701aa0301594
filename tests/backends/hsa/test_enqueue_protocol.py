"""The device queue's wire format, against a stand-in for the device libraries."""

import struct
from dataclasses import replace
from functools import cache

import pytest

from hsastream.amdgpu import code_object, unsupported
from hsastream.backends.hsa.protocols import enqueue
from hsastream.backends.hsa.protocols.enqueue import (
    EVENTS,
    ROUND,
    SLOTS,
    STEPS,
    DeviceQueue,
    EnqueueError,
    Tree,
)
from hsastream.errors import LoadError
from tests import toolchain

BASE = 1 << 40
READY, MARKER, SUBMITTED = 2, 3, 2
PARENT = """
kernel void parent(global int *out) {
    enqueue_kernel(get_default_queue(), 0, ndrange_1D(1), ^(local void *p) { *out = 1; }, 4u);
}
"""


class Device:
    """Finds everything through the header, as a kernel does. A kernel object indexes `bodies`."""

    def __init__(self) -> None:
        self.memory = bytearray(b"\xa5" * enqueue.QUEUE_BYTES)
        self.queue = DeviceQueue(memoryview(self.memory), BASE)
        self.running = self.queue.root
        self.bodies, self.captured, self.clock = [], {}, 1000

    def get(self, layout: str, address: int) -> int:
        return struct.unpack_from("<" + layout, self.memory, address - BASE)[0]

    def put(self, layout: str, address: int, *values: int) -> None:
        struct.pack_into("<" + layout, self.memory, address - BASE, *values)

    def mask(self, field: int) -> int:
        start = self.get("Q", BASE + field) - BASE
        return int.from_bytes(self.memory[start : start + 128], "little")

    def claim(self, field: int) -> int:
        taken = self.mask(field)
        index = (~taken & taken + 1).bit_length() - 1
        assert index < 1024, "the queue is full"
        word = self.get("Q", BASE + field) + index // 32 * 4
        self.put("I", word, self.get("I", word) | 1 << index % 32)
        return index

    def event(self) -> int:
        """The one reference is the scheduler's, or else the caller's."""
        address = self.get("Q", BASE + 16) + 40 * self.claim(8)
        self.put("II", address, SUBMITTED, 1)
        return address

    def enqueue(self, body=lambda: None, *, waits=(), event=0, state=READY) -> int:
        wrap = BASE + 64 + 128 * self.claim(24)
        self.put("IIIIQQ", wrap, state, 0, len(self.bodies), 0, event, self.running)
        self.put("I", wrap + 40, len(waits))
        self.put(f"{len(waits)}Q", self.get("Q", wrap + 32), *waits)
        for awaited in waits:
            self.put("I", awaited + 4, self.get("I", awaited + 4) + 1)
        self.put("6H5IQ", wrap + 64, 0xA02, 2, 4, 2, 1, 0, 9, 3, 1, 0, 16, len(self.bodies))
        self.bodies.append(body)
        return wrap

    def run(self) -> list[int]:
        """The size of each round. Each child takes 10 ns."""
        sizes = []
        for children in Tree(self.queue, self.captured.__setitem__).rounds():
            sizes.append(len(children))
            for child in children:
                self.running = BASE + 64 + 128 * child.slot
                self.bodies[child.dispatch.kernel_object]()
                child.times = self.clock, self.clock + 10
                self.clock += 10
        assert not self.mask(24)
        return sizes


@pytest.fixture
def device() -> Device:
    return Device()


def test_the_header_and_a_command(device):
    assert struct.unpack_from("<II24xIIII", device.memory) == (1024, 1024, 0, 8, 1280, 1)
    wrap = device.enqueue()
    ((child,),) = Tree(device.queue, device.captured.__setitem__).rounds()
    _, geometry, arguments = child.dispatch
    assert (geometry.items, geometry.block) == ((9, 3, 1), (4, 2, 1))
    assert (geometry.dimensions, geometry.shared) == (2, 16)
    assert arguments == device.get("Q", wrap + 104) and arguments % 128 == 0


def test_a_wide_fan_runs_in_order_and_in_bounded_steps(device):
    order = []
    for index in range(SLOTS):
        device.enqueue(lambda index=index: order.append(index))
    sizes = device.run()
    assert order == list(range(SLOTS))
    assert sizes == [0] * (SLOTS // STEPS) + [ROUND] * (SLOTS // ROUND)


def test_a_tree_may_be_wider_and_deeper_than_the_queue(device):
    def grow(depth: int, children: int) -> None:
        for _ in range(children if depth else 0):
            device.enqueue(lambda: grow(depth - 1, children))

    grow(12, 2)
    grow(2 * SLOTS, 1)
    assert sum(device.run()) == 2**13 - 2 + 2 * SLOTS


def test_children_that_poll_do_not_starve_an_older_one(device):
    done, polls = [], iter(range(4 * ROUND**2))

    def poll() -> None:
        next(polls)
        if not done:
            device.enqueue(poll)

    for _ in range(2 * ROUND):
        device.enqueue(poll)
    device.enqueue(lambda: done.append(True))
    device.run()
    assert done


def test_a_chain_of_markers_is_settled_in_bounded_steps(device):
    ran, last = [], device.event()
    device.enqueue(lambda: ran.append("first"), event=last)
    for _ in range(EVENTS - 2):
        device.enqueue(waits=[last], event=(last := device.event()), state=MARKER)
    device.enqueue(lambda: ran.append("last"), waits=[last])
    sizes = device.run()
    assert ran == ["first", "last"] and not device.mask(8)
    assert EVENTS // STEPS <= len(sizes) <= 5 * EVENTS // STEPS


def test_an_event_covers_descendants_and_reports_their_times(device):
    order, event = [], device.event()
    device.put("Q", event + 32, 0x5000)
    device.enqueue(lambda: device.enqueue(lambda: order.append("grandchild")), event=event)
    device.enqueue(lambda: order.append("waiter"), waits=[event, event])
    device.run()
    assert order == ["grandchild", "waiter"]
    assert device.captured == {0x5000: struct.pack("<QQ", 10, 20)}


def test_a_failed_event_skips_all_that_waits_for_it(device):
    user, event = device.event(), device.event()
    device.enqueue(pytest.fail, waits=[user], event=event)
    device.enqueue(pytest.fail, waits=[event])
    device.enqueue(lambda: device.put("i", user, -7))
    assert device.run() == [1]
    assert device.get("i", event) == -1


@pytest.mark.parametrize(
    ("layout", "offset", "value", "message"),
    [
        ("I", 0, 4, "state 4"),
        ("Q", 16, BASE, "in place of an event"),
        ("Q", 24, BASE + 65, "in place of a parent"),
        ("Q", 24, BASE + 64, "parent did not run"),
        ("Q", 32, 0, "out of place"),
        ("I", 40, 9, "out of place"),
        ("I", 40, 1, "in place of an event"),
        ("H", 66, 4, "4 dimensions"),
        ("Q", 104, 0, "out of place"),
    ],
)
def test_a_damaged_command_is_not_run(device, layout, offset, value, message):
    device.put(layout, device.enqueue(pytest.fail) + offset, value)
    with pytest.raises(EnqueueError, match=message):
        device.run()


def test_misused_events(device):
    device.enqueue(waits=[device.event()])
    with pytest.raises(EnqueueError, match="nothing is left to set"):
        device.run()
    device.queue.reset()
    assert not (device.mask(8) or device.mask(24))
    event = device.event()
    device.enqueue(lambda: device.put("I", event + 4, 0), event=event)
    with pytest.raises(EnqueueError, match="released too often"):
        device.run()


@cache
def binary() -> bytes:
    return toolchain.opencl(PARENT, standard="2.0")


def with_args(code, name: str, kind: str, **changes):
    kernel = next(each for each in code.kernels.values() if name in each.name)
    args = tuple(replace(a, **changes) if a.value_kind == kind else a for a in kernel.args)
    return replace(code, kernels={**code.kernels, kernel.name: replace(kernel, args=args)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda code: replace(code, variables=dict.fromkeys(code.variables, 24)), "of 16 bytes"),
        (lambda code: replace(code, variables={}), "not an exported variable"),
        (lambda code: replace(code, version=3), "of version 3"),
        (lambda code: replace(code, version=4), "hidden_default_queue at byte 40"),
        (lambda code: with_args(code, "invoke", "by_value", offset=8), "more than a block"),
        (lambda code: with_args(code, "invoke", "dynamic_shared_pointer", size=8), "more than a"),
    ],
)
def test_an_unknown_layout_is_refused(change, message):
    code = code_object.parse(binary())
    unsupported.check(binary(), code)
    with pytest.raises(LoadError, match=message):
        unsupported.check(binary(), change(code))
