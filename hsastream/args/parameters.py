"""A kernel's parameters: what each accepts, and the bytes that it becomes."""

from __future__ import annotations

import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from hsastream.abi.info import ArgInfo
from hsastream.abi.tiling import DESCRIPTOR_BYTES
from hsastream.args.declaration import TRITON_ADVICE, Declaration, scratch_pointers
from hsastream.args.pointers import address_multiple, check_memory, may_hold_addresses
from hsastream.args.records import check_byte_order, check_fields
from hsastream.args.refusals import Mismatch, describe
from hsastream.args.rows import INTEGERS, REALS, Kind, Row, number_row
from hsastream.args.scalars import FORMATS, pack
from hsastream.args.structs import Layout
from hsastream.backends.base import Entry
from hsastream.compiler.ctype import CType, element_sizes, itemsize
from hsastream.errors import LoadError
from hsastream.native._launch import Span, unwrap


class Parameter(ABC):
    def __init__(self, arg: ArgInfo, ctype: CType | None) -> None:
        self.offset, self.size, self.ctype = arg.offset, arg.size, ctype
        self.name = (ctype and ctype.name) or arg.name

    def row(self) -> Row:
        return Row(Kind.OTHER, self.offset, self.size)

    @abstractmethod
    def convert(self, value: Any) -> bytes:
        """The value's bytes, or `Mismatch`."""


class Pointer(Parameter):
    def __init__(self, arg: ArgInfo, ctype: CType | None) -> None:
        super().__init__(arg, ctype)
        declared_const = (ctype and ctype.const) or arg.is_const or arg.address_space == "constant"
        self.writes = not declared_const
        # Some binaries do not even say whether eight bytes are a pointer.
        self._may_be_scalar = ctype is None and arg.value_kind != "global_buffer"
        self._accepted: set[np.dtype[Any]] = set()

    def row(self) -> Row:
        multiple = address_multiple(self.ctype)
        place, hides = (self.offset, 8), self._points_to_addresses()
        return Row(Kind.POINTER, *place, self.writes, 0, 0, multiple, self._accepted, hides)

    def _points_to_addresses(self) -> bool:
        return may_hold_addresses(self.ctype)

    def convert(self, value: Any) -> bytes:
        if isinstance(span := unwrap(value), Span):
            check_memory(self.ctype, span, writes=self.writes)
            self._accepted.add(span.dtype)
            return span.address.to_bytes(8, "little")
        if self._may_be_scalar:
            return _untyped_bytes(value, self.size)
        raise Mismatch(f"expected a Buffer, or None for a null pointer, but got {describe(value)}")


class Number(Parameter):
    def __init__(self, arg: ArgInfo, ctype: CType) -> None:
        super().__init__(arg, ctype)
        assert ctype.dtype is not None
        self.dtype, self.format, self.divisor = ctype.dtype, FORMATS[ctype.dtype], ctype.divisor
        self.size = itemsize(ctype.dtype)  # the rest of a wider slot is padding

    def row(self) -> Row:
        return number_row(self.dtype, self.offset, self.size, self.divisor)

    def convert(self, value: Any) -> bytes:
        packed = pack(value, self.dtype)
        if self.divisor > 1 and value % self.divisor:
            raise Mismatch(f"it was compiled for multiples of {self.divisor}, but got {value}")
        return packed


