"""What Triton's compiler is told of a launch's arguments."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from enum import IntFlag
from typing import Any

import numpy as np

from hsastream.args.scalars import from_ctypes
from hsastream.errors import ArgumentError
from hsastream.interop.tensors import is_tensor, strided
from hsastream.native._launch import Span, specialisation, unwrap

Meta = dict[str, Any]  # arguments, constants and the compiler's options, by name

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
    CONSTANT = 8 | BY_VALUE  # it is never taken for memory


_USUAL = int(Mode.IF_ONE | Mode.IF_ALIGNED)
_CONSTANT = bytes([Mode.CONSTANT])


def mode_of(parameter: Any) -> Mode:
    """An option of the compiler's has None for its parameter."""
    if parameter is None or parameter.is_constexpr:
        return Mode.CONSTANT
    if parameter.do_not_specialize:
        return Mode.TYPE_ONLY
    return Mode.IF_ONE if parameter.do_not_specialize_on_alignment else Mode(_USUAL)


@functools.cache
def _triton_classes(kind: Any) -> frozenset[str]:
    return frozenset(each.__name__ for each in kind.__mro__ if each.__module__[:7] == "triton.")


def is_a(value: object, kind: str) -> bool:
    """As `isinstance` for one of Triton's classes, with no import."""
    own: Any = type(value)
    return kind in _triton_classes(own)


def is_descriptor(value: object) -> bool:
    return is_a(value, "TensorDescriptor")


def is_nested(value: object) -> bool:
    return isinstance(value, tuple) or is_descriptor(value)


def members(value: Any) -> Iterator[Any]:
    """The value itself, or else what its tuples hold. A descriptor gives its memory."""
    if isinstance(value, tuple):
        for each in value:
            yield from members(each)
    else:
        yield value.base if is_descriptor(value) else value


def map_members(function: Callable[[Any], Any], value: Any) -> Any:
    """With each of its `members` replaced. Descriptors are copied."""
    if isinstance(value, tuple):
        mapped = [map_members(function, each) for each in value]
        return getattr(value, "_make", tuple)(mapped)
    if is_descriptor(value):
        other = copy.copy(value)
        other.base, other.block_shape = function(value.base), list(value.block_shape)
        return other
    return function(value)


class Pointer:
    """Stands for a buffer or a tensor, with the methods that Triton calls. Equal ones are one."""

    def __init__(self, dtype: str, aligned: bool, small: bool) -> None:
        self.dtype, self.aligned, self.small = dtype, aligned, small
        self.supported = dtype in _POINTEES

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1


_interned = functools.cache(Pointer)


@functools.cache
def _pointer(dtype: object, aligned: bool, small: bool) -> Pointer:
    return _interned(str(dtype), aligned, small)


class Reader:
    """Reads arguments for one device. Triton's kernels take their strides, so any will do."""

    def __init__(self, adopt: Callable[[Any], Span | None]) -> None:
        self._adopt = adopt
        self.converters = adopt, self.plain, self._identify  # as `specialisation` takes them

    def span(self, value: Any) -> Span | None:
        if value is None or isinstance(value, int | float | str | Pointer | np.generic):
            return None
        if type(span := unwrap(value)) is Span:
            return span
        try:
            return self._adopt(value)
        except ArgumentError:
            if not is_tensor(value):
                raise
        return self._adopt(strided(value))

    def plain(self, value: Any) -> Any:
        """A Span of any memory, and a Python number of any other."""
        if (span := self.span(value)) is not None:
            return span
        number = from_ctypes(value)
        return number.item() if isinstance(number, np.number | np.bool_) else value

    def simplify(self, value: Any) -> Any:
        """What the compiler is given for it."""
        return map_members(self._simplify_member, value)

    def _simplify_member(self, value: Any) -> Any:
        if type(span := self.plain(value)) is not Span:
            return span
        return _pointer(span.dtype, not span.address & 15, span.nbytes <= _MOST_SMALL_BYTES)

    def key(self, values: tuple[Any, ...], modes: bytes) -> Hashable:
        key: Hashable = specialisation(values, modes, self.converters)[0]
        return key

    def exactly(self, *values: Any) -> Hashable:
        """Unlike the values themselves, it tells 2 from 2.0, and 0.0 from -0.0, at any depth."""
        return self.key(values, _CONSTANT * len(values))

    def _identify(self, value: Any, mode: int) -> Hashable:
        kind: Any = type(value)
        if isinstance(value, tuple):  # Triton specialises its members, whatever it was told
            return kind, self.key(tuple(value), bytes([mode | _USUAL]) * len(value))
        if isinstance(value, dict):
            return kind, self.exactly(*value.items())
        if isinstance(value, float | np.number):
            return kind, np.asarray(value).tobytes()
        if not (classes := _triton_classes(kind)):
            return kind, value
        if "TensorDescriptor" in classes:
            base = self.key((value.base,), bytes([_USUAL]))
            return kind, base, *value.block_shape, value.padding
        return kind, self.exactly(value.value) if "constexpr" in classes else value


CONSTANTS = Reader(lambda value: None)  # for values that are on no device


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
