"""Turns a value into the pattern that fills a buffer."""

import struct
from typing import Any

import numpy as np

from hsastream.abi.packet import fill_image
from hsastream.engine.history import TRANSFER, WRITES
from hsastream.errors import ArgumentError
from hsastream.native._launch import Op, Span

_LARGEST_PATTERN = 4096
# For Python's own numbers, `struct` makes the checks that NumPy needs several calls for.
_PACKERS = {np.dtype(code): struct.Struct(f"<{code}").pack for code in "bBhHiIqQefd"}


def _holds(dtype: np.dtype[Any], item: Any, value: Any) -> bool:
    """Whether `value` became `item` with no change but rounding."""
    if dtype.names is not None and isinstance(value, tuple | np.void):
        parts = zip(dtype.names, value.item() if isinstance(value, np.void) else value, strict=True)
        return all(_holds(dtype[name].base, item[name], part) for name, part in parts)
    if value is None or (isinstance(value, str | bytes) and dtype.kind not in "SUM"):
        return False
    return dtype.kind not in "iubS" or bool(np.all(item == value))


def _item(value: Any, dtype: np.dtype[Any]) -> bytes:
    if (type(value) is int or type(value) is float) and (pack := _PACKERS.get(dtype)):
        try:
            return pack(value)
        except (struct.error, OverflowError):
            pass  # such as 2.0 for an integer
    if isinstance(value, np.generic) and value.dtype == dtype:
        return value.tobytes()
    try:
        with np.errstate(over="raise", invalid="raise"):
            item = np.array(value, dtype)
        fits = not item.ndim and _holds(dtype, item[()], value)
    except (TypeError, ValueError, ArithmeticError):
        fits = False
    if not fits:
        raise ArgumentError(f"cannot fill a {dtype} buffer with {value!r}")
    return item.tobytes()


def pattern_for(value: Any, dtype: np.dtype[Any]) -> bytes:
    item = _item(value, dtype)
    if item.count(item[0]) == len(item):
        return item[:1]
    if len(item) > _LARGEST_PATTERN:
        raise ArgumentError(f"fill takes items of up to {_LARGEST_PATTERN} bytes, not {len(item)}")
    return item


def fill_op(span: Span, pattern: bytes) -> Op:
    image = fill_image(span.address, span.nbytes, pattern)
    return Op(span.device, "fill", image, [(span, TRANSFER | WRITES)])
