"""Moves bytes between NumPy arrays and buffers. No device ever touches an array's own memory."""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsastream.abi.packet import copy_image
from hsastream.backends.base import Memory
from hsastream.engine.history import TRANSFER, WRITES
from hsastream.engine.ops import Kind
from hsastream.engine.order import Order
from hsastream.engine.resources import BYTE
from hsastream.engine.task import WAITING, Task
from hsastream.native._core import ffi
from hsastream.native._launch import Op, Span
from hsastream.runtime.loops import protected
from hsastream.runtime.runtime import Runtime

CHUNK_BYTES = 8 << 20
ON_LOOP_BYTES = 1 << 20  # about 0.1 ms of copying

_COPY_THREADS = min(4, len(os.sched_getaffinity(0)))  # one copies at a fraction of the bus's speed
_LOWEST_ADDRESS = 4096
_ALL_MEMORY = ffi.buffer(ffi.cast("char *", _LOWEST_ADDRESS), 1 << 62)

Array = NDArray[Any]


class _HostView:
    """The base of a NumPy view: it keeps the memory out of the pool."""

    def __init__(self, span: Span) -> None:
        self.span = span
        data = (span.address, False)
        self.__array_interface__ = {"data": data, "shape": (span.nbytes,), "typestr": "|u1"}


def host_view(span: Span, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, buffer=np.asarray(_HostView(span)))


def _window(span: Span, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """A quicker `host_view`, for a caller that holds the span for as long as the view."""
    return np.ndarray(shape, dtype, _ALL_MEMORY, span.address - _LOWEST_ADDRESS)


def copy_op(target: Span, source: Span, label: str | None = None) -> Op:
    label = label or f"copy {source.allocation.memory} to {target.allocation.memory}"
    image = copy_image(target.address, source.address, source.nbytes)
    accesses = [(source, TRANSFER), (target, TRANSFER | WRITES)]
    return Op(target.engine, Kind.TRANSFER, label, image, accesses)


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


def _chunks(array: Array, span: Span) -> Iterator[tuple[Array, Span]]:
    address = span.address
    for piece in pieces(array, CHUNK_BYTES):
        yield piece, Span(span.engine, span.allocation, None, address, piece.nbytes, (), BYTE)
        address += piece.nbytes


def host_reaches(span: Span) -> bool:
    return bool(span.allocation.memory == "host" or span.engine.backend.unified_memory)


async def temporary(runtime: Runtime, size: int, memory: Memory = "host") -> Span:
    allocation, address = await runtime.allocate(size, memory)
    return Span(runtime.engine, allocation, None, address, size, (), BYTE)


@protected
async def assign(runtime: Runtime, target: Array, source: Array) -> None:
    """`target[...] = source`, of which no part is still running when this returns or raises."""
    runtime.engine.check_open()
    if source.nbytes <= ON_LOOP_BYTES:
        np.copyto(target, source)
        return
    share = min(-(-source.nbytes // _COPY_THREADS), CHUNK_BYTES)
    pairs = zip(pieces(target, share), pieces(source, share), strict=True)
    while turn := list(itertools.islice(pairs, _COPY_THREADS)):
        await runtime.caller().checkpoint_if_cancelled()
        runtime.engine.check_open()
        jobs = []
        try:
            for pair in turn:
                jobs.append(runtime.engine.copy_threads.start(partial(np.copyto, *pair)))
        finally:
            await runtime.outlast(jobs)


async def put(runtime: Runtime, target: Span, dtype: np.dtype[Any], source: Array) -> None:
    await assign(runtime, _window(target, dtype, source.shape), source)


async def get(runtime: Runtime, target: Array, source: Span, dtype: np.dtype[Any]) -> None:
    await assign(runtime, target, _window(source, dtype, target.shape))


class HostCopy:
    """A copy that the host drives chunk by chunk, yet that takes one place in the order of work.

    It is a fence that holds its stream and its buffer, from when all before it has finished until
    the `with` block is left. If that is by an exception, the copy counts as discarded.
    """

    def __init__(self, runtime: Runtime, order: Order, task: Task, span: Span) -> None:
        self._runtime, self._order, self.task, self._span = runtime, order, task, span
        self._chunks: Order | None = None
        self._started: float | None = None

    @staticmethod
    def op(label: str, span: Span, *, writes: bool) -> Op:
        return Op(span.engine, Kind.FENCE, label, b"", [(span, TRANSFER | writes * WRITES)])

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

    async def _submit(self, target: Span, source: Span) -> Task:
        if self._chunks is None:
            self._chunks = Order(self._runtime.engine)
            self._chunks.traceable = False
        return await self._runtime.submit(self._chunks, copy_op(target, source))

    def _part(self, offset: int, size: int) -> Span:
        return self._span.derive(self._span.address + offset, size, (), self._span.dtype)

    async def write(self, source: Array, offset: int = 0, dtype: Any = None) -> None:
        """Stages one chunk while another is sent."""
        runtime, target = self._runtime, self._part(offset, source.nbytes)
        dtype = dtype or target.dtype
        if host_reaches(target):
            await put(runtime, target, dtype, source)
            return
        sent: deque[Task] = deque()
        for piece, chunk in _chunks(source, target):
            staging = await temporary(runtime, piece.nbytes)
            await put(runtime, staging, dtype, piece)
            sent.append(await self._submit(chunk, staging))
            if len(sent) > 1:
                await runtime.wait(sent.popleft())
        await runtime.wait(sent.popleft())

    async def read(self, target: Array, offset: int = 0, dtype: Any = None) -> None:
        """Empties one chunk into the array while another is fetched."""
        runtime, source = self._runtime, self._part(offset, target.nbytes)
        dtype = dtype or source.dtype
        if host_reaches(source):
            await get(runtime, target, source, dtype)
            return
        asked: deque[tuple[Task, Array, Span]] = deque()
        for piece, chunk in _chunks(target, source):
            staging = await temporary(runtime, piece.nbytes)
            asked.append((await self._submit(staging, chunk), piece, staging))
            if len(asked) > 1:
                await _receive(runtime, *asked.popleft(), dtype)
        await _receive(runtime, *asked.popleft(), dtype)


async def _receive(
    runtime: Runtime, task: Task, target: Array, staged: Span, dtype: np.dtype[Any]
) -> None:
    await runtime.wait(task)
    await get(runtime, target, staged, dtype)
