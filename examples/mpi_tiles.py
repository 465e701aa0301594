"""The demo's tiles over MPI ranks, one device a rank.

Run `mpiexec -n 2 python -m mpi4py mpi_tiles.py`, so that an error on one rank stops them all.
"""

import os
import sys

import numpy as np
import trio
from mpi4py import MPI

import hsastream as hs
from hsastream.cli import demo

TILES, SIZE = 8, 64


def choose_device(local_rank: int) -> str:
    """Also right when the launcher shows each rank only its own GPU."""
    devices = hs.devices()
    backend = os.environ.get("HSASTREAM_DEVICE", devices[0].backend).partition(":")[0]
    count = sum(device.backend == backend for device in devices)
    return f"{backend}:{local_rank % max(count, 1)}"


async def process(name: str, tiles: demo.Image) -> tuple[demo.Image, demo.Counts]:
    async with hs.open_device(name) as device:
        return await demo.process(await demo.compile_pipeline(device), tiles)


def main() -> None:
    world = MPI.COMM_WORLD
    name = choose_device(world.Split_type(MPI.COMM_TYPE_SHARED).rank)
    tiles = demo.make_tiles(TILES, SIZE) if world.rank == 0 else None
    share = world.scatter(None if tiles is None else np.array_split(tiles, world.size))
    results = world.gather((name, *trio.run(process, name, share)))  # MPI blocks: keep it outside
    if tiles is not None:
        names, edges, counts = zip(*results, strict=True)
        if wrong := demo.wrong_tiles(tiles, np.concatenate(edges), np.concatenate(counts)):
            sys.exit(f"{wrong} tiles differ from NumPy")
        print(f"{TILES} tiles match NumPy, from {', '.join(names)}")


if __name__ == "__main__":
    main()
