"""A chunked upload, compute and download over four streams, beside CuPy tuned by hand."""

import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks import peers
from benchmarks.common import command_line, race
from hsastream.bench.racing import Contender

SOURCE = """
extern "C" __global__ void churn(unsigned* values, int steps) {
    unsigned* item = values + blockIdx.x * blockDim.x + threadIdx.x;
    unsigned value = *item;
    for (int step = 0; step < steps; step++) value = (value ^ value >> 15) * 69069u;
    *item = value;
}"""
STREAMS, CHUNKS, BLOCK = 4, 32, 256
# Items in a chunk, and steps of the kernel. On a GPU it takes about as long as a copy.
GPU_WORK, SMALL_WORK = (2 << 20, 500), (1 << 12, 10)
SAMPLE = 509  # NumPy follows the kernel for one item in so many


def expected(values: Any, steps: int) -> Any:
    for _ in range(steps):
        values = (values ^ values >> 15) * np.uint32(69069)
    return values


def checked(contender: Contender, result: Any, answer: Any) -> Contender:
    sample = result.reshape(-1)[::SAMPLE]

    async def run(count: int) -> float:
        sample.fill(0)
        start = time.perf_counter()
        await contender(count)
        seconds = time.perf_counter() - start
        np.testing.assert_array_equal(sample, answer)
        return seconds

    return run


class Pipeline:
    def __init__(self, device: hs.Device, churn: hs.Kernel, items: int, steps: int) -> None:
        self.streams = [device.open_stream(f"stream {n + 1}") for n in range(STREAMS)]
        self._chunks = [device.empty(items, np.uint32) for _ in range(STREAMS)]
        geometry = {"grid": items // BLOCK, "block": BLOCK}
        self._launches = [churn.bind(chunk, steps, **geometry) for chunk in self._chunks]

    async def _work(self, turn: int, rows: Sequence[int], source: Any, target: Any) -> None:
        stream, chunk = self.streams[turn], self._chunks[turn]
        for row in rows:
            await stream.copy(chunk, source[row])
            await stream.launch(self._launches[turn])
            await stream.copy(target[row], chunk)
        await stream.wait_idle()

    async def run(self, source: Any, target: Any, count: int, streams: int = STREAMS) -> None:
        for _ in range(count):
            async with trio.open_nursery() as nursery:
                for turn in range(streams):
                    rows = range(turn, len(source), streams)
                    nursery.start_soon(self._work, turn, rows, source, target)


async def main() -> None:
    options = command_line(__doc__, run_kernels=True, trace="also write overlap.json")
    async with hs.open_device(options.device) as device:
        items, steps = GPU_WORK if device.backend == "cuda" else SMALL_WORK
        values = np.random.default_rng(0).integers(2**32, size=(CHUNKS, items), dtype=np.uint32)
        pipeline = Pipeline(device, (await device.compile(SOURCE))["churn"], items, steps)
        source = await device.upload(values, memory="host")
        target, array = device.empty_like(source), np.empty_like(values)
        pinned, view = partial(pipeline.run, source, target), np.asarray(target)
        entries: dict[str, tuple[Contender, Any]] = {}
        if device.backend == "cuda":
            print(device, peers.versions(device))
            by_hand = peers.of(device).pipeline(SOURCE, values, steps, STREAMS, BLOCK)
            entries["CuPy, pinned memory"] = by_hand
        entries["hsastream, host buffers"] = pinned, view
        entries["the same on one stream"] = partial(pinned, streams=1), view
        entries["hsastream, NumPy arrays"] = partial(pipeline.run, values, array), array
        answer = expected(values.reshape(-1)[::SAMPLE].copy(), steps)
        contenders = {name: checked(*entry, answer) for name, entry in entries.items()}
        title = f"{CHUNKS} chunks of {values[0].nbytes >> 10:,} KiB, there and back"
        await race(device, title, contenders, 2, options.rounds)
        for _, result in entries.values():
            np.testing.assert_array_equal(result, view)
        if options.trace:
            with device.trace("overlap.json"):
                await pinned(1)


if __name__ == "__main__":
    trio.run(main)
