"""A struct that is given as a tuple of its fields, among which may be buffers and tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hsastream.args.pointers import address_multiple, check_memory, may_hold_addresses
from hsastream.args.records import check_byte_order
from hsastream.args.refusals import Mismatch, check_device, describe
from hsastream.args.rows import Kind, Row, number_row
from hsastream.args.scalars import from_ctypes, pack
from hsastream.compiler.ctype import CType, Field
from hsastream.errors import ArgumentError
from hsastream.native._launch import Span, unwrap

_NOUNS = {"i": "int", "u": "uint", "n": "int", "f": "float"}
_LEAST_ADDRESS = 1 << 32  # no count or size is as large as the addresses that buffers have


class Packed(NamedTuple):
    """`native/launch/prepare.c` reads this."""

    data: bytes
    accesses: list[tuple[Span, int]]
    hides: bool  # whether it may lead to memory that `accesses` does not list


def leaves(values: Any) -> Iterator[Any]:
    """What is in tuples and lists, however deeply they are nested."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from leaves(value)
        else:
            yield value


def _dtype(kind: str, size: int) -> str:
    return "bool" if kind == "b" else f"{_NOUNS[kind]}{8 * size}"


def _spell(field: Field) -> str:
    if field.target is not None:
        return field.target.text
    return f"{field.size} bytes" if field.kind == "o" else _dtype(field.kind, field.size)


def _parts(value: Any, field: Field) -> Any:
    """The values that this one stands for, or None if it is a single field's."""
    if isinstance(value, tuple | list):
        return value
    if field.target is not None or field.kind == "o":
        return None
    if isinstance(value, np.ndarray):
        return list(value.flat)
    if isinstance(value, np.void) and value.dtype.names:
        return [value[name] for name in value.dtype.names]
    if isinstance(value, complex | np.complexfloating):
        return value.real, value.imag
    return None


class Layout:
    """The fields of a struct, with those of its nested structs and arrays in their places."""

    def __init__(self, members: tuple[Field, ...], size: int) -> None:
        self._members, self._size = members, size
        self.pointers = sum(member.target is not None for member in members)
        self._rows = tuple(map(self._row, members))

    def rows(self) -> tuple[Row, ...]:
        return self._rows

    def _row(self, field: Field) -> Row:
        offset, kind, size, target = field
        if target is not None:
            multiple, hides = address_multiple(target), may_hold_addresses(target)
            return Row(Kind.POINTER, offset, size, not target.const, 0, 0, multiple, set(), hides)
        if kind == "o":
            return Row(Kind.OTHER, offset, size)
        return number_row(_dtype(kind, size), offset, size)

    def zeros(self) -> tuple[Any, ...]:
        return tuple(
            None if each.target else np.void(each.size) if each.kind == "o" else 0
            for each in self._members
        )

    def pack(self, engine: Any, values: tuple[Any, ...]) -> Packed:
        """Raises `Mismatch`."""
        members, data, hides = self._members, bytearray(self._size), False
        accesses: list[tuple[Span, int]] = []
        flat: list[Any] = []
        self._flatten(values, flat)
        if len(flat) != len(members):
            fields = ", ".join(map(_spell, members[:16])) + ", ..." * (len(members) > 16)
            raise Mismatch(f"expected {len(members)} fields ({fields}), but got {len(flat)}")
        for index, (field, value) in enumerate(zip(members, flat, strict=True)):
            try:
                if (target := field.target) is None:
                    packed = _plain(field, value)
                    hides = hides or _may_be_address(field, packed)
                elif value is None:
                    continue
                else:
                    span = _memory(engine, target, value)
                    packed = span.address.to_bytes(8, "little")
                    row = self._rows[index]
                    accesses.append((span, span.launch_access(row.writes)))
                    assert isinstance(row.accepted, set)
                    row.accepted.add(span.dtype)  # which C then takes
                    hides = hides or row.hides
            except (Mismatch, ArgumentError) as mismatch:
                raise Mismatch(f"field {index + 1} ({_spell(field)}): {mismatch}") from None
            data[field.offset : field.offset + field.size] = packed
        return Packed(bytes(data), accesses, hides)

    def _flatten(self, values: Any, flat: list[Any]) -> None:
        for value in map(from_ctypes, values):
            plain = type(value) is int or type(value) is float
            field = self._members[min(len(flat), len(self._members) - 1)]
            if plain or (parts := _parts(value, field)) is None:
                flat.append(value)
            else:
                self._flatten(parts, flat)


def _plain(field: Field, value: Any) -> bytes:
    if field.kind == "o":
        return _opaque(value, field.size)
    if field.kind == "n":  # of either sign
        with contextlib.suppress(Mismatch):
            return pack(value, _dtype("u", field.size))
    return pack(value, _dtype(field.kind, field.size))


def _may_be_address(field: Field, packed: bytes) -> bool:
    if field.size < 8 or field.kind == "f":
        return False
    words = (packed[start : start + 8] for start in range(0, field.size, 8))
    return any(int.from_bytes(word, "little", signed=True) >= _LEAST_ADDRESS for word in words)


def _opaque(value: Any, size: int) -> bytes:
    if not isinstance(value, np.generic) or value.dtype.hasobject or value.nbytes != size:
        raise Mismatch(
            "the compiler cannot tell its type, as for a union or a class with constructors, so it "
            f"takes a NumPy scalar of {size} bytes, but got {describe(value)}"
        )
    check_byte_order(value.dtype)
    return value.tobytes()


def _memory(engine: Any, target: CType, value: Any) -> Span:
    span: Span | None = unwrap(value)
    if type(span) is Span:
        check_device(engine, value)
    elif (span := engine.adopt(value)) is None:
        raise Mismatch(f"expected a Buffer, or None for a null pointer, but got {describe(value)}")
    check_memory(target, span, writes=not target.const)
    return span
