"""Learns about the kernels from an unoptimised object file, so that no C++ is parsed.

Each function and variable has a section of its own there, which makes the relocations a graph of
who uses what. `include/hs_cpu/language.hpp` leaves the marks that are read here.
"""

import io
import re
import struct
from collections import defaultdict
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import Symbol, SymbolTableSection

from hsastream.backends.base import Talk

_KERNEL_ALIGNMENT, _ANNOTATED_ALIGNMENT = 512, 1024
_BOUND_SECTION, _BOUND_BASE = ".init_array.", 1000
_FIBER_MARK = "hs_cpu_needs_fibers"
_TALK = {"printf": Talk.PRINTS, "__assert_fail": Talk.PRINTS, "hs_call_words": Talk.CALLS}
_OUR_PREFIX = "_ZN6hs_cpu"
_RELOCATION = struct.Struct("<12xI8x")  # of Elf64_Rela, only the symbol


@dataclass(frozen=True)
class SurveyedKernel:
    symbol: str
    uses_fibers: bool
    shared_bytes: int
    talk: Talk


class Survey:
    def __init__(self, code: bytes) -> None:
        self._sections = list(ELFFile(io.BytesIO(code)).iter_sections())
        self._symbols = [
            symbol
            for table in self._sections
            if isinstance(table, SymbolTableSection)
            for symbol in table.iter_symbols()
        ]
        self._uses: defaultdict[int | str, set[int]] = defaultdict(set)  # section: symbols
        self._defines: defaultdict[int | str, list[Symbol]] = defaultdict(list)
        for section in self._sections:
            if section["sh_type"] == "SHT_RELA":
                used = _RELOCATION.iter_unpack(section.data())
                self._uses[section["sh_info"]].update(index for (index,) in used)
        for symbol in self._symbols:
            self._defines[symbol["st_shndx"]].append(symbol)

    @property
    def kernels(self) -> list[SurveyedKernel]:
        return [self._study(s) for s in self._symbols if self._alignment(s) >= _KERNEL_ALIGNMENT]

    @property
    def dynamic_shared(self) -> list[str]:
        """The symbols of the `extern __shared__` arrays."""
        return [symbol.name for symbol in self._defines["SHN_UNDEF"] if _is_shared(symbol)]

    @property
    def talks(self) -> bool:
        return any(symbol.name in _TALK for symbol in self._defines["SHN_UNDEF"])

    @property
    def runs_initialisers(self) -> bool:
        return any(section.name == ".init_array" for section in self._sections)

    @property
    def has_annotations(self) -> bool:
        """Whether Clang has put launch bounds where only `annotated_bounds` finds them."""
        return any(self._alignment(symbol) == _ANNOTATED_ALIGNMENT for symbol in self._symbols)

    @property
    def bounds(self) -> dict[str, int]:
        """The launch bounds that GCC has written as the priorities of constructors."""
        return {
            symbol.name: int(section.name.removeprefix(_BOUND_SECTION)) - _BOUND_BASE
            for index, section in enumerate(self._sections)
            if section.name.startswith(_BOUND_SECTION)
            for used in self._uses[index]
            for symbol in self._defines[self._symbols[used]["st_shndx"]]
        }

    def _alignment(self, symbol: Symbol) -> int:
        if symbol["st_info"]["type"] != "STT_FUNC" or isinstance(symbol["st_shndx"], str):
            return 0
        return int(self._sections[symbol["st_shndx"]]["sh_addralign"])

    def _study(self, kernel: Symbol) -> SurveyedKernel:
        reached, pending, uses_fibers, talk = set(), [kernel["st_shndx"]], False, Talk.NEVER
        while pending:
            section = pending.pop()
            if section not in reached and not isinstance(section, str):
                reached.add(section)
                used = [self._symbols[index] for index in self._uses[section]]
                uses_fibers |= any(symbol.name == _FIBER_MARK for symbol in used)
                for symbol in used:
                    talk |= _TALK.get(symbol.name, Talk.NEVER)
                pending.extend(symbol["st_shndx"] for symbol in used)
        shared = (s for section in reached for s in self._defines[section] if _is_shared(s))
        return SurveyedKernel(kernel.name, uses_fibers, sum(s["st_size"] for s in shared), talk)


def annotated_bounds(llvm_ir: str) -> dict[str, int]:
    """The launch bounds among the annotations of Clang's textual output."""
    values = dict(re.findall(r"^(@\.args[.\d]*) = .*\{ i32 (-?\d+) \}", llvm_ir, re.MULTILINE))
    notes = re.findall(r'\{ ptr @"?([^,"]+)"?, [^{}]*, ptr (@\.args[.\d]*) \}', llvm_ir)
    return {symbol: int(values[name]) for symbol, name in notes if name in values}


def _is_shared(symbol: Symbol) -> bool:
    return symbol["st_info"]["type"] == "STT_TLS" and not symbol.name.startswith(_OUR_PREFIX)
