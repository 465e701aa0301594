"""CuPy, cuda.core, Triton, apache-tvm-ffi, and the driver called from C."""

import ctypes
from ctypes import c_void_p
from functools import partial
from importlib.metadata import version
from itertools import cycle
from typing import Any

import cupy
import cupyx
import numpy as np
import torch
import trio
import triton
import triton.language as tl
import triton.testing
from cuda import core

import hsastream as hs
from benchmarks.common import blocking
from benchmarks.peers import Entries, c_loops, check, sustained
from hsastream.bench.heats import Attempt, repeating
from hsastream.bench.overhead import ITEMS, SAXPY
from hsastream.bench.racing import Contender


def versions() -> str:
    return f"CuPy {cupy.__version__}, cuda.core {version('cuda-core')}, Triton {triton.__version__}"


def _on(stream: Any, contender: Contender) -> Contender:
    """CuPy launches faster on its current stream than on one that it is passed."""

    async def run(count: int) -> None:
        with stream:
            await contender(count)

    return run


def _cupy(way: str) -> Contender:
    kernel, stream = cupy.RawKernel(SAXPY, "saxpy"), cupy.cuda.Stream(non_blocking=True)
    x, y = (cupy.zeros(ITEMS, np.float32) for _ in range(2))

    def arguments(factor: float) -> tuple[Any, ...]:
        return (1,), (ITEMS,), (np.float32(factor), x, y, np.int32(ITEMS))

    launch = partial(kernel, *arguments(2))

    async def in_thread(count: int) -> None:
        for _ in range(count):
            launch()
            await trio.to_thread.run_sync(stream.synchronize)

    ways = {
        "sustained": sustained(kernel, arguments, stream.synchronize),
        "blocking": repeating(launch, stream.synchronize),
        "to_thread": in_thread,
    }
    return _on(stream, ways[way])


def _cubin() -> Any:
    gpu = core.Device()
    gpu.set_current()
    return core.Program(SAXPY, "c++", core.ProgramOptions(arch=f"sm_{gpu.arch}")).compile("cubin")


def _cuda_core() -> Contender:
    kernel, stream = _cubin().get_kernel("saxpy"), core.Device().create_stream()
    config, arrays = core.LaunchConfig(grid=1, block=ITEMS), [cupy.zeros(ITEMS, "f4") for _ in "xy"]

    def arguments(factor: float) -> tuple[Any, ...]:
        x, y = (array.data.ptr for array in arrays)
        return stream, config, kernel, np.float32(factor), x, y, np.int32(ITEMS)

    return sustained(core.launch, arguments, stream.sync)


def _tvm_ffi() -> Contender:
    import tvm_ffi

    from benchmarks.peers import tvm

    stream = cupy.cuda.Stream(non_blocking=True)
    x, y = torch.ones(ITEMS, device="cuda"), torch.zeros(ITEMS, device="cuda")
    tensors = tvm_ffi.from_dlpack(x), tvm_ffi.from_dlpack(y)  # its own type is the fastest to pass
    torch.cuda.synchronize()
    launch = tvm.launcher("saxpy", bytes(_cubin().code), stream.ptr)
    launch(2.0, *tensors, ITEMS)
    stream.synchronize()
    np.testing.assert_array_equal(y.cpu().numpy(), 2)
    return sustained(launch, lambda factor: (factor, *tensors, ITEMS), stream.synchronize)


