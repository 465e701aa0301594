"""What launches on tensors and external calls cost beside PyTorch, on an NVIDIA GPU."""

import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import cupy
import numpy as np
import torch
import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line, race

SOURCE = """
extern "C" __global__ void add(const float* x, const float* y, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] + y[i];
}"""
ITEMS, BLOCK = 1024, 256
GROUPS = ITEMS // BLOCK


async def main() -> None:
    options = command_line(__doc__)
    async with hs.open_device("cuda") as device, device.open_stream() as stream:
        add, raw = (await device.compile(SOURCE))["add"], cupy.RawKernel(SOURCE, "add")
        x, y, out = (torch.zeros(ITEMS, device="cuda") for _ in range(3))
        buffer, items = device.zeros(ITEMS, np.float32), np.int32(ITEMS)
        view = torch.from_dlpack(buffer)
        on_buffer = device.external(lambda native: view.add_(1), writes=[buffer])
        on_tensor = device.external(lambda native: x.add_(1), writes=[x])

        async def alone(count: int) -> None:
            for _ in range(count):
                x.add_(1)

        async def ours(count: int) -> None:
            for _ in range(count):
                x.add_(1)
                await stream.launch(add, x, y, out, ITEMS, grid=GROUPS, block=BLOCK)

        async def cupys(count: int) -> None:
            for _ in range(count):
                x.add_(1)
                raw((GROUPS,), (BLOCK,), (x.data_ptr(), y.data_ptr(), out.data_ptr(), items))

        def calls(external: hs.External) -> Callable[[int], Awaitable[None]]:
            async def issue(count: int) -> None:
                for _ in range(count):
                    await stream.launch(external)

            return issue

        def finished(issue: Callable[[int], Awaitable[None]]) -> Callable[[int], Awaitable[float]]:
            async def contender(count: int) -> float:
                start = time.perf_counter()
                await issue(count)
                await stream.wait_idle()
                torch.cuda.synchronize()
                return time.perf_counter() - start

            return contender

        ways = {
            "the operation alone": alone,
            "then a launch on three tensors": ours,
            "then CuPy's RawKernel, given data_ptr()": cupys,
            "as an external call on a buffer": calls(on_buffer),
            "as an external call on a tensor": calls(on_tensor),
        }
        contenders = {name: finished(issue) for name, issue in ways.items()}
        await race(device, "A PyTorch operation", contenders, 2000, options.rounds)


if __name__ == "__main__":
    trio.run(main)
