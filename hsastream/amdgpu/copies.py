"""Tells which copies of a kernel, from several translation units, can stand for one another."""

import re
from collections.abc import Hashable

import numpy as np

from hsastream.amdgpu.code_object import CodeObject
from hsastream.compiler.demangle import split_function

_NESTED, _LENGTH = re.compile(r"_ZN"), re.compile(r"\d{1,9}")
# s_getpc_b64 by generation. Compilers reach every global, constant and function through it.
_GET_PC = {"gfx9": 0xBE801C00, "gfx10": 0xBE801F00, "gfx11": 0xBE804700, "gfx120": 0xBE804700}
_ANY_DESTINATION = 0xFF80FF00


def _internal(name: str) -> bool:
    """Whether it, or something in its template arguments, may be private to a translation unit."""
    if "ZL" in name or "_GLOBAL__N" in name or "$_" in name:
        return True
    for nested in _NESTED.finditer(name):  # `static` in a namespace is an L after the namespaces
        at = nested.end()
        while length := _LENGTH.match(name, at):
            at = length.end() + int(length[0])
        if name.startswith("L", at):
            return True
    return False


def _self_contained(code: CodeObject, name: str) -> bool:
    """Every word is read as if it began an instruction, which errs only towards False."""
    data, processor = code.instructions[name], code.target.processor
    get_pc = next((word for family, word in _GET_PC.items() if processor.startswith(family)), None)
    if not data or get_pc is None or code.printf_formats:
        return False
    return not (np.frombuffer(data, "<u4", len(data) // 4) & _ANY_DESTINATION == get_pc).any()


def identity(code: CodeObject, name: str) -> Hashable:
    """Equal for two copies only if either will do.

    C++ promises that of a public template's instances. Other kernels must have the same machine
    code, and it must refer to nothing else in its translation unit.
    """
    if "<" in split_function(name)[0] and not _internal(name):
        return name
    if _self_contained(code, name):
        descriptor = code.descriptors[name]
        return code.kernels[name], descriptor, descriptor.settings, code.instructions[name]
    return object()
