"""A kernel's parameters: what each accepts, and the bytes that it becomes."""

from __future__ import annotations

import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import numpy as np

from hsastream.abi.ctype import CType
from hsastream.abi.info import ArgInfo
from hsastream.backends.base import Entry
from hsastream.buffer import Buffer
from hsastream.declaration import TRITON_ADVICE, Declaration, scratch_pointers
from hsastream.errors import LoadError

_INTEGERS: Any = (int, bool, *(np.dtype(code).type for code in np.typecodes["AllInteger"]))
_REALS: Any = (*_INTEGERS, float, np.float16, np.float32, np.float64)
_FORMATS = {
    **dict(zip(["int8", "int16", "int32", "int64"], "bhiq", strict=True)),
    **dict(zip(["uint8", "uint16", "uint32", "uint64"], "BHIQ", strict=True)),
    **dict(zip(["float16", "float32", "float64", "bool"], "efd?", strict=True)),
}


class Mismatch(Exception):
    """Why a value does not fit. The caller adds the kernel and the parameter."""


def describe(value: object) -> str:
    if isinstance(value, Buffer):
        return f"a {value.dtype} buffer"
    if isinstance(value, np.ndarray):
        return f"a NumPy array ({value.dtype}): upload it first, with `await device.upload(array)`"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    if isinstance(value, int | float | complex | np.generic):
        return f"{type(value).__name__} {value}"
    return "None" if value is None else f"a {type(value).__name__}"


