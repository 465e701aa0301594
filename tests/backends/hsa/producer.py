"""A hand-written AQL producer, with one mistake to plant at a time.

The arguments are SOURCE's code object, "right" or "wrong", and scenarios.
"""

import ctypes
import struct
import sys
import time
from ctypes import c_int64, c_uint16, c_uint32, c_uint64
from pathlib import Path

from hsastream.backends.hsa.agent import Allocator, agents
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.runtime import LIBRARY_NAMES, shared_runtime

SOURCE = r"""
extern "C" __global__ void mark(int *out) { *out = 7; }
extern "C" __global__ void bump(int *word) { *word += 7; }
extern "C" __global__ void gate(volatile int *words) {
    while (!words[0]) { words[1] = words[1] + 1; __builtin_amdgcn_s_sleep(8); }
}
"""
DISPATCH, BARRIER_AND, BARRIER_BIT = 2, 3, 1 << 8
AGENT, SYSTEM = 1, 2
AGENT_INFO_HDP_FLUSH = 0xA00E
SLOTS = 64


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Producer:
    def __init__(self, code):
        self.rocr = rocr = shared_runtime()
        self.library = ctypes.CDLL(LIBRARY_NAMES[0])
        self.gpu = agents(rocr, Hsa.DEVICE_TYPE_GPU)[0]
        self.allocator = Allocator(self.gpu)
        self._load(code)
        null = rocr.ffi.NULL
        shape = self.gpu.handle, SLOTS, Hsa.QUEUE_TYPE_SINGLE
        self.queue = rocr.get("hsa_queue_create", *shape, null, null, 0, 0)
        self.ring, self.doorbell = (c_uint64 * 2).from_address(self.queue + 8)
        self.words = (c_uint32 * 4).from_address(self.allocate("host"))
        self.words[:] = [0] * 4
        self.out = ctypes.addressof(self.words) + 8
        self.done = rocr.create_signal(0)
        self.signalled = self.index = 0

    def _load(self, code):
        rocr, null, self._code = self.rocr, self.rocr.ffi.NULL, code
        reader = rocr.get("hsa_code_object_reader_create_from_memory", code, len(code))
        profile = self.gpu.number(Hsa.AGENT_INFO_PROFILE)
        self.executable = rocr.get("hsa_executable_create_alt", profile, 0, null)
        load = "hsa_executable_load_agent_code_object"
        rocr.call(load, self.executable, self.gpu.handle, reader, null, null)
        rocr.call("hsa_executable_freeze", self.executable, null)

    def allocate(self, memory):
        return self.allocator.allocate(4096, memory)

    def arguments(self, pointer, *, offset=0, memory="kernarg"):
        block = self.allocate(memory) + offset
        if memory == "device":
            cpu = agents(self.rocr, Hsa.DEVICE_TYPE_CPU)[0]
            both = [cpu.handle, self.gpu.handle]
            self.rocr.call("hsa_amd_agents_allow_access", 2, both, self.rocr.ffi.NULL, block)
        c_uint64.from_address(block).value = pointer
        return block

    def body(self, name, kernarg, signal=True):
        query = self.executable, f"{name}.kd".encode(), [self.gpu.handle]
        symbol = self.rocr.get("hsa_executable_get_symbol_by_name", *query)
        attribute = Hsa.EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT
        kernel = self.rocr.get("hsa_executable_symbol_get_info", symbol, attribute)
        return struct.pack("<3H2x5I4Q", *[1] * 6, 0, 0, kernel, kernarg, 0, signal * self.done)

    def slot(self, index):
        return self.ring + 64 * (index % SLOTS)

    def reserve(self):
        self.index += 1
        self.library.hsa_queue_store_write_index_screlease(
            c_uint64(self.queue), c_uint64(self.index)
        )

    def publish(self, body, *, kind=DISPATCH, barrier=BARRIER_BIT, acquire=SYSTEM, release=SYSTEM):
        self.reserve()
        slot = self.slot(self.index - 1)
        ctypes.memmove(slot + 4, body, len(body))
        self.signalled += any(body[-8:])
        setup = (kind == DISPATCH) << 16
        c_uint32.from_address(slot).value = kind | barrier | acquire << 9 | release << 11 | setup

    def ring_doorbell(self, error=0):
        value = c_int64(self.index - 1 + error)
        self.library.hsa_signal_store_screlease(c_uint64(self.doorbell), value)

    def launch(self, name, kernarg, *, signal=True, **header):
        self.publish(self.body(name, kernarg, signal), **header)
        self.ring_doorbell()

    def release_to_system(self):
        self.publish(struct.pack("<52xQ", self.done), kind=BARRIER_AND)
        self.ring_doorbell()

    def copy(self, target, source):
        """Four bytes to or from `out`, on a copy engine."""
        cpu = agents(self.rocr, Hsa.DEVICE_TYPE_CPU)[0]
        ends = [(end, (cpu if end == self.out else self.gpu).handle) for end in (target, source)]
        copied = self.rocr.create_signal(1)
        copy = *ends[0], *ends[1], 4, 0, 0, copied
        self.rocr.check("copy", self.library.hsa_amd_memory_async_copy(*map(c_uint64, copy)))
        until(lambda: not c_int64.from_address(copied + 8).value)

    def hold(self):
        kernarg = self.arguments(ctypes.addressof(self.words))
        self.launch("gate", kernarg)
        self.let_the_gpu_look()
        return kernarg

    def let_the_gpu_look(self):
        """The rig looks at the ring between any two turns of the gate's loop."""
        start = self.words[1]
        until(lambda: self.words[1] > start + 2)

    def wait(self):
        self.words[0] = 1
        until(lambda: c_int64.from_address(self.done + 8).value == -self.signalled)