@triton.jit
def _saxpy(a, x, y, n):
    i = tl.arange(0, 32)
    tl.store(y + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def _triton() -> Contender:
    x, y = (torch.zeros(ITEMS, device="cuda") for _ in range(2))
    launch = _saxpy[(1,)](2.0, x, y, ITEMS, num_warps=1)[(1, 1, 1)]  # skips the JIT's dispatch
    wait = torch.cuda.current_stream().synchronize
    return sustained(launch, lambda factor: (factor, x, y, ITEMS), wait)


def _c_loop(sync_each: bool) -> Contender:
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
    return Entries(
        sustained={
            "CuPy RawKernel": Attempt(_cupy, "sustained"),
            "cuda.core": Attempt(_cuda_core),
            "Triton, compiled kernel": Attempt(_triton),
            "tvm-ffi, cubin launcher": Attempt(_tvm_ffi),
            "C loop": Attempt(_c_loop, False),
        },
        round_trip={
            "CuPy, blocking": Attempt(_cupy, "blocking"),
            "CuPy, to_thread": Attempt(_cupy, "to_thread"),
            "C loop": Attempt(_c_loop, True),
        },
    )


def graphs(chain: int) -> Entries:
    """The contenders count kernels."""
    driver, loops = ctypes.CDLL("libcuda.so.1"), c_loops()
    kernel, stream = cupy.RawKernel(SAXPY, "saxpy"), cupy.cuda.Stream(non_blocking=True)
    args = (np.float32(2), *(cupy.zeros(ITEMS, np.float32) for _ in range(2)), np.int32(ITEMS))
    kernel((1,), (ITEMS,), args)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        for _ in range(chain):
            kernel((1,), (ITEMS,), args)
        graph = stream.end_capture()

    def replays(sync: object, count: int) -> None:
        handles = c_void_p(graph.graphExec), c_void_p(stream.ptr)
        check(loops.launch_graph(driver.cuGraphLaunch, sync, *handles, count // chain))
        stream.synchronize()

    name = "cuGraphLaunch from C"
    return Entries(
        sustained={name: blocking(partial(replays, None))},
        round_trip={name: blocking(partial(replays, driver.cuStreamSynchronize))},
    )


def dependencies() -> dict[str, Contender]:
    kernel = cupy.RawKernel(SAXPY, "saxpy")
    one, two = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    ping, pong = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
    x, y = (cupy.zeros(ITEMS, np.float32) for _ in range(2))
    grid, block, args = (1,), (ITEMS,), (np.float32(1), x, y, np.int32(ITEMS))

    def two_streams(count: int) -> None:
        for _ in range(count // 2):
            kernel(grid, block, args, stream=one)
            ping.record(one)
            two.wait_event(ping)
            kernel(grid, block, args, stream=two)
            pong.record(two)
            one.wait_event(pong)
        two.synchronize()

    return {"CuPy, two streams": blocking(two_streams), "CuPy, one stream": _cupy("sustained")}


def pipeline(source: str, values: Any, steps: int, width: int, block: int) -> tuple[Contender, Any]:
    """Over `width` streams, with the array that it fills. All that can be is prepared."""
    kernel, size = cupy.RawKernel(source, "churn"), values[0].nbytes
    inputs, outputs = (cupyx.empty_like_pinned(values) for _ in range(2))
    inputs[...] = values
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(width)]
    chunks = [cupy.empty_like(values[0]) for _ in range(width)]
    plan = [
        (stream, chunk.data, (chunk, np.int32(steps)), given.ctypes, wanted.ctypes)
        for stream, chunk, given, wanted in zip(cycle(streams), cycle(chunks), inputs, outputs)
    ]
    geometry = (values.shape[1] // block,), (block,)

    def run(count: int) -> None:
        for _ in range(count):
            for stream, memory, args, given, wanted in plan:
                memory.copy_from_host_async(given.data, size, stream)
                kernel(*geometry, args, stream=stream)
                memory.copy_to_host_async(wanted.data, size, stream)
            for stream in streams:
                stream.synchronize()

    return blocking(run), outputs


def threaded_tasks(tasks: int) -> list[Contender]:
    """Each launches on its own stream, and waits on a thread."""
    kernel, x = cupy.RawKernel(SAXPY, "saxpy"), cupy.zeros(ITEMS, np.float32)
    grid, block = (1,), (ITEMS,)

    async def task(stream: Any, args: tuple[Any, ...], count: int) -> None:
        for _ in range(count):
            kernel(grid, block, args, stream=stream)
            await trio.to_thread.run_sync(stream.synchronize)

    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(tasks)]
    return [partial(task, s, (np.float32(2), x, x.copy(), np.int32(ITEMS))) for s in streams]


def do_bench(x: hs.Buffer, y: hs.Buffer, block: int) -> float:
    """The median seconds for the same source on the same memory. It always flushes the cache."""
    kernel = cupy.RawKernel(SAXPY, "saxpy")
    args = (np.float32(1e-3), cupy.from_dlpack(x), cupy.from_dlpack(y), np.int32(len(x)))
    launch = partial(kernel, (len(x) // block,), (block,), args)
    return float(triton.testing.do_bench(launch, return_mode="median")) / 1e3
