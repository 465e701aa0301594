"""Copies and fills. NumPy arrays go through pinned staging, so no device ever touches them."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray
from trio.lowlevel import enable_ki_protection

from hsastream.backends.base import Memory
from hsastream.buffer import Buffer, host_view
from hsastream.errors import ArgumentError
from hsastream.future import Future
from hsastream.native._core import lib
from hsastream.scheduler.lane import Lane, Writer
from hsastream.scheduler.memory import Span
from hsastream.scheduler.resources import Resources
from hsastream.scheduler.work import Work

CHUNK_BYTES = 8 << 20
STAGED_BYTES = 64 << 20  # what a stream may have staged ahead of the device
_ON_LOOP_BYTES = 1 << 20  # about 0.1 ms of copying
_LARGEST_PATTERN = 4096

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


def _check_pair(target: Buffer | Array, source: Buffer | Array) -> None:
    for side in (target, source):
        if not isinstance(side, Buffer | np.ndarray):
            raise ArgumentError(f"copy takes buffers and NumPy arrays, not {type(side).__name__}")
    if target.dtype.newbyteorder("=") != source.dtype.newbyteorder("="):
        raise ArgumentError(
            f"cannot copy {source.dtype} into {target.dtype}: convert with astype, or use view"
        )
    flat = target.size == source.size and min(target.ndim, source.ndim) <= 1
    if target.shape != source.shape and not flat:
        raise ArgumentError(f"cannot copy the shape {source.shape} into {target.shape}")
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise ArgumentError("cannot copy into a read-only array")


def _pattern(value: Any, dtype: np.dtype[Any]) -> bytes:
    """The bytes of one item, refusing a value that the type would change other than by rounding."""
    try:
        with np.errstate(over="raise", invalid="raise"):
            item = np.array(value, dtype)
        exact = dtype.kind not in "iub" or item.item() == value
    except (TypeError, ValueError, ArithmeticError):
        exact = False
    if not exact or item.ndim or value is None or (isinstance(value, str) and dtype.kind != "S"):
        raise ArgumentError(f"cannot fill a {dtype} buffer with {value!r}")
    data = item.tobytes()
    if data == data[:1] * len(data):
        return data[:1]
    if len(data) > _LARGEST_PATTERN:
        raise ArgumentError(f"fill takes items of up to {_LARGEST_PATTERN} bytes, not {len(data)}")
    return data


class Transfers:
    """The copies and fills of one lane."""

    def __init__(self, lane: Lane, resources: Resources, timed: bool = False) -> None:
        self._lane, self._resources, self._timed = lane, resources, timed
        self._scheduler = lane.scheduler
        self._staged: deque[tuple[Future, int]] = deque()
        self._staged_bytes = 0

    def _check_ours(self, buffer: Buffer) -> None:
        if buffer.device._scheduler is not self._scheduler:
            raise ArgumentError(f"{buffer!r} is on {buffer.device!r}, not on the stream's device")

    def _submit(self, write: Writer, reads: Sequence[Span], writes: Sequence[Span]) -> Future:
        future = Future()
        self._lane.submit(future, write, (reads, writes), reads=reads, writes=writes)
        if self._timed:
            future._record_times()
        return future

    def _submit_copy(self, target: Span, source: Span) -> Future:
        copy = (target._address, source._address, source.nbytes, self._timed)
        return self._submit(lambda queue: lib.hs_copy(queue.ring, *copy), [source], [target])

    @enable_ki_protection
    def fill_nowait(self, buffer: Buffer, pattern: bytes) -> Future:
        fill = (buffer._address, buffer.nbytes, pattern, len(pattern), self._timed)
        return self._submit(lambda queue: lib.hs_fill(queue.ring, *fill), [], [buffer])

    async def fill(self, buffer: Buffer, value: Any) -> Future:
        if not isinstance(buffer, Buffer):
            raise ArgumentError(f"fill takes a Buffer, but got {type(buffer).__name__}")
        self._check_ours(buffer)
        pattern = _pattern(value, buffer.dtype)
        await self._lane.wait_room()
        return self.fill_nowait(buffer, pattern)

    @enable_ki_protection
    async def copy(self, target: Buffer | Array, source: Buffer | Array) -> Future:
        _check_pair(target, source)
        for side in (target, source):
            if isinstance(side, Buffer):
                self._check_ours(side)
        await self._lane.wait_room()
        if isinstance(source, Buffer):
            if isinstance(target, Buffer):
                return await self._copy_buffer(target, source)
            return await self._read(np.asarray(target), source)
        if isinstance(target, Buffer):
            return await self._write(target, np.asarray(source))
        raise ArgumentError("one side of a copy must be a Buffer; for two arrays, use np.copyto")

    async def _copy_buffer(self, target: Buffer, source: Buffer) -> Future:
        if abs(target._address - source._address) >= source.nbytes:
            return self._submit_copy(target, source)
        between = await self._temporary(source.nbytes, "device")
        await self._lane.wait_room()
        self._submit_copy(between, source)
        return self._submit_copy(target, between)

    async def _temporary(self, size: int, memory: Memory = "host") -> Span:
        allocation = await self._resources.allocate(size, memory)
        return Span(allocation, allocation.address, size, ordered=False)

    async def _assign(self, target: Array, source: Array) -> None:
        """`target[...] = source`, of which no part is still running when this returns or raises."""
        if source.nbytes <= _ON_LOOP_BYTES:
            np.copyto(target, source)
            return
        for into, piece in zip(*(pieces(a, CHUNK_BYTES) for a in (target, source)), strict=True):
            await trio.lowlevel.checkpoint_if_cancelled()
            self._scheduler.check_open()
            await self._scheduler.offload(partial(np.copyto, into, piece), wait=True)

    def _visible(self, buffer: Buffer) -> bool:
        return buffer.memory == "host" or self._scheduler.backend.unified_memory

    async def _write(self, target: Buffer, source: Array) -> Future:
        if source.nbytes > STAGED_BYTES:
            async with self._turn([], [target]) as (future, inner):
                await inner.write_now(target, source)
            return future
        await self._wait_staging_room(source.nbytes)
        staging = await self._temporary(source.nbytes)
        await self._assign(host_view(staging, target.dtype, source.shape), source)
        await self._lane.wait_room()
        future = self._submit_copy(target, staging)
        self._staged.append((future, source.nbytes))
        self._staged_bytes += source.nbytes
        return future

    async def _wait_staging_room(self, size: int) -> None:
        while self._staged:
            oldest = self._staged[0][0]
            if oldest._finished():
                self._staged_bytes -= self._staged.popleft()[1]
            elif self._staged_bytes + size > STAGED_BYTES:
                await oldest._changed()
            else:
                return

    async def _read(self, target: Array, source: Buffer) -> Future:
        if source.nbytes > CHUNK_BYTES or (self._visible(source) and not self._timed):
            async with self._turn([source], []) as (future, inner):
                await inner._read_now(target, source)
            await future
            return future
        staging = await self._temporary(source.nbytes)
        await self._lane.wait_room()
        future = self._submit_copy(staging, source)
        await future
        await self._assign(target, host_view(staging, source.dtype, target.shape))
        return future

    @contextlib.asynccontextmanager
    async def _turn(
        self, reads: list[Buffer], writes: list[Buffer]
    ) -> AsyncIterator[tuple[Future, Transfers]]:
        """Takes one place in the order for a copy that the host drives chunk by chunk.

        Yields, once all before it has finished, the copy's future and a lane for the chunks.
        """
        begun, ended, hold = Future(), Future(), Work()
        hold._held = 1
        inner = Lane(self._scheduler, self._lane.stream, self._lane.pinned)
        self._lane.submit(begun, None, reads=reads, writes=writes)
        self._lane.submit(ended, None, (reads, writes), reads=reads, writes=writes, follows=[hold])
        try:
            await begun
            started = time.monotonic()
            yield ended, Transfers(inner, self._resources)
            ended._times = (started, time.monotonic()) if self._timed else None
        finally:
            inner.close(discard=False)
            inner.last._when(inner.last._finished, hold._release)
            self._scheduler.pump_ready()

    def _chunks(self, array: Array, buffer: Buffer) -> Iterator[tuple[Array, Span]]:
        address = buffer._address
        for piece in pieces(array, CHUNK_BYTES):
            yield piece, Span(buffer._allocation, address, piece.nbytes, ordered=False)
            address += piece.nbytes

    async def write_now(self, target: Buffer, source: Array) -> None:
        """Writes a buffer that nothing else is using, and waits for that."""
        if self._visible(target):
            await self._assign(host_view(target, target.dtype, source.shape), source)
            return
        sent: deque[Future] = deque()
        for piece, chunk in self._chunks(source, target):
            staging = await self._temporary(piece.nbytes)
            await self._assign(host_view(staging, target.dtype, piece.shape), piece)
            await self._lane.wait_room()
            sent.append(self._submit_copy(chunk, staging))
            if len(sent) > 1:
                await sent.popleft()
        await sent.popleft()

    async def _read_now(self, target: Array, source: Buffer) -> None:
        if self._visible(source):
            await self._assign(target, host_view(source, source.dtype, target.shape))
            return
        asked: deque[tuple[Future, Array, Array]] = deque()
        for piece, chunk in self._chunks(target, source):
            staging = await self._temporary(piece.nbytes)
            await self._lane.wait_room()
            view = host_view(staging, source.dtype, piece.shape)
            asked.append((self._submit_copy(staging, chunk), piece, view))
            if len(asked) > 1:
                await self._receive(*asked.popleft())
        await self._receive(*asked.popleft())

    async def _receive(self, future: Future, target: Array, staged: Array) -> None:
        await future
        await self._assign(target, staged)
