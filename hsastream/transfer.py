"""A stream's copies and fills: their checks, and the way that each kind is carried out."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from trio.lowlevel import enable_ki_protection

from hsastream import staging
from hsastream.buffer import Buffer, host_view
from hsastream.errors import ArgumentError
from hsastream.future import Future
from hsastream.native._core import lib
from hsastream.staging import Array, Mover
from hsastream.turn import Turn, copy_between_devices

STAGED_BYTES = 64 << 20  # what a stream may have staged ahead of the device
_LARGEST_PATTERN = 4096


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
    if target._allocation.read_only if isinstance(target, Buffer) else not target.flags.writeable:
        raise ArgumentError("cannot copy into a read-only array")


def _holds(dtype: np.dtype[Any], item: Any, value: Any) -> bool:
    """Whether `value` became `item` with no change but rounding."""
    if dtype.names is not None and isinstance(value, tuple | np.void):
        parts = zip(dtype.names, value.item() if isinstance(value, np.void) else value, strict=True)
        return all(_holds(dtype[name].base, item[name], part) for name, part in parts)
    if value is None or (isinstance(value, str | bytes) and dtype.kind not in "SUM"):
        return False
    return dtype.kind not in "iubS" or bool(np.all(item == value))


def _pattern(value: Any, dtype: np.dtype[Any]) -> bytes:
    """The bytes of one item."""
    try:
        with np.errstate(over="raise", invalid="raise"):
            item = np.array(value, dtype)
        fits = not item.ndim and _holds(dtype, item[()], value)
    except (TypeError, ValueError, ArithmeticError):
        fits = False
    if not fits:
        raise ArgumentError(f"cannot fill a {dtype} buffer with {value!r}")
    data = item.tobytes()
    if data == data[:1] * len(data):
        return data[:1]
    if len(data) > _LARGEST_PATTERN:
        raise ArgumentError(f"fill takes items of up to {_LARGEST_PATTERN} bytes, not {len(data)}")
    return data


class Transfers:
    def __init__(self, mover: Mover) -> None:
        self._mover, self._lane = mover, mover.lane
        self._staged: deque[tuple[Future, int]] = deque()
        self._staged_bytes = 0

    def _is_ours(self, side: Buffer | Array) -> bool:
        return isinstance(side, Buffer) and side.device._scheduler is self._lane.scheduler

    @enable_ki_protection
    def fill_nowait(self, buffer: Buffer, pattern: bytes) -> Future:
        fill = (buffer._address, buffer.nbytes, pattern, len(pattern), self._lane.timed())
        return self._mover.submit(
            "fill", lambda queue: lib.hs_fill(queue.ring, *fill), [], [buffer]
        )

    async def fill(self, buffer: Buffer, value: Any) -> Future:
        if not self._is_ours(buffer) or buffer._allocation.read_only:
            raise ArgumentError(f"fill takes a writable Buffer of its own device, not {buffer!r}")
        pattern = _pattern(value, buffer.dtype)
        await self._lane.wait_room()
        return self.fill_nowait(buffer, pattern)

    @enable_ki_protection
    async def copy(self, target: Buffer | Array, source: Buffer | Array) -> Future:
        _check_pair(target, source)
        if not (self._is_ours(target) or self._is_ours(source)):
            raise ArgumentError("one side of a copy must be a Buffer on the stream's own device")
        await self._lane.wait_room()
        if not isinstance(source, Buffer):
            assert isinstance(target, Buffer)
            return await self._write(target, np.asarray(source))
        if not isinstance(target, Buffer):
            return await self._read(np.asarray(target), source)
        if target.device is not source.device:
            return self._copy_across(target, source)
        if abs(target._address - source._address) >= source.nbytes:
            return self._mover.submit_copy(target, source)
        between = await self._mover.temporary(source.nbytes, "device")
        await self._lane.wait_room()
        self._mover.submit_copy(between, source)
        return self._mover.submit_copy(target, between)

    def _copy_across(self, target: Buffer, source: Buffer) -> Future:
        inward, nursery = self._is_ours(target), self._lane.scheduler.nursery
        other = (source if inward else target).device
        other._scheduler.check_open()
        writer, reader = (self._mover, other._new_mover())[:: 1 if inward else -1]
        into = Turn(writer, "copy from another device", target, writes=True)
        out_of = Turn(reader, "copy to another device", source, writes=False)
        assert nursery is not None
        nursery.start_soon(copy_between_devices, into, target, out_of, source)
        return (into if inward else out_of).future

    async def write_in_turn(self, target: Buffer, source: Array) -> Future:
        with Turn(self._mover, "upload", target, writes=True) as turn:
            await (await turn.begin()).write(target, source)
        return turn.future

    async def _write(self, target: Buffer, source: Array) -> Future:
        if source.nbytes > STAGED_BYTES:
            return await self.write_in_turn(target, source)
        await self._wait_staging_room(source.nbytes)
        staged = await self._mover.temporary(source.nbytes)
        await self._mover.assign(host_view(staged, target.dtype, source.shape), source)
        await self._lane.wait_room()
        future = self._mover.submit_copy(target, staged)
        self._staged.append((future, source.nbytes))
        self._staged_bytes += source.nbytes
        return future

    async def _wait_staging_room(self, size: int) -> None:
        while self._staged:
            oldest = self._staged[0][0]
            if oldest._finished():
                self._staged_bytes -= self._staged.popleft()[1]
            elif self._staged_bytes + size > STAGED_BYTES:
                self._lane.scheduler.check_not_in_hook()
                await oldest._changed()
            else:
                return

    async def _read(self, target: Array, source: Buffer) -> Future:
        mover = self._mover
        self._lane.scheduler.check_not_in_hook()
        if source.nbytes > staging.CHUNK_BYTES or mover.reaches(source):
            with Turn(mover, "download", source, writes=False) as turn:
                await (await turn.begin()).read(target, source)
            if turn.future._failure is not None or not turn.future._finished():
                await turn.future
            return turn.future
        staged = await mover.temporary(source.nbytes)
        await self._lane.wait_room()
        future = mover.submit_copy(staged, source)
        await mover.receive(future, target, host_view(staged, source.dtype, target.shape))
        return future
