"""Scenarios for the driver. The arguments are where to keep the kernels, and scenarios to run."""

import ctypes
import sys
import time
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

from . import hip

SOURCE = r"""
extern "C" __global__ void mark(int *out) { *out = 7; }
extern "C" __global__ void illegal() { asm volatile(".long 0xfc001234, 0x56"); }
extern "C" __global__ void gate(volatile int *words) {
    words[1] = 1;
    while (!words[0]) __builtin_amdgcn_s_sleep(8);
    words[1] = 2;
}
"""


def private_stream() -> c_void_p:
    """A stream with a compute unit mask gets a hardware queue to itself."""
    return hip.create("hipExtStreamCreateWithCUMask", 1, ctypes.byref(ctypes.c_uint32(15)))


def mark(code: bytes) -> None:
    """Print what a kernel leaves in a word, on each GPU."""
    count = ctypes.c_int()
    hip.call("hipGetDeviceCount", ctypes.byref(count))
    for device in range(count.value):
        hip.call("hipSetDevice", device)
        out = np.zeros(1, "i4")
        hip.Module(code).run("mark", 1, 1, out)
        print(out[0])


def illegal(code: bytes) -> None:
    hip.Module(code).launch("illegal", 1, 1)
    hip.call("hipDeviceSynchronize")


def wild_store(code: bytes) -> None:
    hip.Module(code).launch("mark", 1, 1, c_void_p(0x123000))
    hip.call("hipDeviceSynchronize")


def idle(code: bytes) -> None:
    """Print the share of a core that ten idle queues and a waiting kernel use."""
    module, words = hip.Module(code), hip.shared_words(2)
    streams = [private_stream() for _ in range(11)]
    module.launch("gate", 1, 64, hip.address(words), stream=streams[0])
    while not words[1]:
        time.sleep(0.01)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.5)
    print((time.process_time() - before) / 0.5)
    words[0] = 1
    hip.call("hipStreamSynchronize", streams[0])
    assert words[1] == 2


def churn(code: bytes) -> None:
    module, words = hip.Module(code), hip.shared_words(1)

    def threads_and_files_after(rounds: int) -> list[int]:
        for _ in range(rounds):
            stream = private_stream()
            module.launch("mark", 1, 1, hip.address(words), stream=stream)
            hip.call("hipStreamSynchronize", stream)
            hip.call("hipStreamDestroy", stream)
        return [len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd")]

    assert threads_and_files_after(2) == threads_and_files_after(10)


def rectangle(_: bytes) -> None:
    """HIP gives a pitched copy from pinned memory to the copy engine."""
    source, out = hip.shared_words(64 * 64), np.zeros((64, 32), "u4")
    source[:] = np.arange(source.size)
    target = hip.upload(out)
    pitches = c_size_t(4 * 32), hip.address(source), c_size_t(4 * 64)
    hip.call("hipMemcpy2D", target, *pitches, c_size_t(4 * 20), c_size_t(64), hip.COPY_DEFAULT)
    hip.download(target, out)
    assert_array_equal(out, np.pad(source.reshape(64, 64)[:, :20], [(0, 0), (0, 12)]))


if __name__ == "__main__":
    path, *names = sys.argv[1:]
    if not Path(path).exists():
        Path(path).write_bytes(hip.build(SOURCE))
    for name in names:
        globals()[name](Path(path).read_bytes())
