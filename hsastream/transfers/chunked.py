"""Copies that the host drives, chunk by chunk."""

import time
from collections import deque
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np

from hsastream.engine.history import TRANSFER, WRITES
from hsastream.engine.ops import Kind
from hsastream.engine.order import Order
from hsastream.engine.task import WAITING, Task
from hsastream.native._launch import Op, Span, copy_op
from hsastream.runtime.loops import protected
from hsastream.runtime.runtime import Runtime
from hsastream.transfers.peers import pull_op
from hsastream.transfers.staging import (
    Array,
    chunks,
    get_now,
    host_reaches,
    move,
    put_now,
    untracked,
)

CHUNK_BYTES = 8 << 20


class HostCopy:
    """A copy that the host drives chunk by chunk, yet that takes one place in the order of work.

    It is a fence that holds its stream and its buffer, from when all before it has finished until
    the `with` block is left. If that is by an exception, the copy counts as discarded.
    """

    def __init__(self, runtime: Runtime, order: Order, task: Task, span: Span) -> None:
        self._runtime, self._order, self.task, self.span = runtime, order, task, span
        self._chunks: Order | None = None
        self._started: float | None = None

    def __enter__(self) -> "HostCopy":
        return self

    async def begin(self) -> None:
        """Waits for its turn, and raises the failure of anything that it needs."""
        while self.task.state == WAITING and self.task.failure is None:
            await self._runtime.caller().park(self.task)
        if self.task.failure is not None:
            self.task.failure.throw()
        self._started = time.monotonic()

    @protected
    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        task, engine = self.task, self._runtime.engine
        if kind is not None:
            self._order.withdraw(task, "a copy was cancelled or failed before it had finished")
        elif self._started is not None and task.timed:
            task.times = (self._started, time.monotonic())
        if task.state == WAITING:  # it has failed, and finishes in its turn
            engine.settle()
        elif self._chunks is not None and self._chunks.last is not None:
            self._chunks.last.when_finished(partial(engine.complete, task))
        else:
            engine.complete(task)

    async def _submit(self, op: Op) -> Task:
        if self._chunks is None:
            self._chunks = Order(self._runtime.engine)
            self._chunks.traceable = False
        return await self._runtime.submit(self._chunks, op)

    def _part(self, offset: int, size: int) -> Span:
        return self.span.derive(offset, size, (), self.span.dtype)

    async def write(self, source: Array, offset: int = 0, dtype: Any = None) -> None:
        """Stages one chunk while another is sent."""
        runtime, target = self._runtime, self._part(offset, source.nbytes)
        dtype = dtype or target.dtype
        if host_reaches(target):
            await move(runtime, put_now, target, dtype, source)
            return
        sent: deque[Task] = deque()
        for piece, chunk in chunks(source, target, CHUNK_BYTES):
            staging = await runtime.allocate(piece.nbytes, "host")
            await move(runtime, put_now, staging, dtype, piece)
            sent.append(await self._submit(copy_op(chunk, staging)))
            if len(sent) > 1:
                await runtime.wait(sent.popleft())
        await runtime.wait(sent.popleft())

    async def pull(self, source: Span, offset: int, size: int) -> None:
        """Takes these bytes from the same place in a peer's buffer, after `peers.connect`."""
        sides = (untracked(span, offset, size) for span in (self.span, source))
        await self._runtime.wait(await self._submit(pull_op(*sides)))

    async def read(self, target: Array, offset: int = 0, dtype: Any = None) -> None:
        """Empties one chunk into the array while another is fetched."""
        runtime, source = self._runtime, self._part(offset, target.nbytes)
        dtype = dtype or source.dtype
        if host_reaches(source):
            await move(runtime, get_now, source, dtype, target)
            return
        asked: deque[tuple[Task, Array, Span]] = deque()
        for piece, chunk in chunks(target, source, CHUNK_BYTES):
            staging = await runtime.allocate(piece.nbytes, "host")
            asked.append((await self._submit(copy_op(staging, chunk)), piece, staging))
            if len(asked) > 1:
                await _receive(runtime, *asked.popleft(), dtype)
        await _receive(runtime, *asked.popleft(), dtype)


async def _receive(
    runtime: Runtime, task: Task, target: Array, staged: Span, dtype: np.dtype[Any]
) -> None:
    await runtime.wait(task)
    await move(runtime, get_now, staged, dtype, target)


async def host_copy(
    runtime: Runtime, order: Order, label: str, span: Span, *, writes: bool
) -> HostCopy:
    op = Op(span.engine, Kind.FENCE, label, b"", [(span, TRANSFER | writes * WRITES)])
    return HostCopy(runtime, order, await runtime.submit(order, op), span)
