"""What Triton's compiler is told of a launch's arguments."""

import functools
from collections.abc import Callable
from enum import IntFlag
from typing import Any

import numpy as np

from hsastream.args.scalars import from_ctypes
from hsastream.native._launch import Span, unwrap

_MOST_SMALL_BYTES = 2**31 - 1  # up to which Triton addresses memory with 32 bits on AMD GPUs
_POINTEES = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
}


class Mode(IntFlag):
    """What matters about an argument besides its type, for `native/launch/specialise.c`."""

    TYPE_ONLY = 0
    IF_ONE = 1
    IF_ALIGNED = 2
    BY_VALUE = 4


def mode_of(parameter: Any) -> Mode:
    if parameter.is_constexpr:
        return Mode.BY_VALUE
    if parameter.do_not_specialize:
        return Mode.TYPE_ONLY
    if parameter.do_not_specialize_on_alignment:
        return Mode.IF_ONE
    return Mode.IF_ONE | Mode.IF_ALIGNED


class Pointer:
    """Stands for a buffer or a tensor, with the methods that Triton calls. Equal ones are one."""

    def __init__(self, dtype: str, aligned: bool, small: bool) -> None:
        self.dtype, self.aligned, self.small = dtype, aligned, small
        self.supported = dtype in _POINTEES

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1

    def ptr_range(self) -> int:
        return _MOST_SMALL_BYTES + (not self.small)


_interned = functools.cache(Pointer)


@functools.cache
def _pointer(dtype: object, aligned: bool, small: bool) -> Pointer:
    return _interned(str(dtype), aligned, small)


def simplifier(adopt: Callable[[Any], object]) -> Callable[[Any], Any]:
    """Gives a function that makes a `Pointer` of any memory, and a Python number of NumPy's."""

    def simplify(value: Any) -> Any:
        if value is None or isinstance(value, int | float | str | Pointer | np.generic):
            return value.item() if isinstance(value, np.number | np.bool_) else value
        span = unwrap(value)
        if type(span) is not Span:
            span = unwrap(adopt(value))
        if type(span) is not Span:
            number = from_ctypes(value)
            return value if number is value else number.item()
        return _pointer(span.dtype, not span.address & 15, span.nbytes <= _MOST_SMALL_BYTES)

    return simplify


def generalise(example: Any, simple: Any) -> Any:
    """A value of the example's type, from which Triton assumes only what each replay checks."""
    if isinstance(simple, Pointer):
        return _interned(simple.dtype, simple.aligned, False)
    if type(simple) is not int:
        return simple
    if simple >= 2**63 or isinstance(example, np.uint64):
        return 2**63 + 1
    wide = not -(2**31) <= simple < 2**31 or isinstance(example, np.int64 | np.uint32)
    return 2**31 + 1 if wide else 3
