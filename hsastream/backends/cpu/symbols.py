"""Learns about the kernels from an unoptimised object file, so that no C++ is parsed.

Each function and variable has a section of its own there, which makes the relocations a graph of
who uses what. `include/hs_cpu/language.hpp` leaves the marks that are read here.
"""

import io
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import Symbol, SymbolTableSection

from hsastream.abi.references import References, Variable
from hsastream.backends.base import Rpc

# The compiler's own flags for whether a shared array of a class type has been constructed.
GUARDS = ("_ZGV", "__tls_guard")

_KERNEL_ALIGNMENT, _ANNOTATED_ALIGNMENT = 512, 1024
_PADDED_FUNCTIONS = "__patchable_function_entries"
_NOP_BYTES = {"EM_X86_64": 1, "EM_AARCH64": 4}
_FIBER_MARK = "hs_cpu_needs_fibers"
_TLS_BASE = "_TLS_MODULE_BASE_"  # the linker's
_PATHS_MARK = "hs_cpu_needs_paths"
_POLL_MARK = "hs_cpu_polls"
_SYNC_MARK = "hs_cpu_syncs_warps"
_GRID_MARK = "hs_cpu_syncs_grid"
_POLLING_HOOKS = (
    *("__tsan_volatile_read", "__tsan_unaligned_volatile_read"),
    *("__tsan_atomic32_load", "__tsan_atomic64_load"),
)
_HOOKS_INITIALISERS = (".init_array.00099", ".init_array.0")  # GCC's and Clang's
_VOLATILE_HOOKS = ("__tsan_volatile_", "__tsan_unaligned_volatile_")
_RPC = {"printf": Rpc.PRINTS, "__assert_fail": Rpc.PRINTS, "hs_call_words": Rpc.CALLS}
_OUR_PREFIX = "_ZN6hs_cpu"
_RELOCATION = struct.Struct("<12xI8x")  # of Elf64_Rela, only the symbol
_FULL_RELOCATION = struct.Struct("<QII8x")
_OUR_VARIABLES = (_OUR_PREFIX, "_ZZN6hs_cpu", "_ZTV", "_ZTT", "_ZTC", "_ZTI", "_ZTS", "_ZGV")
_READ_ONLY = (".rodata", ".lrodata", ".data.rel.ro")
_CODE, _RETAINED = 0x4, 0x200000  # section flags
_ADDRESS_TAKEN = -1  # the other nodes are sections
_POINTERS, _ARM_CALLS, _X86_CALL = (1, 257), (282, 283), 0xE8
# Other bytes can pass for a call through a pointer, but none is missed.
_INDIRECT_CALL = {
    "EM_X86_64": re.compile(rb"\xff[\x10-\x17\x50-\x57\x90-\x97\xd0-\xd7]"),
    "EM_AARCH64": re.compile(rb"[\x00-\x03]\x3f\xd6"),
}


class Fibers(IntEnum):
    """When a kernel's work-items need stacks of their own."""

    NEVER, TO_POLL, ALWAYS = range(3)


@dataclass(frozen=True)
class KernelSymbol:
    symbol: str
    uses_fibers: Fibers
    shared_bytes: int
    rpc: Rpc
    uses_maskless: bool  # a warp operation that does not name its lanes
    shares_volatile: bool  # both shared memory and a volatile access
    polls: bool  # a volatile read or an atomic load, with which it may wait for another work-item
    syncs_warps: bool
    syncs_grid: bool
    uses_private: bool  # a variable that no other library can refer to
    shared: tuple[str, ...]  # the symbols of its shared arrays


