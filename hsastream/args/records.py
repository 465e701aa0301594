"""Whether a dtype lays its numbers out as a C type does.

Names and nesting do not matter, nor what lies in padding. A void dtype with no fields, such as
`V8`, is how a user says that bytes are to be taken as they are.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hsastream.args.refusals import Mismatch
from hsastream.args.scalars import needs_ml_dtypes
from hsastream.compiler.ctype import CType, Field, itemsize

_NOUNS = {"i": "int", "u": "uint", "f": "float"}
_RAW_ADVICE = "to pass the bytes as they are, view them as"


def is_raw(dtype: np.dtype[Any]) -> bool:
    return dtype.type is np.void and dtype.names is None and dtype.subdtype is None


def _runs(dtype: np.dtype[Any], start: int = 0) -> Iterator[tuple[int, int, np.dtype[Any]]]:
    """The start, the end and the type of each run of plain items."""
    base = dtype.base
    if base.subdtype is not None or base.names is not None:
        members = [(base, 0)] if base.fields is None else base.fields.values()
        for index in range(math.prod(dtype.shape)):
            for member, offset, *_ in members:
                yield from _runs(member, start + index * base.itemsize + offset)
    elif base.kind == "c":
        yield start, start + dtype.itemsize, np.dtype(f"{base.byteorder}f{base.itemsize // 2}")
    else:
        yield start, start + dtype.itemsize, base


def check_byte_order(dtype: np.dtype[Any]) -> None:
    if not all(item.isnative for _, _, item in _runs(dtype)):
        raise Mismatch(
            f"expected native byte order, but got {dtype}: "
            "convert the data with astype(dtype.newbyteorder('='))"
        )


def _items_at(dtype: np.dtype[Any], offsets: list[int]) -> Iterator[list[np.dtype[Any]]]:
    """For each offset, the numbers that start there and the bytes or text that cover it."""
    runs = list(_runs(dtype))
    for offset in offsets:
        yield [
            item
            for start, end, item in runs
            if start <= offset < end
            and (is_raw(item) or item.kind == "S" or (offset - start) % item.itemsize == 0)
        ]


def _fits(field: Field, item: np.dtype[Any]) -> bool:
    if is_raw(item) or item.kind == "S":
        return is_raw(item) or field.size == 1
    kinds = {"n": "iu", "b": "biu"}.get(field.kind, field.kind)
    return item.itemsize == field.size and item.kind in kinds


def _spell(field: Field) -> str:
    if field.kind == "b":
        return "bool"
    bits = 8 * field.size
    return f"{_NOUNS[field.kind]}{bits}" if field.kind in _NOUNS else f"an integer of {bits} bits"


def check_fields(ctype: CType, dtype: np.dtype[Any]) -> None:
    """Raises `Mismatch` unless each number that the struct or vector is known to hold is there."""
    check_byte_order(dtype)
    if ctype.dtype is not None:
        offsets = [lane * itemsize(ctype.dtype) for lane in range(ctype.lanes)]
    else:
        offsets = [field.offset for field in ctype.fields]
    for index, items in enumerate(_items_at(dtype, offsets)):
        if ctype.dtype is not None:
            wanted = ctype.dtype
            fits = any(is_raw(item) or item.name == wanted for item in items)
        else:
            wanted = _spell(field := ctype.fields[index])
            fits = any(_fits(field, item) for item in items)
        if not fits:
            raise Mismatch(
                f"expected {wanted} at byte {offsets[index]}, but {dtype} has "
                f"{items[0] if items else 'no field'} there; {_RAW_ADVICE} 'V{dtype.itemsize}'"
            )


def check_items(ctype: CType, dtype: np.dtype[Any]) -> None:
    """Raises `Mismatch` unless a buffer of this dtype is an array of that type."""
    if ctype.dtype is None:
        if ctype.size not in (None, dtype.itemsize):
            raise Mismatch(
                f"expected a buffer of {ctype.size}-byte structs, but got a {dtype} buffer "
                f"of {dtype.itemsize}-byte items: use a structured dtype, or buffer.view"
            )
        check_fields(ctype, dtype)
    elif dtype.name == ctype.dtype or (ctype.dtype == "int8" and dtype.kind == "S"):
        return
    elif (
        ctype.lanes > 1
        and dtype.kind in "cV"
        and dtype.itemsize == itemsize(ctype.dtype) * ctype.lanes
    ):
        check_fields(ctype, dtype)
    else:
        library = "ml_dtypes" if needs_ml_dtypes(ctype.dtype) else "np"
        raise Mismatch(
            f"expected a {ctype.dtype} buffer, but got a {dtype} buffer: "
            f"convert the data, as with astype({library}.{ctype.dtype}) or a tensor's `to`"
        )