def doorbell_too_high(p, wrong):
    p.publish(p.body("mark", p.arguments(p.out)))
    p.ring_doorbell(error=wrong)


def doorbell_too_low(p, wrong):
    p.launch("mark", p.arguments(p.out))
    p.wait()
    p.publish(p.body("mark", p.arguments(p.out)))
    p.ring_doorbell(error=-wrong)


def doorbell_falls(p, wrong):
    for error in (0, 0, -2 * wrong):
        p.publish(p.body("mark", p.arguments(p.out)))
        p.ring_doorbell(error)
        p.wait()


def doorbell_before_header(p, wrong):
    if wrong:
        p.reserve()
        p.ring_doorbell()
        until(lambda: False)
    p.launch("mark", p.arguments(p.out))


def body_unfinished(p, wrong):
    p.publish(p.body("mark", p.arguments(p.out))[: 36 if wrong else None])
    p.ring_doorbell()
    until(lambda: p.words[2])


def body_patched_late(p, wrong):
    p.hold()
    p.publish(p.body("mark", p.arguments(p.out)))
    p.let_the_gpu_look()
    if wrong:
        c_uint16.from_address(p.slot(1) + 12).value = 2
    p.ring_doorbell()


def kernarg_misaligned(p, wrong):
    p.launch("mark", p.arguments(p.out, offset=8 if wrong else 16))


def kernarg_changed_while_queued(p, wrong):
    p.hold()
    p.launch("mark", kernarg := p.arguments(p.out))
    p.let_the_gpu_look()
    if not wrong:
        p.wait()
    c_uint64.from_address(kernarg).value += 4


def kernarg_changed_while_running(p, wrong):
    kernarg = p.hold()
    p.launch("mark", p.arguments(p.out))
    if not wrong:
        p.wait()
    c_uint64.from_address(kernarg).value = 0


def barrier_bit_missing(p, wrong):
    p.hold()
    if not wrong:
        p.wait()  # with nothing to overlap, the bit is not needed
    p.launch("mark", p.arguments(p.out), barrier=0)


def host_memory_unreleased(p, wrong):
    p.launch("mark", p.arguments(p.out), release=AGENT, signal=wrong)
    p.release_to_system()


def device_memory_unreleased(p, wrong):
    buffer = p.allocate("device")
    p.launch("mark", p.arguments(buffer), release=AGENT)
    if not wrong:
        p.release_to_system()
    p.wait()
    p.copy(p.out, buffer)


def copy_over_unreleased(p, wrong):
    buffer = p.allocate("device")
    p.launch("mark", p.arguments(buffer), release=AGENT)
    p.wait()
    p.copy(buffer if wrong else buffer + 4, p.out)  # its neighbour is no conflict
    p.launch("mark", p.arguments(p.out))


def copy_unacquired(p, wrong):
    buffer = p.allocate("device")
    p.copy(buffer, p.out)
    p.launch("bump", p.arguments(buffer), acquire=AGENT if wrong else SYSTEM)
    p.wait()
    p.copy(p.out, buffer)


def copy_acquired_too_early(p, wrong):
    buffer = p.allocate("device")
    p.release_to_system()
    p.wait()
    p.copy(buffer, p.out)
    if not wrong:
        p.release_to_system()  # which acquires as well
    p.launch("bump", p.arguments(buffer), acquire=AGENT)
    p.wait()
    p.copy(p.out, buffer)


def host_memory_unacquired(p, wrong):
    p.launch("bump", p.arguments(p.out), acquire=AGENT if wrong else SYSTEM)


def kernarg_rewritten_unacquired(p, wrong):
    kernarg = p.arguments(p.out + 4, memory="device")
    _flush(p)
    p.launch("mark", kernarg)
    p.wait()
    c_uint64.from_address(kernarg).value = p.out
    _flush(p)
    p.launch("mark", kernarg, acquire=AGENT if wrong else SYSTEM)


def _flush(p):
    c_uint32.from_address(p.gpu.numbers(AGENT_INFO_HDP_FLUSH, "uint64_t[2]")[0]).value = 1


def kernarg_never_flushed(p, wrong):
    kernarg = p.arguments(p.out, memory="device")
    if not wrong:
        _flush(p)
    p.launch("mark", kernarg)


def kernarg_rewritten_unflushed(p, wrong):
    kernarg = p.arguments(p.out + 4, memory="device")
    _flush(p)
    p.launch("mark", kernarg)
    p.wait()
    c_uint64.from_address(kernarg).value = p.out
    if not wrong:
        _flush(p)
    p.launch("mark", kernarg)


def run(path, scenario, wrong):
    producer = Producer(Path(path).read_bytes())
    globals()[scenario](producer, wrong)
    producer.wait()
    assert producer.words[2] == 7


if __name__ == "__main__":
    for name in sys.argv[3:]:
        run(sys.argv[1], name, wrong=sys.argv[2] == "wrong")