class Symbols:
    def __init__(self, code: bytes) -> None:
        elf = ELFFile(io.BytesIO(code))
        self._machine, self._sections = elf["e_machine"], list(elf.iter_sections())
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

    @cached_property
    def kernels(self) -> list[KernelSymbol]:
        return [self._describe(s) for s in self._symbols if self._alignment(s) >= _KERNEL_ALIGNMENT]

    @property
    def dynamic_shared(self) -> list[str]:
        """The symbols of the `extern __shared__` arrays."""
        return [s.name for s in self._defines["SHN_UNDEF"] if _is_shared(s) and s.name != _TLS_BASE]

    @property
    def static_shared(self) -> list[str]:
        return [s.name for s in self._symbols if _is_shared(s) and s["st_shndx"] != "SHN_UNDEF"]

    @property
    def variables(self) -> dict[str, bool]:
        """Whether a kernel may write each of the source's variables."""
        return {each.name: each.writable for _, each in self._variables()}

    @property
    def shared_bytes(self) -> int | None:
        """The size of all static shared memory, or None if there is no shared memory at all."""
        sizes = [s["st_size"] for s in self._symbols if _is_shared(s) and s.name != _TLS_BASE]
        return sum(sizes) if sizes else None

    @property
    def uses_maskless(self) -> bool:
        """Whether there is a warp operation that does not name its lanes."""
        return any(symbol.name == _PATHS_MARK for symbol in self._defines["SHN_UNDEF"])

    @property
    def uses_volatile(self) -> bool:
        return any(s.name.startswith(_VOLATILE_HOOKS) for s in self._defines["SHN_UNDEF"])

    @cached_property
    def has_function_pointers(self) -> bool:
        return next(self._address_taken(), None) is not None

    @property
    def exported_variables(self) -> list[str]:
        return [each.name for _, each in self._variables() if each.name not in self._private]

    @cached_property
    def _private(self) -> set[str]:
        """The variables that the linked library will not export."""
        symbols = (self._symbols[node - len(self._sections)] for node, _ in self._variables())
        return {
            s.name
            for s in symbols
            if s["st_info"]["bind"] == "STB_LOCAL" or s["st_other"]["visibility"] != "STV_DEFAULT"
        }

    @property
    def uses_rpc(self) -> bool:
        return any(symbol.name in _RPC for symbol in self._defines["SHN_UNDEF"])

    @property
    def runs_initialisers(self) -> bool:
        names = {section.name for section in self._sections}.difference(_HOOKS_INITIALISERS)
        return any(name.startswith(".init_array") for name in names)

    @property
    def has_annotations(self) -> bool:
        """Whether Clang has put launch bounds where only `annotated_bounds` finds them."""
        return any(self._alignment(symbol) == _ANNOTATED_ALIGNMENT for symbol in self._symbols)

    @property
    def bounds(self) -> dict[str, int]:
        """The launch bounds that GCC has written as so many no-ops before a kernel."""
        return {
            symbol.name: symbol["st_value"] // _NOP_BYTES[self._machine]
            for symbol in self._symbols
            if self._alignment(symbol) >= _KERNEL_ALIGNMENT and symbol["st_value"]
        }

    @property
    def references(self) -> References:
        """Which kernels use which variables."""
        variables = dict(self._variables())
        if not variables:
            return References({}, {}, {})
        uses = {_ADDRESS_TAKEN: set(self._address_taken())}
        indirect = _INDIRECT_CALL.get(self._machine)
        for index, section in enumerate(self._sections):
            homes = (self._symbols[used]["st_shndx"] for used in self._uses[index])
            uses[index] = {home for home in homes if isinstance(home, int)}
            if section["sh_flags"] & _CODE and (not indirect or indirect.search(section.data())):
                uses[index].add(_ADDRESS_TAKEN)
        for node in variables:
            home = self._symbols[node - len(self._sections)]["st_shndx"]
            uses[home].add(node)
            uses[node] = {home}
        kernels = (s for s in self._symbols if self._alignment(s) >= _KERNEL_ALIGNMENT)
        return References(uses, variables, {s.name: s["st_shndx"] for s in kernels})

    def _variables(self) -> Iterator[tuple[int, Variable]]:
        """Nothing can change a constant that is not exported, so that needs no order."""
        for index, symbol in enumerate(self._symbols):
            home, size = symbol["st_shndx"], symbol["st_size"]
            if symbol["st_info"]["type"] != "STT_OBJECT" or isinstance(home, str) or not size:
                continue
            section = self._sections[home]
            fixed = section.name.startswith(_READ_ONLY) or section["sh_flags"] & _RETAINED
            private = symbol["st_info"]["bind"] == "STB_LOCAL"
            if not (fixed and private) and not symbol.name.startswith(_OUR_VARIABLES):
                yield len(self._sections) + index, Variable(symbol.name, size, not fixed)

    def _address_taken(self) -> Iterator[int]:
        """The functions that something refers to other than by calling them."""
        for table in (each for each in self._sections if each["sh_type"] == "SHT_RELA"):
            user = self._sections[table["sh_info"]]
            if user.name in (_PADDED_FUNCTIONS, *_HOOKS_INITIALISERS):
                continue
            code = user.data() if user["sh_flags"] & _CODE else None
            for offset, kind, used in _FULL_RELOCATION.iter_unpack(table.data()):
                home = self._symbols[used]["st_shndx"]
                if isinstance(home, str) or not self._sections[home]["sh_flags"] & _CODE:
                    continue
                if code is None:
                    taken = kind in _POINTERS
                elif self._machine == "EM_X86_64":
                    taken = code[offset - 1] != _X86_CALL
                else:
                    taken = kind not in _ARM_CALLS
                if taken:
                    yield home

    def _alignment(self, symbol: Symbol) -> int:
        if symbol["st_info"]["type"] != "STT_FUNC" or isinstance(symbol["st_shndx"], str):
            return 0
        return int(self._sections[symbol["st_shndx"]]["sh_addralign"])

    def _describe(self, kernel: Symbol) -> KernelSymbol:
        reached, pending, used = set(), [kernel["st_shndx"]], set[Symbol]()
        while pending:
            section = pending.pop()
            if section not in reached and not isinstance(section, str):
                reached.add(section)
                targets = [self._symbols[index] for index in self._uses[section]]
                used.update(targets, self._defines[section])
                pending.extend(symbol["st_shndx"] for symbol in targets)
        names, rpc = {symbol.name for symbol in used}, Rpc.NONE
        for name in names & _RPC.keys():
            rpc |= _RPC[name]
        shared = [s for s in used if _is_shared(s) and s.name != _TLS_BASE]
        polls = any(name.startswith(_POLLING_HOOKS) for name in names)
        fibers = Fibers.TO_POLL if polls or _POLL_MARK in names else Fibers.NEVER
        # A barrier may hide behind a pointer.
        if _FIBER_MARK in names or (fibers and self.has_function_pointers):
            fibers = Fibers.ALWAYS
        return KernelSymbol(
            kernel.name,
            uses_fibers=fibers,
            shared_bytes=sum(s["st_size"] for s in shared if not s.name.startswith(GUARDS)),
            rpc=rpc,
            uses_maskless=_PATHS_MARK in names,
            shares_volatile=bool(shared) and any(n.startswith(_VOLATILE_HOOKS) for n in names),
            polls=polls,
            syncs_warps=_SYNC_MARK in names,
            syncs_grid=_GRID_MARK in names,
            uses_private=not names.isdisjoint(self._private),
            shared=tuple(sorted(s.name for s in shared)),
        )


def annotated_bounds(llvm_ir: str) -> dict[str, int]:
    """The launch bounds among the annotations of Clang's textual output."""
    values = dict(re.findall(r"^(@\.args[.\d]*) = .*\{ i32 (-?\d+) \}", llvm_ir, re.MULTILINE))
    notes = re.findall(r'\{ ptr @"?([^,"]+)"?, [^{}]*, ptr (@\.args[.\d]*) \}', llvm_ir)
    return {symbol: int(values[name]) for symbol, name in notes if name in values}


def _is_shared(symbol: Symbol) -> bool:
    return symbol["st_info"]["type"] == "STT_TLS" and not symbol.name.startswith(_OUR_PREFIX)
