"""The host time that a kernel on three tensors adds to a small PyTorch operation, on an NVIDIA GPU.

Each contender repeats the operation and then its own launch, on PyTorch's current stream, through
to completion. One that is missing or fails is left out, with a note.
"""

import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line

SOURCE = """
extern "C" __global__ void add(const float* x, const float* y, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] + y[i];
}"""
ITEMS, BLOCK = 1024, 256
GROUPS = ITEMS // BLOCK
COUNT = 2000
ALONE, DIRECT = "the operation alone", "hs.jit"

Issue = Callable[[int], Awaitable[None]]
Tensor = torch.Tensor


def alone(x: Tensor, y: Tensor, out: Tensor) -> Issue:
    async def issue(count: int) -> None:
        for _ in range(count):
            x.add_(1)

    return issue


def direct(x: Tensor, y: Tensor, out: Tensor) -> Issue:
    add = hs.jit(SOURCE)["add"]

    async def issue(count: int) -> None:
        for _ in range(count):
            x.add_(1)
            add(x, y, out, ITEMS, grid=GROUPS, block=BLOCK)

    return issue


def launch(stream: hs.Stream, add: hs.Kernel, x: Tensor, y: Tensor, out: Tensor) -> Issue:
    async def issue(count: int) -> None:
        for _ in range(count):
            x.add_(1)
            await stream.launch(add, x, y, out, ITEMS, grid=GROUPS, block=BLOCK)

    return issue


def external(
    device: hs.Device, stream: hs.Stream, on_buffer: bool, x: Tensor, y: Tensor, out: Tensor
) -> Issue:
    """The operation itself is the call, so all that it adds is ours."""
    written = device.zeros(ITEMS, np.float32) if on_buffer else x
    view = torch.from_dlpack(written) if on_buffer else x
    call = device.external(lambda native: view.add_(1), writes=[written])

    async def issue(count: int) -> None:
        for _ in range(count):
            await stream.launch(call)

    return issue


def raw_kernel(x: Tensor, y: Tensor, out: Tensor) -> Issue:
    """CuPy's current stream is the default one, as PyTorch's is here, so it need not ask."""
    import cupy

    add, items = cupy.RawKernel(SOURCE, "add"), np.int32(ITEMS)
    grid, block = (GROUPS,), (BLOCK,)

    async def issue(count: int) -> None:
        for _ in range(count):
            x.add_(1)
            add(grid, block, (x.data_ptr(), y.data_ptr(), out.data_ptr(), items))

    return issue


def triton_kernel(compiled: bool, x: Tensor, y: Tensor, out: Tensor) -> Issue:
    """A compiled kernel skips the checks, and the choice of a variant."""
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(x, y, out, n):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

    add = kernel[GROUPS, 1, 1]
    if compiled:
        add = add(x, y, out, ITEMS)[GROUPS, 1, 1]
    return positional(add, x, y, out)


def compile_kernel(x: Tensor, y: Tensor, out: Tensor) -> Issue:
    add = torch.cuda._compile_kernel(SOURCE, "add")
    grid, block = (GROUPS, 1, 1), (BLOCK, 1, 1)

    async def issue(count: int) -> None:
        for _ in range(count):
            x.add_(1)
            add(grid, block, [x, y, out, ITEMS])

    return issue


def tvm_launcher(device: hs.Device, x: Tensor, y: Tensor, out: Tensor) -> Issue:
    from benchmarks.peers import tvm
    from hsastream.native._launch import unwrap

    cubin = unwrap(device).engine.backend.compiler.compile(SOURCE, ()).code
    return positional(tvm.launcher("add", cubin), x, y, out)


def positional(add: Callable[..., object], x: Tensor, y: Tensor, out: Tensor) -> Issue:
    async def issue(count: int) -> None:
        for _ in range(count):
            x.add_(1)
            add(x, y, out, ITEMS)

    return issue


async def main() -> None:
    options = command_line(__doc__, 15)
    on_gpu = torch.cuda.is_available()
    place = "cuda" if on_gpu else "cpu"  # the latter only shows that ours run
    async with hs.open_device(place) as device, device.open_stream() as stream:

        async def microseconds(issue: Issue, count: int) -> float:
            start = time.perf_counter()
            await issue(count)
            await stream.wait_idle()
            if on_gpu:
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / count * 1e6

        kernels = {
            DIRECT: direct,
            "await stream.launch": partial(launch, stream, (await device.compile(SOURCE))["add"]),
            "CuPy's RawKernel, given data_ptr()": raw_kernel,
            "Triton": partial(triton_kernel, False),
            "Triton, compiled kernel": partial(triton_kernel, True),
            "torch.cuda._compile_kernel": compile_kernel,
            "tvm-ffi's cubin launcher": partial(tvm_launcher, device),
        }
        calls = {
            "as an external call on a tensor": partial(external, device, stream, False),
            "as an external call on a buffer": partial(external, device, stream, True),
        }
        ready: dict[str, Issue] = {}
        for name, make in {ALONE: alone, **kernels, **calls}.items():
            x, y, out = (torch.ones(ITEMS, device=place) for _ in range(3))
            try:
                await microseconds(issue := make(x, y, out), 100)
                if name in kernels:
                    torch.testing.assert_close(out, x + y)
                ready[name] = issue
            except Exception as error:
                print(f"{name} is left out: {type(error).__name__}: {str(error)[:300]}")
        times: dict[str, list[float]] = {name: [] for name in ready}
        for _ in range(options.rounds):  # in turns, so that a slow spell falls on all alike
            for name, issue in ready.items():
                times[name].append(await microseconds(issue, COUNT))
        report(device, times)


def report(device: hs.Device, times: dict[str, list[float]]) -> None:
    added = {
        name: statistics.median(a - b for a, b in zip(each, times[ALONE], strict=True))
        for name, each in times.items()
    }
    print(f"{device}\n{'Medians, in µs':36}{'in all':>8}{'added':>8}{'/ ' + DIRECT:>10}")
    for name, each in times.items():
        ratio = added[name] / added.get(DIRECT, np.nan)
        print(f"{name:36}{statistics.median(each):8.2f}{added[name]:8.2f}{ratio:10.2f}")


if __name__ == "__main__":
    trio.run(main)
