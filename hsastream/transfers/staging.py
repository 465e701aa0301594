"""Moves bytes between NumPy arrays and buffers. No device ever touches an array's own memory."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsastream.engine.memory import BYTE
from hsastream.native._core import ffi
from hsastream.native._launch import Allocation, Span, get_bytes, put_bytes
from hsastream.runtime.runtime import Runtime

ON_LOOP_BYTES = 1 << 20  # about 0.1 ms of one core's copying

# What is copied between two yields: about 0.3 ms, in several threads or with any strides.
_CONTIGUOUS_PIECE, _STRIDED_PIECE = 4 << 20, 512 << 10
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


def untracked(span: Span, offset: int, size: int) -> Span:
    """A part of the span with no history, for a copy that has its place in the order already."""
    part = Span(span.engine, span.allocation, None, span.address + offset, size, (), BYTE)
    part.on_host = span.on_host
    return part


def chunks(array: Array, span: Span, limit: int) -> Iterator[tuple[Array, Span]]:
    """Pieces of the array, each with its part of the span. Those parts have no history."""
    offset = 0
    for piece in pieces(array, limit):
        yield piece, untracked(span, offset, piece.nbytes)
        offset += piece.nbytes


def host_reaches(span: Span) -> bool:
    return bool(span.on_host or span.engine.backend.unified_memory)


def overlaps(array: Array, span: Span) -> bool:
    """Whether the array may be a view of the span's own bytes."""
    return host_reaches(span) and np.may_share_memory(array, _window(span, BYTE, (span.nbytes,)))


def pageable(engine: object, array: Array) -> Span:
    """A contiguous array's memory, for `move` alone."""
    place = array.ctypes.data, array.nbytes
    return Span(engine, Allocation("host", array), None, *place, (), BYTE)


def put_now(target: Span, dtype: np.dtype[Any], source: Array) -> None:
    if not (source.dtype == dtype and put_bytes(target, source)):
        np.copyto(_window(target, dtype, source.shape), source)


def get_now(source: Span, dtype: np.dtype[Any], target: Array) -> None:
    if not (target.dtype == dtype and get_bytes(source, target)):
        np.copyto(target, _window(source, dtype, target.shape))


Move = Callable[[Span, np.dtype[Any], Array], None]


async def move(runtime: Runtime, now: Move, span: Span, dtype: np.dtype[Any], array: Array) -> None:
    """`put_now` or `get_now`, in pieces. No thread is at the array while other tasks run."""
    plain = array.flags.c_contiguous and array.dtype == dtype
    limit = _CONTIGUOUS_PIECE if plain else _STRIDED_PIECE
    parts = chunks(array, span, limit) if array.nbytes > limit else [(array, span)]
    for index, (piece, part) in enumerate(parts):
        if index:
            await runtime.caller().checkpoint()
        runtime.engine.check_open()
        now(part, dtype, piece)
