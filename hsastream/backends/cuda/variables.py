"""Finds which variables a cubin's kernels use.

Code reads a variable's address from constant bank 4, whose relocations name it, or has a relocation
of its own. A `__constant__` lies in bank 3, at an offset that may be computed, so a kernel that
reads one counts as reading all.
"""

import io
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection

from hsastream.abi.references import References, Variable
from hsastream.backends.cuda import binary

# Where bank 0 has the generic address of bank 3, by the GPU's major version.
_CONSTANT_WINDOW = {7: 0x50, 8: 0x50, 9: 0xD0, 10: 0x120, 11: 0x120, 12: 0x120}
_CONSTANT_FORMS = (3, 5)  # of instructions with an operand in a constant bank
_LDC, _LDCU, _NO_REGISTER = 0xB82, 0x7AC, 0xFF
_EIGHT_BYTES = 5  # in the size field of a load
_CALLS = (0x143, 0x144)  # absolute and relative, without the bits of the form
_ADDRESS_BANK = ".nv.constant4"
# The other nodes are the indices of sections, and after them those of symbols.
_EVERYTHING, _CONSTANTS, _FUNCTIONS = -1, -2, -3


def references(*cubins: bytes) -> list[References]:
    """Of each of the cubins that has variables."""
    return [_Graph(cubin).references() for cubin in cubins if binary.has_variables(cubin)]


class _Graph:
    def __init__(self, cubin: bytes) -> None:
        elf = ELFFile(io.BytesIO(cubin))
        shift = 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else 0
        self._window = _CONSTANT_WINDOW.get((elf["e_flags"] >> shift & 0xFF) // 10)
        self._sections = list(elf.iter_sections())
        table = next(each for each in self._sections if isinstance(each, SymbolTableSection))
        self._symbols = dict(enumerate(table.iter_symbols(), len(self._sections)))
        self._variables: dict[int, Variable] = {}
        self._members: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # offset, node
        self._slots: dict[int, int] = {}  # the node whose address is at each offset of bank 4
        self._uses: defaultdict[int, set[int]] = defaultdict(set)

    def _read_symbols(self) -> None:
        for node, symbol in self._symbols.items():
            if isinstance(home := symbol["st_shndx"], str) or home >= len(self._sections):
                continue
            section = self._sections[home].name
            if not (section.startswith(binary.VARIABLE_SECTIONS) and symbol["st_size"]):
                self._uses[node].add(home)
                continue
            self._uses[home].add(node)
            self._members[home].append((symbol["st_value"], node))
            if not (writable := section.startswith(".nv.global")):
                self._uses[_CONSTANTS].add(node)
            if not symbol.name.startswith(binary.NOT_VARIABLES):
                self._variables[node] = Variable(symbol.name, symbol["st_size"], writable)
        for members in self._members.values():
            members.sort()

    def _read_relocations(self, table: RelocationSection) -> None:
        home = table["sh_info"]
        members = self._members[home]
        for relocation in table.iter_relocations():
            offset, target = relocation["r_offset"], len(self._sections) + relocation["r_info_sym"]
            if self._sections[home].name == _ADDRESS_BANK:
                self._slots[offset] = target
            elif index := bisect_right(members, offset, key=lambda member: member[0]):
                self._uses[members[index - 1][1]].add(target)
            else:
                self._uses[home].add(target)

    def _read_code(self, code: bytes) -> Iterator[int]:
        """An instruction has 16 bytes, and the first 8 hold its opcode and any constant operand."""
        if self._window is None:
            yield _EVERYTHING
            return
        pairs = np.frombuffer(code, "<i8", len(code) // 16 * 2).reshape(-1, 2)
        words = pairs[:, 0]
        if np.isin(words & 0x1FF, _CALLS).any():
            yield _FUNCTIONS
        for word, rest in pairs[np.isin(words >> 9 & 7, _CONSTANT_FORMS)].tolist():
            opcode, bank = word & 0xFFF, word >> 54 & 31
            offset = word >> 37 & 0x1FFFF if opcode == _LDCU else word >> 38 & 0xFFFF
            if bank == 3 or (bank, offset & ~7) == (0, self._window):
                yield _CONSTANTS
            elif bank == 4 and opcode in (_LDC, _LDCU) and word >> 24 & 0xFF != _NO_REGISTER:
                yield from self._slots.values()
            elif bank == 4:
                wide = opcode == _LDCU and rest >> 9 & 7 > _EIGHT_BYTES  # two addresses at once
                places = (offset, offset + 8) if wide else (offset & ~7,)
                yield from (self._slots[at] for at in places if at in self._slots)

    def references(self) -> References:
        self._read_symbols()
        for section in self._sections:
            if isinstance(section, RelocationSection):
                self._read_relocations(section)
        banks = (each.name for each in self._sections if each.name.startswith(".nv.constant0."))
        names, kernels = {bank.removeprefix(".nv.constant0.") for bank in banks}, {}
        for index, section in enumerate(self._sections):
            if section.name.startswith(".nv.constant") and section["sh_info"]:
                self._uses[section["sh_info"]].add(index)  # a bank of one function's own
            elif section.name.startswith(".text."):
                self._uses[index].update(self._read_code(section.data()))
                if (name := section.name.removeprefix(".text.")) in names:
                    kernels[name] = index
                else:  # only debug and linked builds keep a callee outside its kernel's section
                    self._uses[_FUNCTIONS].add(index)
        self._uses[_EVERYTHING] = set(self._variables)
        return References(self._uses, self._variables, kernels)