class Blob(Parameter):
    """A struct, a vector, a number that `struct` cannot pack, or a value of unknown type."""

    def __init__(self, arg: ArgInfo, ctype: CType | None, wide: bool) -> None:
        super().__init__(arg, ctype)
        self._wide = wide
        self.layout: Layout | None = None  # of a struct that can be given as a tuple
        if ctype is not None and ctype.dtype is None and ctype.fields and ctype.size == self.size:
            sure = all(member.size for member in ctype.members)
            self.layout = Layout(ctype.members, self.size) if sure else None
        self._accepted: set[np.dtype[Any]] = set()
        self._lane_types: frozenset[Any] = frozenset()  # that `_lanes` can pack unaided
        if ctype is not None and ctype.lanes > 1 and ctype.dtype in FORMATS:
            code = FORMATS[ctype.dtype]
            self._lane_types = frozenset(REALS if code in "efd" else INTEGERS)
            self._lanes = struct.Struct(f"<{ctype.lanes}{code}")

    def row(self) -> Row:
        row = super().row()._replace(hides=self.size >= 8 and may_hold_addresses(self.ctype))
        if self.layout:
            return row._replace(kind=Kind.STRUCT, members=self.layout.rows())
        return row._replace(kind=Kind.STRUCT) if self.size == DESCRIPTOR_BYTES else row

    def convert(self, value: Any) -> bytes:
        if type(value) is np.void and value.dtype in self._accepted:
            return value.tobytes()
        packed = self._convert(value)
        if type(value) is np.void:
            self._accepted.add(value.dtype)
        return packed

    def _convert(self, value: Any) -> bytes:
        ctype = self.ctype
        if ctype is None:
            narrow = self._wide and isinstance(value, np.generic) and value.nbytes < self.size
            return _untyped_bytes(value, value.nbytes if narrow else self.size)
        if ctype.dtype is None:
            return self._record(ctype, value)
        if ctype.lanes == 1:
            exact = isinstance(value, np.generic) and value.dtype.name == ctype.dtype
            return bytes(value.tobytes()) if exact else pack(value, ctype.dtype)
        if isinstance(value, (tuple, list)):
            return self._vector(ctype.dtype, ctype.lanes, value)
        pair = ctype.lanes == 2 and "float" in ctype.dtype
        if pair and isinstance(value, complex | np.complexfloating):
            return self._vector(ctype.dtype, 2, (value.real, value.imag))
        if not isinstance(value, np.void):
            raise Mismatch(
                f"expected a tuple of {ctype.lanes} ({ctype.dtype}), or a NumPy structured scalar, "
                f"but got {describe(value)}"
            )
        return self._record(ctype, value)

    def _record(self, ctype: CType, value: Any) -> bytes:
        # A struct of one member, or an enumeration in a loaded binary, is as good as a scalar.
        if not isinstance(value, np.generic) or value.dtype.hasobject:
            advice = ""
            if isinstance(value, int) and ctype.size is None:
                advice = (
                    ". The binary does not say whether the type is an enum: if it is, pass a NumPy "
                    "integer of its size, or declare it with module.kernel(name, signature=...)"
                )
            if isinstance(value, tuple):
                advice = ". A tuple needs the struct's fields, which the compiler has not told"
            wanted = "a NumPy structured scalar" + " or a tuple" * bool(self.layout)
            raise Mismatch(f"expected {wanted}, but got {describe(value)}{advice}")
        if value.nbytes != self.size:
            raise Mismatch(
                f"expected a struct of {self.size} bytes, but got {value.nbytes}: "
                "check the fields, and make the dtype with align=True"
            )
        check_fields(ctype, value.dtype)
        return value.tobytes()

    def _vector(self, dtype: str, lanes: int, values: Sequence[Any]) -> bytes:
        if len(values) != lanes:
            raise Mismatch(f"expected {lanes} values, but got {len(values)}")
        if self._lane_types.issuperset(map(type, values)) and dtype != "bool":
            try:
                return self._lanes.pack(*values)
            except (struct.error, OverflowError):
                pass  # each lane's own check explains it
        return b"".join(pack(value, dtype) for value in values)


class Local(Parameter):
    """OpenCL's `local` pointer: given as a size in bytes, and passed as an offset into LDS."""

    def __init__(self, arg: ArgInfo, ctype: CType | None) -> None:
        super().__init__(arg, ctype)
        self.alignment = arg.pointee_align or 1

    def convert(self, value: Any) -> bytes:
        if not isinstance(value, INTEGERS) or value < 0:
            raise Mismatch(f"a local pointer takes its size in bytes, but got {describe(value)}")
        return min(int(value), 2**32 - 1).to_bytes(4, "little")  # the geometry refuses so much


class Scratch(Pointer):
    """A trailing pointer that the user does not pass, to memory for each group."""

    def __init__(self, arg: ArgInfo, group_bytes: int) -> None:
        super().__init__(arg, None)
        self.group_bytes = group_bytes

    def _points_to_addresses(self) -> bool:
        return False


def _untyped_bytes(value: Any, size: int) -> bytes:
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        if value.nbytes == size:
            check_byte_order(value.dtype)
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
    return (8,) if ctype.pointer else element_sizes(ctype)


def _parameter(arg: ArgInfo, ctype: CType | None, wide: bool) -> Parameter:
    if arg.value_kind == "dynamic_shared_pointer":
        return Local(arg, ctype)
    if ctype.pointer if ctype else arg.size == 8 and arg.value_kind != "by_value":
        return Pointer(arg, ctype)
    if ctype is not None and ctype.dtype in FORMATS and ctype.lanes == 1:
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
    """One for each explicit argument but those that the entry supplies. Raises `LoadError`."""
    args, types = entry.info.explicit_args, declaration.types
    for arg in args:
        if arg.value_kind in ("image", "sampler", "pipe", "queue"):
            raise LoadError(f"{entry.info.name} takes an OpenCL {arg.value_kind}, which we lack")
    end = len(args)
    if any(a.offset + a.size > b.offset for a, b in itertools.pairwise(args)):
        raise LoadError(f"the arguments of {entry.info.name} overlap: build it again")
    if types is not None and len(types) < end <= len(types) + len(declaration.scratch):
        end = len(types)
    scratch = zip(args[end:], declaration.scratch, strict=False)
    given = args[len(entry.supplied) : end]
    if types is not None:
        _check_types(entry, given, types)
    pairs = zip(given, types or [None] * len(given), strict=True)
    return [
        *(_parameter(arg, ctype, entry.wide_slots) for arg, ctype in pairs),
        *(Scratch(arg, size) for arg, size in scratch if size),
    ]
