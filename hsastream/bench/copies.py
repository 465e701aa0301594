"""Uploads and downloads of ordinary NumPy arrays, each through to completion."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsastream import Buffer, Device
from hsastream.bench.heats import Attempt, Heat, Peer, repeating
from hsastream.bench.racing import Contender
from hsastream.bench.workload import Workload

SIZES = {
    "256 bytes": 256,
    "8 KiB": 8 << 10,
    "128 KiB": 128 << 10,
    "1 MiB": 1 << 20,
    "8 MiB": 8 << 20,
    "64 MiB": 64 << 20,
    "256 MiB": 256 << 20,
}
_ROUND_BYTES, _MOST_IN_A_ROUND = 64 << 20, 200
_LARGEST_QUICK = 128 << 10


def _uploading(device: Device, array: NDArray[Any]) -> Contender:
    async def contender(count: int) -> None:
        for _ in range(count):
            await (await device.upload(array)).wait_idle()

    return contender


def _downloading(device: Device, array: NDArray[Any]) -> Contender:
    buffer: Buffer | None = None

    async def contender(count: int) -> None:
        nonlocal buffer
        if buffer is None:  # in the round that warms up
            buffer = await device.upload(array)
        for _ in range(count):
            await buffer.download()

    return contender


def _peer_upload(peer: Peer, array: NDArray[Any], way: str) -> Contender:
    return repeating(peer.upload(array, way))


def _peer_download(peer: Peer, array: NDArray[Any]) -> Contender:
    download = peer.download(array)
    if not np.array_equal(download(), array):
        raise ValueError("the array came back changed")
    return repeating(download)


def heats(work: Workload, peer: Peer | None, *, quick: bool = False) -> Iterator[Heat]:
    device = work.module.device
    for label, size in SIZES.items():
        if quick and size > _LARGEST_QUICK:
            return
        array = np.arange(size // 4, dtype=np.uint32)
        count = 1 if quick else max(1, min(_ROUND_BYTES // size, _MOST_IN_A_ROUND))
        up = {"hsastream": _uploading(device, array)}
        down = {"hsastream": _downloading(device, array)}
        if peer is not None:
            for way in peer.upload_ways:
                up[f"{peer.name}, {way}"] = Attempt(_peer_upload, peer, array, way)
            down[peer.name] = Attempt(_peer_download, peer, array)
        yield Heat(f"Upload {label}", up, count)
        yield Heat(f"Download {label}", down, count)
