"""Finds which variables an AMDGPU code object's kernels use.

Linking leaves no relocations in the code. Each reference is a distance from the program counter,
which is traced to the symbol that lies there. Dynamic relocations give the pointers in data.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from elftools.elf.constants import SH_FLAGS

from hsastream.abi.elf import Elf, TableEntry, reading
from hsastream.abi.references import References, Variable
from hsastream.amdgpu import hidden, instructions
from hsastream.amdgpu.code_object import CodeObject

# Nothing else in the binary need tell a __constant__ from a __device__ variable.
CONSTANT_SECTION = ".hs_constant"

_FIXED_SECTIONS = (CONSTANT_SECTION, ".data.rel.ro", ".got", ".init_array", ".fini_array")
_RUNTIME = re.compile(
    r"__hip_cuid_|__oclc_|__ockl_|__omp_rtl_|__llvm_(libc|rpc)_|__(init|fini)_array_|hs_call_marker"
    r"|_ZZ?N(\d+__llvm_libc|4ompx)|__omp_offloading_.*_environment$|.*\.(kd|ID)$"
)
_LIBC_CLIENT = "__llvm_libc_rpc_client"  # points to RPC state that may have any name
# The other nodes are addresses.
_EVERYTHING, _ARRAYS, _FUNCTIONS, _ADDRESS_TAKEN = -1, -2, -3, -4
_SCALAR_BYTES = 8


class _Region(NamedTuple):
    """A symbol's bytes, or those between symbols."""

    end: int
    name: str
    is_code: bool
    writable: bool


def references(binary: bytes, code: CodeObject) -> References:
    """The node of a variable is its address in the file."""
    with reading():
        return _Graph(Elf(binary), code).references()


def kernels_reaching(binary: bytes, code: CodeObject, kind: instructions.Kind) -> set[str]:
    """Those that may run such an instruction, in their own code or in a function's."""
    with reading():
        return _Graph(Elf(binary), code).kernels_reaching(kind)


