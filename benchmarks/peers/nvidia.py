"""CuPy, cuda.core, Triton, and the driver called from C."""

import ctypes
from ctypes import c_void_p
from importlib.metadata import version

import cupy
import numpy as np
import torch
import trio
import triton
import triton.language as tl
from cuda import core

import hsastream as hs
from benchmarks.common import ITEMS, SAXPY, Contender, blocking, clocked
from benchmarks.peers import Entries, c_loops, check


def versions() -> str:
    return f"CuPy {cupy.__version__}, cuda.core {version('cuda-core')}, Triton {triton.__version__}"


def _cupy() -> Entries:
    kernel, stream = cupy.RawKernel(SAXPY, "saxpy"), cupy.cuda.Stream(non_blocking=True)
    x, y = (cupy.zeros(ITEMS, np.float32) for _ in range(2))
    grid, block, args = (1,), (ITEMS,), (np.float32(2), x, y, np.int32(ITEMS))

    def sustained(count: int) -> None:
        with stream:
            for _ in range(count):
                kernel(grid, block, args)
        stream.synchronize()

    def round_trips(count: int) -> None:
        with stream:
            for _ in range(count):
                kernel(grid, block, args)
                stream.synchronize()

    async def in_thread(count: int) -> None:
        for _ in range(count):
            kernel(grid, block, args, stream=stream)
            await trio.to_thread.run_sync(stream.synchronize)

    return Entries(
        sustained={"CuPy RawKernel": blocking(sustained)},
        round_trip={"CuPy, blocking": blocking(round_trips), "CuPy, to_thread": clocked(in_thread)},
    )


def _cuda_core() -> Contender:
    gpu = core.Device()
    gpu.set_current()
    stream, options = gpu.create_stream(), core.ProgramOptions(arch=f"sm_{gpu.arch}")
    kernel = core.Program(SAXPY, "c++", options).compile("cubin").get_kernel("saxpy")
    config, arrays = core.LaunchConfig(grid=1, block=ITEMS), [cupy.zeros(ITEMS, "f4") for _ in "xy"]
    a, n = np.float32(2), np.int32(ITEMS)

    def sustained(count: int) -> None:
        launch, (x, y) = core.launch, (array.data.ptr for array in arrays)
        for _ in range(count):
            launch(stream, config, kernel, a, x, y, n)
        stream.sync()

    return blocking(sustained)


@triton.jit
def _saxpy(a, x, y, n):
    i = tl.arange(0, 32)
    tl.store(y + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def _triton() -> Contender:
    x, y = (torch.zeros(ITEMS, device="cuda") for _ in range(2))
    launch = _saxpy[(1,)](2.0, x, y, ITEMS, num_warps=1)[(1, 1, 1)]  # skips the JIT's dispatch

    def sustained(count: int) -> None:
        for _ in range(count):
            launch(2.0, x, y, ITEMS)
        torch.cuda.current_stream().synchronize()

    return blocking(sustained)


def _c_loop(*, sync_each: bool) -> Contender:
    driver, loops = ctypes.CDLL("libcuda.so.1"), c_loops()
    kernel, stream = cupy.RawKernel(SAXPY, "saxpy"), cupy.cuda.Stream(non_blocking=True)
    arrays = [cupy.zeros(ITEMS, np.float32) for _ in range(2)]
    calls = driver.cuLaunchKernel, driver.cuStreamSynchronize if sync_each else None

    def run(count: int) -> None:
        handles = (kernel.kernel.ptr, stream.ptr, *(array.data.ptr for array in arrays))
        check(loops.launch_saxpy(*calls, *map(c_void_p, handles), ITEMS, count))
        stream.synchronize()

    return blocking(run)


def launchers(device: hs.Device, batch: int) -> Entries:
    entries = _cupy()
    entries.sustained["cuda.core"] = _cuda_core()
    entries.sustained["Triton, compiled kernel"] = _triton()
    entries.sustained["C loop"] = _c_loop(sync_each=False)
    entries.round_trip["C loop"] = _c_loop(sync_each=True)
    return entries
