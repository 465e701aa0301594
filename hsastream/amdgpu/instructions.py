"""Finds a few kinds of AMDGPU instruction in machine code, without decoding it.

Every word is read as if it began an instruction. So a literal can pass for one, but none is missed.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

Kind = Literal["call", "atomic", "or32", "swap64", "clock"]


class _Encoding(NamedTuple):
    """`words` are the first words of some instructions, with only the bits of `mask`."""

    mask: int
    words: np.ndarray  # sorted


def _encoding(mask: int, words: Iterable[int]) -> _Encoding:
    return _Encoding(mask, np.array(sorted(words), np.uint32))


class _Generation(NamedTuple):
    memory: tuple[int, ...]  # the first words of FLAT, GLOBAL and buffer instructions
    prefix_mask: int
    opcode_shift: int
    opcode_mask: int
    atomics: Iterable[int]
    or32: int
    swap64: int
    jumps: tuple[int, ...]  # s_setpc, s_swappc and s_add_pc, which have the SOP1 format
    call: int  # s_call, which has the SOPK format
    clock: tuple[int, int]  # the mask and word of a read of the steady counter
    gws_barrier: int | None  # the first word of ds_gws_barrier, where compilers write it


_GFX9 = _Generation(
    memory=(0xDC000000, 0xE0000000),
    prefix_mask=0xFC000000,
    opcode_shift=18,
    opcode_mask=0x7F,
    atomics=range(64, 109),
    or32=73,
    swap64=96,
    jumps=(0x1D, 0x1E),
    call=0xBA800000,
    clock=(0xFFFC0000, 0xC0940000),
    gws_barrier=0xD93B0000,
)
_GFX10 = _GFX9._replace(
    atomics=range(48, 97),
    or32=58,
    swap64=80,
    jumps=(0x20, 0x21),
    call=0xBB000000,
    clock=(0xFFFC0000, 0xF4940000),
    gws_barrier=0xD8760000,
)
_GFX11 = _GFX9._replace(
    atomics=range(51, 87),
    or32=61,
    swap64=65,
    jumps=(0x48, 0x49),
    call=0xBA000000,
    clock=(0xFF80FFFF, 0xBE804D83),
    gws_barrier=None,
)
_GFX12 = _GFX11._replace(
    memory=(0xEC000000, 0xEE000000, 0xC4000000),
    prefix_mask=0xFF000000,
    opcode_shift=14,
    opcode_mask=0xFF,
    # A cache write-back and some block and transposing accesses lie among the atomics.
    atomics={*range(51, 93), 115} - {79, 83, 84, 87, 88},
    jumps=(0x48, 0x49, 0x4B),
)
_GENERATIONS = {"9": _GFX9, "10": _GFX10, "11": _GFX11, "12": _GFX12}
_MAJOR = re.compile(r"gfx(\d+?)(?:[0-9a-f]{2}|(?:-\d)?-generic)")
_SOP1 = 0xBE800000
_GWS_RESOURCE, _GWS_REGISTER = 0x3F, 0x20000FF  # the operands, in its first word and its second


def _generation(processor: str) -> _Generation | None:
    found = _MAJOR.fullmatch(processor)
    return _GENERATIONS.get(found[1]) if found else None


@cache
def _encodings(processor: str, kind: Kind) -> tuple[_Encoding, ...] | None:
    if not (isa := _generation(processor)):
        return None
    if kind == "call":
        jumps = (_SOP1 | opcode << 8 for opcode in isa.jumps)
        return _encoding(0xFF80FF00, jumps), _encoding(0xFF800000, [isa.call])
    if kind == "clock":
        return (_encoding(isa.clock[0], [isa.clock[1]]),)
    opcodes = isa.atomics if kind == "atomic" else [getattr(isa, kind)]
    words = (first | opcode << isa.opcode_shift for first in isa.memory for opcode in opcodes)
    return (_encoding(isa.prefix_mask | isa.opcode_mask << isa.opcode_shift, words),)


def contains(processor: str, code: bytes | memoryview, kind: Kind) -> bool | None:
    """Whether the code may hold such an instruction. None for a processor outside gfx9 to gfx12."""
    if (encodings := _encodings(processor, kind)) is None:
        return None
    words = np.frombuffer(code, "<u4", len(code) // 4)
    for mask, table in encodings:
        masked = words & np.uint32(mask)
        near = masked[(masked >= table[0]) & (masked <= table[-1])]
        if (table[table.searchsorted(near)] == near).any():
            return True
    return False


def has_gws_barrier(processor: str, code: bytes) -> bool:
    """Both of its words are compared, so that a literal alone cannot pass for it."""
    if not (isa := _generation(processor)) or isa.gws_barrier is None:
        return False
    words = np.frombuffer(code, "<u4", len(code) // 4)
    first = words[:-1] & ~np.uint32(_GWS_RESOURCE) == isa.gws_barrier
    return bool((first & (words[1:] & ~np.uint32(_GWS_REGISTER) == 0)).any())
