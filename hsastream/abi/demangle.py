"""C++ names, as the C++ runtime spells them."""

import functools
from typing import Any

from cffi import FFI

_LONGEST = 16384  # the demangler recurses on the C stack


@functools.cache
def _runtime() -> tuple[Any, Any]:
    ffi = FFI()
    ffi.cdef("char *__cxa_demangle(const char *, char *, size_t *, int *); void free(void *);")
    return ffi, ffi.dlopen("libstdc++.so.6")


def demangle_type(mangled: str) -> str | None:
    if len(mangled) > _LONGEST:
        return None
    ffi, library = _runtime()
    # Before GCC 13 the demangler lacks the 16-bit floats, so two types that it knows stand in.
    mangled = mangled.replace("DF16_", "Dh").replace("DF16b", "De")
    spelled = library.__cxa_demangle(mangled.encode(), ffi.NULL, ffi.NULL, ffi.NULL)
    if not spelled:
        return None
    text: str = ffi.string(ffi.gc(spelled, library.free)).decode(errors="replace")
    return text.replace("decimal128", "__bf16")


def demangle(name: str) -> str:
    """A symbol with its parameters, such as `void fill<long>(long*, long)`. C names stay."""
    return (name.startswith("_Z") and demangle_type(name)) or name


def split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, depth, start = [], 0, 0
    for at, character in enumerate(text):
        depth += (character in "<([{") - (character in ">)]}")
        if character == separator and depth == 0:
            parts.append(text[start:at].strip())
            start = at + 1
    return [*parts, text[start:].strip()]


def split_function(symbol: str) -> tuple[str, str | None]:
    """The plain name, such as `fill<long>`, and the parameter list if the symbol has one."""
    text = demangle(symbol).removeprefix("void ")
    if text != symbol and text.endswith(")"):
        depth = 0
        for at in range(len(text) - 1, 0, -1):
            depth += (text[at] == ")") - (text[at] == "(")
            if depth == 0:
                return text[:at], text[at + 1 : -1]
    return text, None