def is_collection(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and not isinstance(value, np.ndarray)


def _itemsize(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


class Parameter(ABC):
    format: str  # for `struct`

    def __init__(self, arg: ArgInfo, ctype: CType | None) -> None:
        self.offset, self.size, self.ctype = arg.offset, arg.size, ctype
        self.name = (ctype and ctype.name) or arg.name

    @abstractmethod
    def convert(self, value: Any) -> Any:
        """What to pack, or `Mismatch`."""


class Pointer(Parameter):
    format = "Q"

    def __init__(self, arg: ArgInfo, ctype: CType | None) -> None:
        super().__init__(arg, ctype)
        declared_const = (ctype and ctype.const) or arg.is_const or arg.address_space == "constant"
        self.writes = not declared_const
        # Some binaries do not even say whether eight bytes are a pointer.
        self._may_be_scalar = ctype is None and arg.value_kind != "global_buffer"
        self.accepted: set[object] = set()  # the tags of buffers that passed

    def convert(self, value: Any) -> int:
        if isinstance(value, Buffer):
            if value._tag not in self.accepted:
                self._check(value)
                self.accepted.add(value._tag)
            return value._address
        if value is None:
            return 0
        if self._may_be_scalar:
            return int.from_bytes(_untyped_bytes(value, self.size), "little")
        raise Mismatch(f"expected a Buffer, or None for a null pointer, but got {describe(value)}")

    def _check(self, buffer: Buffer) -> None:
        ctype, dtype = self.ctype, buffer.dtype
        if self.writes and buffer._allocation.read_only:
            raise Mismatch("the buffer is read-only, but the pointer is not known to be const")
        if ctype is None or ctype.void:
            return
        if buffer._address % min(ctype.divisor, 16):
            raise Mismatch(f"it was compiled for addresses that are multiples of {ctype.divisor}")
        if ctype.dtype is None:
            if ctype.size not in (None, dtype.itemsize):
                raise Mismatch(
                    f"expected a buffer of {ctype.size}-byte structs, but got {describe(buffer)} "
                    f"of {dtype.itemsize}-byte items: use a structured dtype, or buffer.view"
                )
            return
        size = _itemsize(ctype.dtype)
        whole = ctype.lanes > 1 and dtype.kind in "cV" and dtype.itemsize == size * ctype.lanes
        text = ctype.dtype == "int8" and dtype.kind == "S"
        if dtype.name != ctype.dtype and not whole and not text:
            raise Mismatch(
                f"expected a {ctype.dtype} buffer, but got {describe(buffer)}: "
                f"convert the data with astype(np.{ctype.dtype}) before uploading it"
            )
        alignment = min(size * (1 if ctype.lanes == 3 else ctype.lanes), 16)
        if buffer._address % alignment:
            raise Mismatch(f"expected a slice that starts at a multiple of {alignment} bytes")


class Number(Parameter):
    def __init__(self, arg: ArgInfo, ctype: CType) -> None:
        super().__init__(arg, ctype)
        assert ctype.dtype is not None
        self.dtype, self.format, self.divisor = ctype.dtype, _FORMATS[ctype.dtype], ctype.divisor
        self.size = _itemsize(ctype.dtype)  # the rest of a wider slot is padding
        # The types that `struct` converts and checks for range just as we would.
        self.types = frozenset(_REALS if self.format in "efd" else _INTEGERS)
        if self.format == "?":
            self.types = frozenset({bool, np.bool_})

    def convert(self, value: Any) -> Any:
        real = self.format in "efd"
        if not isinstance(value, _REALS if real else _INTEGERS) and type(value) is not np.bool_:
            kind = "a real number" if real else "an integer"
            raise Mismatch(f"expected {kind} ({self.dtype}), but got {describe(value)}")
        try:
            number = float(value) if real else int(value)
            struct.pack("<" + self.format, number)
            fits = self.format != "?" or number in (0, 1)
        except (struct.error, OverflowError):
            fits = False
        if not fits:
            raise Mismatch(f"{describe(value)} is out of range for {self.dtype}{self._range()}")
        if self.divisor > 1 and number % self.divisor:
            raise Mismatch(f"it was compiled for multiples of {self.divisor}, but got {number}")
        return number

    def _range(self) -> str:
        if self.format in "efd?":
            return ""
        limits = np.iinfo(self.dtype)
        return f" ({limits.min} to {limits.max})"


class Blob(Parameter):
    """A struct, a vector, a number that `struct` cannot pack, or a value of unknown type."""

    def __init__(self, arg: ArgInfo, ctype: CType | None, wide: bool) -> None:
        super().__init__(arg, ctype)
        self.format, self._wide = f"{self.size}s", wide

    def convert(self, value: Any) -> bytes:
        ctype = self.ctype
        if ctype is None:
            narrow = self._wide and isinstance(value, np.generic) and value.nbytes < self.size
            return _untyped_bytes(value, value.nbytes if narrow else self.size)
        if ctype.dtype is not None and ctype.lanes > 1 and isinstance(value, tuple | list):
            return self._vector(ctype, value)
        if ctype.dtype is not None and ctype.lanes == 1:
            return self._rare_number(ctype.dtype, value)
        # A struct of one member, or an enumeration in a loaded binary, is as good as a scalar.
        if not isinstance(value, np.generic) or value.dtype.hasobject:
            lanes = f", or a tuple of {ctype.lanes}" if ctype.lanes > 1 else ""
            raise Mismatch(f"expected a NumPy structured scalar{lanes}, but got {describe(value)}")
        if value.nbytes != self.size:
            raise Mismatch(
                f"expected a struct of {self.size} bytes, but got {value.nbytes}: "
                "check the fields, and make the dtype with align=True"
            )
        return value.tobytes()

    def _vector(self, ctype: CType, values: Sequence[Any]) -> bytes:
        if len(values) != ctype.lanes or ctype.dtype not in _FORMATS:
            raise Mismatch(f"expected {ctype.lanes} values, but got {len(values)}")
        lane = Number(ArgInfo(offset=0, size=0, value_kind="by_value"), ctype)
        return struct.pack(f"<{ctype.lanes}{lane.format}", *map(lane.convert, values))

    def _rare_number(self, dtype: str, value: Any) -> bytes:
        if isinstance(value, np.generic) and value.dtype.name == dtype:
            return value.tobytes()
        kinds = (*_REALS, complex, np.complexfloating) if dtype != "bfloat16" else _REALS
        if not isinstance(value, kinds):
            raise Mismatch(f"expected a number ({dtype}), but got {describe(value)}")
        try:
            if dtype != "bfloat16":
                number = complex(value)
                return struct.pack("<2f" if self.size == 8 else "<2d", number.real, number.imag)
            (bits,) = struct.unpack("<I", struct.pack("<f", value))
        except OverflowError:
            raise Mismatch(f"{describe(value)} is out of range for {dtype}") from None
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return struct.pack("<H", nearest_even if value == value else 0x7FC0)


class Local(Parameter):
    """OpenCL's `local` pointer: given as a size in bytes, and passed as an offset into LDS."""

    format = "I"

    def __init__(self, arg: ArgInfo, ctype: CType | None) -> None:
        super().__init__(arg, ctype)
        self.alignment = arg.pointee_align or 1

    def convert(self, value: Any) -> int:
        if not isinstance(value, _INTEGERS) or value < 0:
            raise Mismatch(f"a local pointer takes its size in bytes, but got {describe(value)}")
        return int(value)


class Supplied(Parameter):
    """A pointer that the user does not pass: a constant, or scratch memory for each group."""

    format = "Q"

    def __init__(self, arg: ArgInfo, value: int = 0, group_bytes: int = 0) -> None:
        super().__init__(arg, None)
        self.value, self.group_bytes = value, group_bytes

    def convert(self, value: Any) -> int:
        return self.value


def _untyped_bytes(value: Any, size: int) -> bytes:
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        if value.nbytes == size:
            return value.tobytes()
        raise Mismatch(f"expected {size} bytes, but {describe(value)} has {value.nbytes}")
    if isinstance(value, int | float | complex):
        raise Mismatch(
            f"the binary does not record the type of these {size} bytes, so {describe(value)} "
            "cannot be converted: pass a NumPy scalar such as np.int32(1), "
            "or declare the types with module.kernel(name, signature=...)"
        )
    raise Mismatch(f"expected a NumPy scalar of {size} bytes, but got {describe(value)}")


def _declared_sizes(ctype: CType) -> tuple[int, ...]:
    """The sizes that a parameter of this type may have; none if we cannot tell."""
    if ctype.pointer:
        return (8,)
    if ctype.dtype is None:
        return ()
    lanes = (3, 4) if ctype.lanes == 3 else (ctype.lanes,)
    return tuple(_itemsize(ctype.dtype) * count for count in lanes)


def _parameter(arg: ArgInfo, ctype: CType | None, wide: bool) -> Parameter:
    if arg.value_kind == "dynamic_shared_pointer":
        return Local(arg, ctype)
    if ctype.pointer if ctype else arg.size == 8 and arg.value_kind != "by_value":
        return Pointer(arg, ctype)
    if ctype is not None and ctype.dtype in _FORMATS and ctype.lanes == 1:
        return Number(arg, ctype)
    return Blob(arg, ctype, wide)


def _check_types(entry: Entry, args: list[ArgInfo], types: Sequence[CType]) -> None:
    info = entry.info
    if len(types) != len(args):
        declared = sum(max(_declared_sizes(ctype), default=0) for ctype in types)
        advice = f". {TRITON_ADVICE}" if scratch_pointers(info, len(types)) else ""
        raise LoadError(
            f"the signature has {len(types)} parameters ({declared} bytes), but {info.name} takes "
            f"{len(args)} ({sum(arg.size for arg in args)} bytes, in a segment of "
            f"{info.kernarg_segment_size}){advice}"
        )
    for number, (arg, ctype) in enumerate(zip(args, types, strict=True), 1):
        sizes = _declared_sizes(ctype)
        if arg.value_kind == "dynamic_shared_pointer" and ctype.pointer:
            continue
        if sizes and arg.size not in sizes and not (entry.wide_slots and sizes[0] < arg.size):
            raise LoadError(
                f"the signature makes parameter {number} of {info.name} a {ctype.text} of "
                f"{sizes[0]} bytes, but the binary gives it {arg.size}"
            )
        if arg.value_kind == "global_buffer" and sizes and not ctype.pointer:
            raise LoadError(
                f"the signature makes parameter {number} of {info.name} a {ctype.text}, "
                "but the binary makes it a pointer"
            )


def make_parameters(entry: Entry, declaration: Declaration) -> list[Parameter]:
    """One for each explicit argument. Raises `LoadError` if the declaration does not fit them."""
    args, types = entry.info.explicit_args, declaration.types
    for arg in args:
        if arg.value_kind in ("image", "sampler", "pipe", "queue"):
            raise LoadError(f"{entry.info.name} takes an OpenCL {arg.value_kind}, which we lack")
    end = len(args)
    if any(a.offset + a.size > b.offset for a, b in itertools.pairwise(args)):
        raise LoadError(f"the arguments of {entry.info.name} overlap: build it again")
    if types is not None and len(types) < end <= len(types) + len(declaration.scratch):
        end = len(types)
    leading = [Supplied(arg, value) for arg, value in zip(args, entry.supplied, strict=False)]
    scratch = zip(args[end:], declaration.scratch, strict=False)
    given = args[len(leading) : end]
    if types is not None:
        _check_types(entry, given, types)
    pairs = zip(given, types or [None] * len(given), strict=True)
    return [
        *leading,
        *(_parameter(arg, ctype, entry.wide_slots) for arg, ctype in pairs),
        *(Supplied(arg, group_bytes=size) for arg, size in scratch),
    ]


def may_hide_addresses(parameter: Parameter, value: object) -> bool:
    ctype = parameter.ctype
    if isinstance(parameter, Number):
        return isinstance(value, int) and value >= 1 << 32
    if isinstance(parameter, Pointer):
        return ctype is None or ctype.dtype in (None, "int64", "uint64")
    return isinstance(parameter, Blob) and parameter.size >= 8 and not (ctype and ctype.dtype)


def packer(parameters: Sequence[Parameter]) -> struct.Struct:
    layout, end = "<", 0
    for parameter in parameters:
        layout += f"{parameter.offset - end}x{parameter.format}"
        end = parameter.offset + parameter.size
    return struct.Struct(layout)
