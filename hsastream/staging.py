"""Moves bytes between NumPy arrays and buffers. No device ever touches an array's own memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray

from hsastream.backends.base import Memory
from hsastream.buffer import Buffer, host_view
from hsastream.future import Future
from hsastream.native._core import lib
from hsastream.scheduler.lane import Lane, Writer
from hsastream.scheduler.memory import Span
from hsastream.scheduler.resources import Resources

CHUNK_BYTES = 8 << 20
_ON_LOOP_BYTES = 1 << 20  # about 0.1 ms of copying

Array = NDArray[Any]


def pieces(array: Array, limit: int) -> Iterator[Array]:
    """Views that cover the array in C order, each of at most `limit` bytes or one item."""
    if array.nbytes <= limit or array.size == 1:
        yield array
    elif (row := array.nbytes // len(array)) > limit and array.ndim > 1:
        for part in array:
            yield from pieces(part, limit)
    else:
        step = max(limit // row, 1)
        for start in range(0, len(array), step):
            yield array[start : start + step]


def _chunks(array: Array, buffer: Buffer) -> Iterator[tuple[Array, Span]]:
    address = buffer._address
    for piece in pieces(array, CHUNK_BYTES):
        yield piece, Span(buffer._allocation, address, piece.nbytes, ordered=False)
        address += piece.nbytes


class Mover:
    """Queues copies on one lane, and stages arrays in pinned memory."""

    def __init__(self, lane: Lane, resources: Resources) -> None:
        self.lane, self.resources = lane, resources

    def submit(
        self, label: str, write: Writer, reads: Sequence[Span], writes: Sequence[Span]
    ) -> Future:
        future = Future()
        future._label = label
        self.lane.submit(future, write, (reads, writes), reads=reads, writes=writes)
        if self.lane.timed():
            future._record_times()
        return future

    def submit_copy(self, target: Span, source: Span) -> Future:
        copy = (target._address, source._address, source.nbytes, self.lane.timed())
        label = f"copy {source._allocation.memory} to {target._allocation.memory}"
        return self.submit(label, lambda queue: lib.hs_copy(queue.ring, *copy), [source], [target])

    async def temporary(self, size: int, memory: Memory = "host") -> Span:
        allocation = await self.resources.allocate(size, memory)
        return Span(allocation, allocation.address, size, ordered=False)

    async def assign(self, target: Array, source: Array) -> None:
        """`target[...] = source`, of which no part is still running when this returns or raises."""
        scheduler = self.lane.scheduler
        scheduler.check_open()
        if source.nbytes <= _ON_LOOP_BYTES:
            np.copyto(target, source)
            return
        for into, piece in zip(*(pieces(a, CHUNK_BYTES) for a in (target, source)), strict=True):
            await trio.lowlevel.checkpoint_if_cancelled()
            scheduler.check_open()
            await scheduler.offload(partial(np.copyto, into, piece), wait=True)

    def reaches(self, buffer: Buffer) -> bool:
        """Whether the host can use the buffer's memory directly."""
        return buffer.memory == "host" or self.lane.scheduler.backend.unified_memory

    async def write(self, target: Buffer, source: Array) -> None:
        """Writes a buffer that nothing else is using, staging one chunk while another is sent."""
        if self.reaches(target):
            await self.assign(host_view(target, target.dtype, source.shape), source)
            return
        sent: deque[Future] = deque()
        for piece, chunk in _chunks(source, target):
            staging = await self.temporary(piece.nbytes)
            await self.assign(host_view(staging, target.dtype, piece.shape), piece)
            await self.lane.wait_room()
            sent.append(self.submit_copy(chunk, staging))
            if len(sent) > 1:
                await sent.popleft()
        await sent.popleft()

    async def read(self, target: Array, source: Buffer) -> None:
        """Reads a buffer that nothing is writing."""
        if self.reaches(source):
            await self.assign(target, host_view(source, source.dtype, target.shape))
            return
        asked: deque[tuple[Future, Array, Array]] = deque()
        for piece, chunk in _chunks(target, source):
            staging = await self.temporary(piece.nbytes)
            await self.lane.wait_room()
            view = host_view(staging, source.dtype, piece.shape)
            asked.append((self.submit_copy(staging, chunk), piece, view))
            if len(asked) > 1:
                await self.receive(*asked.popleft())
        await self.receive(*asked.popleft())

    async def receive(self, future: Future, target: Array, staged: Array) -> None:
        await future
        await self.assign(target, staged)
