"""Device printf's rate and memory, and a host call's round trip."""

import contextlib
import os
import resource
import sys
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line, race
from hsastream.bench.racing import Contender

SOURCE = r"""
#include <hsastream/rpc.h>
#define ITEM (blockIdx.x * blockDim.x + threadIdx.x)
extern "C" __global__ void numbers() { printf("item %u: %d, %.3f\n", ITEM, -7, ITEM / 3.0); }
extern "C" __global__ void strings() { printf("item %u: %s\n", ITEM, "ready"); }
extern "C" __global__ void calls(int count) { for (int i = 0; i < count; i++) hs_call(1, i); }
"""
FLOOD = 10_000_000


def printing(kernel: hs.Kernel, *, hook: bool) -> Contender:
    async def run(count: int) -> None:
        on_print = (lambda message: None) if hook else None
        with Path(os.devnull).open("w") as sink, contextlib.redirect_stdout(sink):
            async with kernel.module.device.open_stream(on_print=on_print) as stream:
                await stream.launch(kernel, grid=hs.cover(count))

    return run


def calling(kernel: hs.Kernel, *, asynchronous: bool) -> Contender:
    async def later(value: int) -> int:
        await trio.lowlevel.checkpoint()
        return value

    async def run(count: int) -> None:
        handlers = {1: later if asynchronous else abs}
        async with kernel.module.device.open_stream(handlers=handlers) as stream:
            await stream.launch(kernel, count, grid=1, block=1)

    return run


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


async def main() -> None:
    options = command_line(
        __doc__, rounds=5, run_kernels=True, flood="also print ten million lines"
    )
    async with hs.open_device(options.device) as device:
        print(device)
        module = await device.compile(SOURCE)
        lines = {
            "numbers, to a hook": printing(module["numbers"], hook=True),
            "numbers, to sys.stdout": printing(module["numbers"], hook=False),
            "a string, to a hook": printing(module["strings"], hook=True),
        }
        await race(device, "A printed line", lines, 51_200, options.rounds)
        calls = {
            "plain handler": calling(module["calls"], asynchronous=False),
            "async handler": calling(module["calls"], asynchronous=True),
        }
        await race(device, "A host call's round trip", calls, 1000, options.rounds)
        if options.flood:
            before = peak_megabytes()
            await lines["numbers, to a hook"](FLOOD)
            grown = peak_megabytes() - before
            print(f"{FLOOD:,} lines raised peak memory by {grown:.1f} MB")


if __name__ == "__main__":
    trio.run(main)
