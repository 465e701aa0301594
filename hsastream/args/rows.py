"""The rows of a kernel's table, from which C packs the values that plainly fit."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from hsastream.args.scalars import FORMATS

INTEGERS: Any = (int, bool, *(np.dtype(code).type for code in np.typecodes["AllInteger"]))
REALS: Any = (*INTEGERS, float, np.float16, np.float32, np.float64)
_INTEGER_TYPES, _REAL_TYPES = frozenset(INTEGERS), frozenset(REALS)


class Kind(IntEnum):
    """What `native/launch/prepare.c` can pack by itself."""

    OTHER, POINTER, INTEGER, FLOAT32, FLOAT64, STRUCT = range(6)


class Row(NamedTuple):
    """A parameter or a field, as that file sees it. What does not plainly fit goes to Python."""

    kind: Kind
    offset: int
    size: int
    writes: bool = False
    least: int = 0
    most: int = 0
    multiple: int = 1  # of the value or the address: a power of two
    accepted: set[Any] | frozenset[Any] = frozenset()  # a pointer's dtypes, or a number's types
    hides: bool = False  # whether addresses may lie in it, or in the buffer that it points to
    members: tuple[Any, ...] = ()  # the rows of a struct's fields


def number_row(dtype: str, offset: int, size: int, divisor: int = 1) -> Row:
    code = FORMATS[dtype]
    if code in "fd":
        kind = Kind.FLOAT32 if code == "f" else Kind.FLOAT64
        return Row(kind, offset, size, accepted=_REAL_TYPES)
    if code == "e" or divisor.bit_count() != 1:
        return Row(Kind.OTHER, offset, size)
    limits = np.iinfo(dtype) if code != "?" else None
    least, most = (limits.min, limits.max) if limits else (0, 1)
    return Row(Kind.INTEGER, offset, size, False, least, most, divisor, _INTEGER_TYPES)
