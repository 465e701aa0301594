"""Turns a value into the pattern that fills a buffer."""

import struct
from typing import Any

import numpy as np

from hsastream.abi.packet import HOST_MEMORY, fill_image
from hsastream.args.scalars import as_number, convert, from_ml_dtypes
from hsastream.engine.history import TRANSFER, WRITES
from hsastream.engine.memory import BYTE
from hsastream.engine.ops import Kind
from hsastream.engine.order import Order
from hsastream.errors import ArgumentError
from hsastream.native._launch import Op, Span
from hsastream.transfers.staging import ON_LOOP_BYTES, host_view

_LARGEST_PATTERN = 4096
# For Python's own numbers, `struct` makes the checks that NumPy needs several calls for.
_PACKERS = {np.dtype(code): struct.Struct(f"<{code}").pack for code in "bBhHiIqQefd"}


def _store(place: np.ndarray[Any, Any], value: Any) -> None:
    """Raises unless `value` gets there with no change but rounding."""
    dtype = place.dtype
    if place.ndim:
        several = isinstance(value, tuple | list) or np.ndim(value) > 0
        if dtype.names is not None and isinstance(value, tuple) and place.ndim == 1:
            several = False  # NumPy takes a tuple for one record
        for index, part in zip(
            range(len(place)), value if several else [value] * len(place), strict=True
        ):
            _store(place[index, ...], part)
    elif isinstance(value, np.ndarray) and not value.ndim:
        _store(place, value[()])
    elif dtype.names is not None:
        several = isinstance(value, tuple | np.void)
        parts: Any = value if several else [value] * len(dtype.names)
        for name, part in zip(dtype.names, parts, strict=True):
            _store(place[name], part)
    elif dtype.kind in "biufc" or from_ml_dtypes(dtype.type):
        if (number := as_number(value)) is None:
            raise TypeError
        place[()] = convert(number, dtype)
    else:
        if value is None or (isinstance(value, str | bytes) and dtype.kind not in "SUM"):
            raise TypeError
        place[()] = value
        if dtype.kind in "SU" and place[()] != value:
            raise ValueError


def _item(value: Any, dtype: np.dtype[Any]) -> bytes:
    if (type(value) is int or type(value) is float) and (pack := _PACKERS.get(dtype)):
        try:
            return pack(value)
        except (struct.error, OverflowError):
            pass  # such as 2.0 for an integer
    if isinstance(value, np.generic) and value.dtype == dtype:
        return value.tobytes()
    item = np.zeros((), dtype)
    try:
        _store(item, value)
    except (TypeError, ValueError, ArithmeticError):
        raise ArgumentError(f"cannot fill a {dtype} buffer with {value!r}") from None
    return item.tobytes()


def pattern_for(value: Any, dtype: np.dtype[Any]) -> bytes:
    item = _item(value, dtype)
    if item.count(item[0]) == len(item):
        return item[:1]
    if len(item) > _LARGEST_PATTERN:
        raise ArgumentError(f"fill takes items of up to {_LARGEST_PATTERN} bytes, not {len(item)}")
    return item


def fill_op(span: Span, pattern: bytes) -> Op:
    image = fill_image(span.address, span.nbytes, pattern, HOST_MEMORY if span.on_host else 0)
    return Op(span.engine, Kind.TRANSFER, "fill", image, [(span, TRANSFER | WRITES)])


def clear(span: Span) -> None:
    """Sets a new buffer to zeros, before any work on it."""
    if span.on_host and span.nbytes <= ON_LOOP_BYTES:
        host_view(span, BYTE, (span.nbytes,)).fill(0)
        return
    order = Order(span.engine)
    order.initialises = True
    task = order.submit(fill_op(span, b"\0"))
    task.release()
    if span.on_host:
        span.allocation.clearing = task
