"""A global variable's linker names, and its type as the source declares it."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from hsastream.abi.ctype import CType, parse_type
from hsastream.abi.demangle import split_outside_brackets
from hsastream.args.records import check_items, is_raw
from hsastream.args.refusals import Mismatch

_NOT_CODE = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|^[ \t]*#(?:\\\n|[^\n])*', re.S | re.M
)
_ON_DEVICE = re.compile(r"\b__(?:device|constant|managed)__\b")
_SPECIFIERS = re.compile(
    r"\b(?:__(?:device|constant|managed)__|static|extern|inline|constexpr)\b"
    r"|\b(?:__align__|alignas)\s*\([^()]*\)"
)
_DECLARATOR = re.compile(r"([\w\s:*]*?)\b(\w+)\s*(?:\[[^\]]*\]\s*)*(?:=.*)?", re.S)


def linker_names(name: str) -> list[str]:
    """The name itself, and what C++ makes of it with external and with internal linkage."""
    *scopes, last = parts = name.removeprefix("::").split("::")
    if not all(part.isidentifier() for part in parts):
        return [name]
    *prefixes, own = (f"{len(part.encode())}{part}" for part in parts)
    if not scopes:
        return [last, f"_ZL{own}"]
    return [name, *(f"_ZN{''.join(prefixes)}{linkage}{own}E" for linkage in ("", "L"))]


def _declared_types(source: str, name: str) -> list[CType]:
    """Of each variable with this last name, in any namespace and any branch of an `#if`."""
    types = []
    for statement in re.split(r"[;{}]", _NOT_CODE.sub(" ", source)):
        if name not in statement or not _ON_DEVICE.search(statement):
            continue
        parts = split_outside_brackets(_SPECIFIERS.sub(" ", statement), ",")
        if not (first := _DECLARATOR.fullmatch(parts[0])):
            continue
        for found in map(_DECLARATOR.fullmatch, parts):
            if found and found[2] == name:
                ctype = parse_type(first[1].partition("*")[0])
                if re.search(rf"\bdefine\s+{re.escape(ctype.text)}\b", source):
                    ctype = CType(ctype.text)
                if "*" in found[1]:
                    ctype = replace(ctype, text=f"{ctype.text}*", dtype="uint64", lanes=1)
                types.append(ctype)
    return types


def check_variable(source: str, name: str, dtype: np.dtype[Any]) -> None:
    """Raises `Mismatch` if the source spells out the variable's type, and it is another."""
    types = _declared_types(source, name.rpartition("::")[2])
    if not types or is_raw(dtype):
        return
    for ctype in types:
        try:
            return check_items(ctype, dtype)
        except Mismatch:
            continue
    raise Mismatch(
        f"{name} is declared as {types[0].text}, so its dtype is {types[0].dtype}, not {dtype}; "
        "to reinterpret it, use buffer.view"
    )
