"""`hs.jit` on tensors of the real HIP runtime."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p

import pytest

import hsastream as hs
from tests.backends.hsa.exchange import ExchangeTensor
from tests.backends.hsa.hip_tensor import COUNT, ROCM
from tests.backends.hsa.test_external import FILLED, code, run
from tests.backends.hsa.test_hip_driver import current_device, printed, replay
from tests.backends.hsa.test_hip_streams import NON_BLOCKING, NULL, PER_THREAD, capture
from tests.vgpu.selftest import hip

__all__ = ["run"]

SOURCE = r"""
extern "C" __global__ void add(int* x, int amount) {
    assert(amount > 0);
    x[threadIdx.x] += amount;
}
extern "C" __global__ void say(const int* x) { printf("x is %d\n", x[1]); }
"""
SHAPE = {"grid": 1, "block": COUNT}


def finished(tensor):
    hip.call("hipStreamSynchronize", tensor.stream)
    return tensor.tolist()


async def on_streams():
    theirs, add = ExchangeTensor(code()), hs.jit(SOURCE)["add"]
    side = hip.create("hipStreamCreateWithFlags", NON_BLOCKING)
    for stream in (theirs.stream, side, c_void_p(NULL), c_void_p(PER_THREAD)):
        theirs.stream = ExchangeTensor.current[ROCM, 0] = stream
        gate = theirs.fill_behind_gate()
        add(theirs, 1, **SHAPE)
        theirs.launch("twice", theirs.pointer)
        gate[0] = 1
        assert finished(theirs) == (2 * (FILLED + 1)).tolist()


def test_a_call_takes_its_place_in_the_current_stream_and_does_not_wait(run):
    run(on_streams)


async def two_gpus():
    tensors = [ExchangeTensor(code(), device) for device in (0, 1)]
    add = hs.jit(SOURCE)["add"]

    def call():
        for amount, tensor in enumerate(tensors, 1):
            add(tensor, amount, **SHAPE)
        return current_device()

    with ThreadPoolExecutor() as pool:
        assert (pool.submit(call).result(), call()) == (0, 1)
    assert [finished(tensor) for tensor in tensors] == [[2] * COUNT, [4] * COUNT]


def test_any_thread_calls_on_the_gpu_that_holds_the_tensor(run):
    run(two_gpus, gpus=2)


async def captured():
    theirs, kernels = ExchangeTensor(code()), hs.jit(SOURCE)
    with capture(theirs.stream) as graph:
        kernels["add"](theirs, 1, **SHAPE)
        with pytest.raises(hs.ArgumentError, match="captur"):
            kernels["say"](theirs, grid=1, block=1)
        kernels["add"](theirs, 2, **SHAPE)
    assert finished(theirs) == [0] * COUNT
    replay(graph, theirs.stream, 2)
    with printed() as lines:
        kernels["say"](theirs, grid=1, block=1)
    assert lines == ["x is 6"]


def test_a_capture_takes_a_call_unless_it_prints(run):
    run(captured)


async def left_running():
    theirs = ExchangeTensor(code())
    add = hs.jit(SOURCE)["add"]
    for _ in range(50):
        add(theirs, 1, **SHAPE)


def test_the_process_exits_cleanly_with_nothing_closed_or_awaited(run):
    run(left_running)