class _Graph:
    def __init__(self, elf: Elf, code: CodeObject) -> None:
        self._elf, self._code = elf, code
        self._stripped = all(section["sh_type"] != "SHT_SYMTAB" for section in elf.sections)
        self._regions = dict(self._divide())
        self._starts = sorted(self._regions)
        self._pointers = [
            (owner, target)
            for place, target in elf.pointers()
            if (owner := self._owner(place)) is not None
        ]
        clients = {to for at, to in self._pointers if self._regions[at].name == _LIBC_CLIENT}
        self._variables = {
            start: Variable(region.name, region.end - start, region.writable)
            for start, region in sorted(self._regions.items())
            if self._is_variable(region) and start not in clients
        }
        handles = hidden.enqueue_handles(code)  # no code indexes these
        self._arrays = [
            at
            for at, each in self._variables.items()
            if each.size > _SCALAR_BYTES and each.name not in handles
        ]
        self._uses: defaultdict[int, set[int]] = defaultdict(set)

    def _divide(self) -> Iterator[tuple[int, _Region]]:
        tables = (*self._elf.symbols("SHT_DYNSYM"), *self._elf.symbols("SHT_SYMTAB"))
        symbols = sorted((s for s in tables if s.size), key=lambda s: (s.address, -s.size))
        addresses = [symbol.address for symbol in symbols]
        reached = 0
        for section in sorted(self._elf.sections, key=lambda section: section["sh_addr"]):
            name, flags = self._elf.section_name(section), section["sh_flags"]
            at, end = section["sh_addr"], section["sh_addr"] + section["sh_size"]
            has_content = section["sh_type"] in ("SHT_PROGBITS", "SHT_NOBITS")
            if not (flags & SH_FLAGS.SHF_ALLOC and has_content) or at < reached:
                continue
            reached, is_code = end, bool(flags & SH_FLAGS.SHF_EXECINSTR)
            writable = bool(flags & SH_FLAGS.SHF_WRITE) and not name.startswith(_FIXED_SECTIONS)
            inside = symbols[bisect_right(addresses, at - 1) : bisect_right(addresses, end - 1)]
            if name == ".got":
                slots = range(at, at + len(self._elf.contents(section)), 8)
                inside = [TableEntry("", slot, 8, True) for slot in slots]
            elif name == ".relro_padding":
                continue
            for symbol in inside:
                if symbol.address > at:
                    yield at, _Region(symbol.address, "", is_code, writable)
                if symbol.address >= at:
                    at = min(symbol.address + symbol.size, end)
                    yield symbol.address, _Region(at, symbol.name, is_code, writable)
            if at < end:
                yield at, _Region(end, "", is_code, writable)

    def _is_variable(self, region: _Region) -> bool:
        """Nothing can change a constant that is not exported, so that needs no order."""
        if region.is_code or _RUNTIME.match(region.name):
            return False
        if region.writable:
            return bool(region.name) or self._stripped
        return region.name in self._code.variables

    def _owner(self, address: int) -> int | None:
        index = bisect_right(self._starts, address) - 1
        inside = index >= 0 and address < self._regions[self._starts[index]].end
        return self._starts[index] if inside else None

    def _targets(self, address: int) -> Iterator[int]:
        """What a reference to this address may be meant for.

        The compiler folds the constant of `a[i - 1024]` into the distance, which may then point
        at any other variable. So a reference to one may be meant for any array.
        """
        if (start := self._owner(address)) is None:
            yield _ARRAYS
            return
        yield start
        region = self._regions[start]
        is_padding = region.end in self._variables and self._owner(start - 1) in self._variables
        is_descriptor = region.name.endswith(".kd")
        if region.writable or start in self._variables or is_padding or is_descriptor:
            yield _ARRAYS

    def _is_code(self, node: int) -> bool:
        return node in self._regions and self._regions[node].is_code

    def _read_code(self, start: int, end: int) -> None:
        uses, data = self._uses[start], self._elf.at(start, end - start) or b""
        found = instructions.trace(self._code.target.processor, data)
        if found is None:
            uses.add(_EVERYTHING)
            return
        explained = set()
        for offset, register in found.addresses:
            targets = set(self._targets(start + offset))
            uses |= targets
            for function in filter(self._is_code, targets):
                explained.add(register)
                if register not in found.jumps:
                    self._uses[_ADDRESS_TAKEN].add(function)
                    if function != start + offset:  # no function starts there
                        uses.add(_ARRAYS)
        if found.jumps - explained:
            uses.add(_FUNCTIONS)
        elif found.jumps:  # the register may have been given another value since
            uses.add(_ADDRESS_TAKEN)

    def _read_pointers(self) -> None:
        for owner, target in self._pointers:
            exact = self._owner(target)
            targets = {_ARRAYS if exact is None else exact}
            if self._regions[owner].name:  # a slot of the GOT never has an offset
                targets.update(self._targets(target))
            self._uses[owner] |= targets
            self._uses[_ADDRESS_TAKEN].update(filter(self._is_code, targets))

    def references(self) -> References:
        if not self._variables:
            return References({}, {}, {})
        kernels = self._connect()
        return References(self._uses, self._variables, kernels)

    def kernels_reaching(self, kind: instructions.Kind) -> set[str]:
        kernels, processor = self._connect(), self._code.target.processor
        goals = {_EVERYTHING: Variable("", 0, writable=False)}
        for start, region in self._regions.items():
            if region.is_code:
                data = self._elf.at(start, region.end - start) or b""
                if instructions.contains(processor, data, kind) is not False:
                    goals[start] = goals[_EVERYTHING]
        return set(References(self._uses, goals, kernels).kernels)

    def _connect(self) -> dict[str, int]:
        """Fills in what uses what. Returns the node of each kernel."""
        kernels = {}
        for name, kernel in self._code.kernels.items():
            descriptor = self._code.symbols[kernel.symbol].address
            distance = self._elf.at(descriptor + 16, 8) or b""
            entry = self._owner(descriptor + int.from_bytes(distance, "little", signed=True))
            kernels[name] = entry if entry is not None and self._is_code(entry) else _EVERYTHING
        functions = set(filter(self._is_code, self._regions))
        for start in functions:
            self._read_code(start, self._regions[start].end)
        self._read_pointers()
        named_kernels = (at for at in kernels.values() if at >= 0 and self._regions[at].name)
        self._uses[_FUNCTIONS] = functions.difference(named_kernels)
        self._uses[_ARRAYS] = set(self._arrays)
        self._uses[_EVERYTHING] = set(self._variables)
        return kernels
