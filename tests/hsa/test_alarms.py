"""The handlers through which ROCr tells the watcher that a signal has changed."""

import ctypes
import select

from hsastream.backends.hsa import runtime
from hsastream.native._core import lib
from hsastream.native._hsa import ffi
from tests.hsa.harness import Gpu, eventually, isolated

OUT_OF_RESOURCES = 0x1008
Handler = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_void_p)
Register = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_uint64, ctypes.c_int, ctypes.c_int64, Handler, ctypes.c_void_p
)


class Handlers:
    """Stands between ROCr and the devices opened later, and lists the signals with a handler."""

    def __init__(self, refusals=0):
        self.pending, self.doubled, self.refusals = [], False, refusals
        calls = runtime.shared_runtime().native_calls
        self._real = Register(int(ffi.cast("uintptr_t", calls.hsa_amd_signal_async_handler)))
        self._callbacks = [Register(self._register)]
        address = ctypes.cast(self._callbacks[0], ctypes.c_void_p).value
        calls.hsa_amd_signal_async_handler = ffi.cast("void *", address)

    def _register(self, signal, condition, value, handler, argument):
        def fire(value, argument):
            self.pending.remove(signal)
            return handler(value, argument)

        if self.refusals:
            self.refusals -= 1
            return OUT_OF_RESOURCES
        self.doubled |= signal in self.pending
        self.pending.append(signal)
        self._callbacks.append(callback := Handler(fire))
        return self._real(signal, condition, value, callback, argument)


@isolated()
def test_each_of_many_awaited_rings_wakes_the_loop():
    handlers = Handlers()
    with Gpu(rings=8) as gpu:
        rings = [gpu.ring() for _ in range(8)]
        gates = [ring.hold() for ring in rings]
        for ring in rings:
            lib.hs_wake_at(ring.native, 1)
        eventually(lambda: len(handlers.pending) == 8)
        for ring, gate in reversed(list(zip(rings, gates, strict=True))):
            assert not ring.completed()
            gate[0] = 1
            gpu.sleep_until(ring.completed)


@isolated()
def test_an_earlier_position_shares_the_handler_of_a_later_one():
    handlers = Handlers()
    with Gpu() as gpu:
        ring, second = gpu.ring(), gpu.host(2)
        first = ring.hold()
        last = ring.launch("hold", second)
        lib.hs_wake_at(ring.native, last)
        eventually(lambda: handlers.pending)
        lib.hs_wake_at(ring.native, last - 1)
        first[0] = 1
        gpu.sleep_until(ring.completed)
        lib.hs_wake_at(ring.native, last)
        second[0] = 1
        gpu.sleep_until(lambda: ring.completed() == last)
    assert not handlers.doubled


@isolated()
def test_closing_leaves_no_handler_with_rocr():
    handlers = Handlers()
    with Gpu() as gpu:
        ring, gate = gpu.ring(), gpu.host(2)
        lib.hs_wake_at(ring.native, ring.launch("hold", gate))
        ring.consumer._talk._hostcall = ring.consumer._talk._make_hostcall()
        eventually(lambda: len(handlers.pending) == 2)
    assert not handlers.pending


@isolated()
def test_a_handler_that_outlives_a_stuck_close_wakes_nobody():
    handlers, gpu = Handlers(), Gpu()
    ring = gpu.ring()
    ring.hold()
    lib.hs_wake_at(ring.native, 1)
    eventually(lambda: handlers.pending)
    gpu.backend.close(stuck=True)
    store = runtime.shared_runtime().native_calls.hsa_signal_store_screlease
    store(handlers.pending[0], 0)
    with Gpu() as fresh:  # ROCr runs handlers in turn, and closing a queue takes one
        fresh.ring()
    assert not handlers.pending and not select.select([gpu.wake_fd], [], [], 0)[0]


@isolated()
def test_a_refused_handler_is_asked_for_again():
    handlers = Handlers(refusals=3)
    with Gpu() as gpu:
        ring = gpu.ring()
        gate = ring.hold()
        lib.hs_wake_at(ring.native, 1)
        eventually(lambda: handlers.pending)
        gate[0] = 1
        gpu.sleep_until(ring.completed)
