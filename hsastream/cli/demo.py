"""An image pipeline over many tiles on several streams, checked against NumPy."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray

import hsastream as hs

STREAMS = 4

Image = NDArray[np.uint8]
Counts = NDArray[np.uint32]


def make_tiles(count: int, size: int) -> Image:
    """Noisy rings, different on each tile."""
    random = np.random.default_rng(0)
    y, x = np.ogrid[:size, :size]
    tiles = np.empty((count, size, size), np.uint8)
    for tile in tiles:
        rings = np.sin(np.hypot(*(random.uniform(0, size) - axis for axis in (x, y))) / 9)
        tile[...] = 112 + 100 * rings + random.integers(0, 32, tile.shape)
    return tiles


def _filter(image: NDArray[Any], rows: list[int], columns: list[int]) -> NDArray[Any]:
    padded, size = np.pad(image.astype(np.int16), 1, mode="edge"), len(image)
    down = sum(weight * padded[i : i + size] for i, weight in enumerate(rows))
    return np.asarray(sum(w * np.asarray(down)[:, i : i + size] for i, w in enumerate(columns)))


def reference(tile: Image) -> tuple[Image, Counts]:
    smooth, slope = [1, 2, 1], [-1, 0, 1]
    blurred = _filter(tile, smooth, smooth) // 16
    strength = abs(_filter(blurred, smooth, slope)) + abs(_filter(blurred, slope, smooth))
    edges = np.minimum(strength, 255).astype(np.uint8)
    return edges, np.bincount(edges.ravel(), minlength=256).astype(np.uint32)


async def process(module: hs.Module, tiles: Image) -> tuple[Image, Counts]:
    """The edges of each tile, and their histogram."""
    device, size = module.device, tiles.shape[1]
    edges, counts = np.empty_like(tiles), np.empty((len(tiles), 256), np.uint32)
    pixels, groups = hs.cover((size, size)), min(device.limits.compute_units, size)

    async def worker(name: str, indices: Iterator[int]) -> None:
        image, blurred = (device.empty((size, size), np.uint8) for _ in range(2))
        bins = device.empty(256, np.uint32)
        async with device.open_stream(name) as stream:
            for index in indices:
                await stream.copy(image, tiles[index])
                await stream.fill(bins, 0)
                await stream.launch(module["blur"], image, blurred, size, grid=pixels)
                await stream.launch(module["edges"], blurred, image, size, grid=pixels)
                await stream.launch(
                    module["histogram"], image, bins, image.size, grid=groups, block=256
                )
                await stream.copy(edges[index], image)
                await stream.copy(counts[index], bins)

    remaining = iter(range(len(tiles)))
    async with trio.open_nursery() as nursery:
        for number in range(STREAMS):
            nursery.start_soon(worker, f"tiles-{number}", remaining)
    return edges, counts


async def compile_pipeline(device: hs.Device) -> hs.Module:
    return await device.compile(Path(__file__).with_suffix(".hip"))


def wrong_tiles(tiles: Image, edges: Image, counts: Counts) -> int:
    return sum(
        not (np.array_equal(expected[0], image) and np.array_equal(expected[1], bins))
        for expected, image, bins in zip(map(reference, tiles), edges, counts, strict=True)
    )


async def run(name: str | None, count: int, size: int, trace: str | None) -> int:
    tiles = make_tiles(count, size)
    async with hs.open_device(name) as device:
        print(f"device      {device.backend}:{device.index}  {device.name} ({device.arch})")
        print(f"pipeline    upload, blur, edges, histogram, download on {STREAMS} streams")
        module = await compile_pipeline(device)
        await process(module, tiles[:STREAMS])  # fills the memory pool
        with contextlib.nullcontext() if trace is None else device.trace(trace):
            start = time.perf_counter()
            edges, counts = await process(module, tiles)
            seconds = time.perf_counter() - start
    print(f"work        {count} tiles of {size} x {size} in {seconds * 1e3:.1f} ms")
    print(f"throughput  {count / seconds:,.0f} tiles/s, {tiles.size / seconds / 1e6:,.1f} Mpixel/s")
    wrong = wrong_tiles(tiles, edges, counts)
    print(
        "check       " + (f"FAILED: {wrong} tiles differ from NumPy" if wrong else "matches NumPy")
    )
    return int(wrong > 0)
