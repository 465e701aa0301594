"""Copies between buffers and NumPy arrays.

An array's bytes pass through a pinned block, and the copy to or from that is an Op like any other.
Only what is too large for that is left to the host to drive.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from hsastream.engine.history import accesses
from hsastream.engine.memory import BYTE, tracked
from hsastream.engine.ops import parts_op
from hsastream.engine.order import Order
from hsastream.engine.queues import PENDING_LIMIT
from hsastream.engine.task import WAITING, Task
from hsastream.errors import ArgumentError
from hsastream.native._launch import Op, Span, copy_op, get_bytes, unwrap
from hsastream.runtime.runtime import Runtime
from hsastream.transfers.chunked import CHUNK_BYTES, host_copy
from hsastream.transfers.relay import in_background
from hsastream.transfers.staging import (
    Array,
    get_now,
    host_reaches,
    move,
    overlaps,
    pageable,
    put_now,
)

STAGED_BYTES = 64 << 20  # what a stream stages ahead of the device without slowing its caller
SMALL_BYTES = STAGED_BYTES // PENDING_LIMIT  # so that the stream's own limit is enough
_SECONDS_A_BYTE = 0.3e-9  # about what staging costs


Check = Callable[[], object]  # raises if an array may no longer be written


def _side(value: object) -> Span | Array:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if type(span := unwrap(value)) is not Span:
        raise ArgumentError(f"copy takes buffers and NumPy arrays, not {type(value).__name__}")
    return span


def check_pair(target: object, source: object) -> tuple[Span | Array, Span | Array]:
    into, out_of = _side(target), _side(source)
    ours, theirs = into.dtype, out_of.dtype
    if ours != theirs and ours.newbyteorder("=") != theirs.newbyteorder("="):
        raise ArgumentError(f"cannot copy {theirs} into {ours}: convert with astype, or use view")
    if into.shape != out_of.shape and (
        into.nbytes != out_of.nbytes or min(len(into.shape), len(out_of.shape)) > 1
    ):
        raise ArgumentError(f"cannot copy the shape {out_of.shape} into {into.shape}")
    if into.read_only if isinstance(into, Span) else not into.flags.writeable:
        raise ArgumentError("cannot copy into a read-only array")
    if not isinstance(into, Span) and not into.flags.c_contiguous and _repeats_items(into):
        raise ArgumentError("cannot copy into items that share their memory, as after `expand`")
    return into, out_of


def _repeats_items(array: Array) -> bool:
    """Unless each axis steps over all that the finer ones reach, its items are counted."""
    reach = array.itemsize
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    for stride, count in axes:
        if not stride:
            return True
        if stride < reach:
            offsets = np.sort(sum(np.ix_(*(s * np.arange(n) for s, n in axes))), axis=None)
            return bool((np.diff(offsets) < array.itemsize).any())
        reach += stride * (count - 1)
    return False


def within_device(target: Span, source: Span) -> Op:
    """Ranges that overlap go through a third, and this blocks if the pool has to grow for it."""
    if abs(target.address - source.address) >= source.nbytes:
        return copy_op(target, source)
    between = tracked(target.engine.resources.allocate(source.nbytes, "device"), (), BYTE)
    return parts_op(target.engine, "copy", [copy_op(between, source), copy_op(target, between)])


def _is_staged_whole(span: Span) -> bool:
    size = span.nbytes
    return size <= SMALL_BYTES or (size <= CHUNK_BYTES and not host_reaches(span))


async def stage(runtime: Runtime, target: Span, source: Array) -> Op:
    """Sets the array's bytes aside, and gives the copy of those."""
    size = source.nbytes
    staged = runtime.pool.take(size, "host") or await runtime.allocate(size, "host")
    if size <= SMALL_BYTES:
        put_now(staged, target.dtype, source)
    else:
        await move(runtime, put_now, staged, target.dtype, source)
    return copy_op(target, staged)


async def upload(runtime: Runtime, target: Span, source: Array) -> None:
    """Into a new buffer. It returns when later work may follow, and a view would show the bytes."""
    order = Order(runtime.engine)
    order.initialises = True
    if (op := runtime.pool.small_upload(target, source, SMALL_BYTES)) is None:
        if not _is_staged_whole(target):
            await _write_in_turn(runtime, order, target, source)
            return
        op = await stage(runtime, target, source)
    op.subject = "upload"
    task: Task = order.submit(op)
    if target.on_host or task.state == WAITING or runtime.engine.traced:
        await runtime.wait(task)
    else:
        task.release()


