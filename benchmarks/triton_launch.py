"""What the launch of a Triton function costs the host, beside `fn[grid](...)` on a GPU."""

import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import trio
import triton
import triton.language as tl

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line, race
from hsastream.bench.racing import Contender

ITEMS, BATCH, GRID = 1024, 256, (4,)


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + index, index < n) + tl.load(y + index, index < n)
    tl.store(out + index, total, index < n)


tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 512)], ["n"])(add)
guided = triton.heuristics({"EVEN": lambda args: args["n"] % 512 == 0})(tuned)


def blocks(meta: dict[str, Any]) -> tuple[int]:
    return (-(-meta["n"] // meta["BLOCK"]),)


def contender(stream: hs.Stream, batch: Callable[[], Awaitable[None]], drained: bool) -> Contender:
    async def run(count: int) -> float:
        total = 0.0
        for _ in range(count // BATCH):
            start = time.perf_counter()
            await batch()
            queued = time.perf_counter()
            await stream.wait_idle()
            torch.cuda.synchronize()
            total += (time.perf_counter() if drained else queued) - start
        return total

    return run


async def called(function: Any, grid: Any, x: Any, y: Any, out: Any) -> None:
    if grid is blocks:
        for _ in range(BATCH):
            function[grid](x=x, y=y, out=out, n=ITEMS)
    else:
        for _ in range(BATCH):
            function[grid](x, y, out, ITEMS, BLOCK=256)


async def ours(stream: hs.Stream, kernel: Any, grid: Any, x: Any, y: Any, out: Any) -> None:
    for _ in range(BATCH):
        await stream.launch(kernel, x, y, out, ITEMS, grid=grid)


async def main() -> None:
    options = command_line(__doc__)
    if not torch.cuda.is_available():
        sys.exit("Triton's own launcher needs PyTorch with a GPU")
    async with hs.open_device(options.device) as device, device.open_stream() as stream:
        print(device, f"Triton {triton.__version__}, PyTorch {torch.__version__}")
        tensors = [torch.zeros(ITEMS, device=f"cuda:{device.index}") for _ in range(3)]
        buffers = [device.zeros(ITEMS, "float32") for _ in range(3)]
        for title, function, kernel, grid, drained in [
            ("Host cost of a launch", add, hs.triton(add, BLOCK=256), GRID, False),
            ("Launches, through to completion", add, hs.triton(add, BLOCK=256), GRID, True),
            ("Host cost, autotuned, with a grid function", tuned, hs.triton(tuned), blocks, False),
            ("The same, under a heuristic", guided, hs.triton(guided), blocks, False),
        ]:
            batches = {
                "hsastream, buffers": partial(ours, stream, kernel, grid, *buffers),
                "hsastream, tensors": partial(ours, stream, kernel, grid, *tensors),
                "fn[grid](...)": partial(called, function, grid, *tensors),
                "hs.triton(fn)[grid](...)": partial(called, hs.triton(function), grid, *tensors),
            }
            for batch in batches.values():
                await batch()  # compiles and tunes
            contenders = {name: contender(stream, each, drained) for name, each in batches.items()}
            await race(device, title, contenders, 8 * BATCH, options.rounds)


if __name__ == "__main__":
    trio.run(main)