async def _write_in_turn(runtime: Runtime, order: Order, target: Span, source: Array) -> Task:
    with await host_copy(runtime, order, "upload", target, writes=True) as copy:
        await copy.begin()
        await copy.write(source)
    return copy.task


async def read(
    runtime: Runtime, order: Order, target: Array, source: Span, check: Check | None = None
) -> Task:
    if runtime.hook_tasks:
        runtime.check_not_in_hook()
    if (size := source.nbytes) > SMALL_BYTES:
        if source.tentative and source.tentative.placed is None:
            await runtime.find_block(source.tentative)
        if not _is_staged_whole(source):
            return await _read_in_turn(runtime, order, target, source, check)
    staged = runtime.pool.take(size, "host") or await runtime.allocate(size, "host")
    op = copy_op(staged, source)
    task: Task = await runtime.submit(order, op) if order.pending else order.submit(op)
    task.hurry()  # as soon as can be
    await runtime.wait(task)
    if check is not None:
        check()
    plain = size <= SMALL_BYTES and runtime.pool.open and target.dtype is source.dtype
    if not (plain and get_bytes(staged, target)):
        await move(runtime, get_now, staged, source.dtype, target)
    return task


async def _read_in_turn(
    runtime: Runtime, order: Order, target: Array, source: Span, check: Check | None
) -> Task:
    await runtime.caller().checkpoint()
    with await host_copy(runtime, order, "download", source, writes=False) as copy:
        await copy.begin()
        if check is not None:
            check()
        if overlaps(target, source):
            await copy.read(aside := np.empty(target.shape, source.dtype))
            await move(runtime, get_now, pageable(source.engine, aside), aside.dtype, target)
        else:
            await copy.read(target)
    if copy.task.failure is not None:
        copy.task.failure.throw()
    return copy.task


class Writer:
    """A stream's copies out of arrays. None waits for the stream, which may wait for the caller."""

    def __init__(self, runtime: Runtime, order: Order) -> None:
        self._runtime, self._order = runtime, order
        self._staged: deque[tuple[Task, int]] = deque()
        self._staged_bytes = 0

    async def write(self, target: Span, source: Array) -> Task:
        runtime, order, size = self._runtime, self._order, source.nbytes
        if size <= SMALL_BYTES:
            return await runtime.submit(order, await stage(runtime, target, source))
        await runtime.caller().checkpoint()
        await self._slow_down(size)
        if size <= STAGED_BYTES:
            task = await runtime.submit(order, await stage(runtime, target, source))
        elif not overlaps(source, target) and await self._falls_idle(target):
            return await _write_in_turn(runtime, order, target, source)
        else:
            aside = np.empty(source.shape, target.dtype)
            await move(runtime, put_now, pageable(target.engine, aside), aside.dtype, source)
            copy = await host_copy(runtime, order, "upload", target, writes=True)
            in_background(runtime, [copy], partial(copy.write, aside))
            task = copy.task
        self._staged.append((task, size))
        self._staged_bytes += size
        return task

    async def _falls_idle(self, target: Span) -> bool:
        """Waits for no longer than it would take to set the array aside."""

        def pending() -> list[Task]:
            tasks = [self._order.last, *(task for task, _ in accesses(target))]
            return [task for task in tasks if task is not None and not task.finished()]

        self._runtime.engine.queues.reap()
        if tasks := pending():
            await self._runtime.caller().wait_finished(tasks[0], target.nbytes * _SECONDS_A_BYTE)
        return not pending()

    async def _slow_down(self, size: int) -> None:
        """The further ahead the caller is, the longer this waits; but never for ever."""
        self._forget_finished()
        if self._staged and self._staged_bytes + size > STAGED_BYTES:
            patience = size * _SECONDS_A_BYTE * self._staged_bytes / STAGED_BYTES
            await self._runtime.caller().wait_finished(self._staged[0][0], patience)
            self._forget_finished()

    def _forget_finished(self) -> None:
        while self._staged and self._staged[0][0].finished():
            self._staged_bytes -= self._staged.popleft()[1]
