"""Finds an AMDGPU code object's variables, and which of them its kernels use.

Linking leaves no relocations in the code, so only the object that it was made from can tell.
"""

import io
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection

from hsastream.abi import usage
from hsastream.abi.elf import Elf, reading
from hsastream.abi.references import References, Variable
from hsastream.amdgpu.code_object import CodeObject

# Nothing else in the binary need tell a __constant__ from a __device__ variable.
CONSTANT_SECTION = ".hs_constant"

_FIXED_SECTIONS = (CONSTANT_SECTION, ".data.rel.ro", ".got", ".init_array", ".fini_array")
_RUNTIME = re.compile(
    r"__hip_cuid_|__oclc_|__ockl_|__omp_rtl_|__llvm_(libc|rpc)_|__(init|fini)_array_|hs_call_marker"
    r"|_ZZ?N(\d+__llvm_libc|4ompx)|__omp_offloading_.*_environment$|.*\.(kd|ID|runtime_handle)$"
    r"|get_heap_ptr\.heap$"
)
_LIBC_CLIENT = "__llvm_libc_rpc_client"  # points to RPC state that may have any name
_ANY_FUNCTION = "*"


class _Region(NamedTuple):
    """A symbol's bytes, or those between symbols."""

    end: int
    name: str
    writable: bool


def references(binary: bytes, code: CodeObject) -> References:
    """The node of a variable is its address in the file."""
    with reading():
        return usage.references(binary, _variables(Elf(binary), code), code.kernels)


def _variables(elf: Elf, code: CodeObject) -> dict[int, Variable]:
    """Nothing can change a constant that is not exported, so that needs no order."""
    stripped = all(section["sh_type"] != "SHT_SYMTAB" for section in elf.sections)
    regions = dict(_divide(elf))
    holders = {start for start, region in regions.items() if region.name == _LIBC_CLIENT}
    clients = {target for place, target in elf.pointers() if place in holders}
    return {
        start: Variable(name, end - start, writable)
        for start, (end, name, writable) in regions.items()
        if ((name or stripped) if writable else name in code.variables)
        and not _RUNTIME.match(name)
        and start not in clients
    }


def _divide(elf: Elf) -> Iterator[tuple[int, _Region]]:
    tables = (*elf.symbols("SHT_DYNSYM"), *elf.symbols("SHT_SYMTAB"))
    symbols = sorted((s for s in tables if s.size), key=lambda s: (s.address, -s.size))
    addresses = [symbol.address for symbol in symbols]
    reached = 0
    for section in sorted(elf.sections, key=lambda section: section["sh_addr"]):
        name, flags = elf.section_name(section), section["sh_flags"]
        at, end = section["sh_addr"], section["sh_addr"] + section["sh_size"]
        has_content = section["sh_type"] in ("SHT_PROGBITS", "SHT_NOBITS")
        if not (flags & SH_FLAGS.SHF_ALLOC and has_content) or at < reached:
            continue
        reached = end
        if flags & SH_FLAGS.SHF_EXECINSTR or name == ".relro_padding":
            continue
        writable = bool(flags & SH_FLAGS.SHF_WRITE) and not name.startswith(_FIXED_SECTIONS)
        inside = symbols[bisect_right(addresses, at - 1) : bisect_right(addresses, end - 1)]
        for symbol in inside:
            if symbol.address > at:
                yield at, _Region(symbol.address, "", writable)
            if symbol.address >= at:
                at = min(symbol.address + symbol.size, end)
                yield symbol.address, _Region(at, symbol.name, writable)
        if at < end:
            yield at, _Region(end, "", writable)


def usage_in(relocatable: bytes, code: CodeObject) -> usage.Usage:
    """From the relocations of an object that has a section for each function and variable.

    A call through a pointer has no relocation, but it gives its kernel a dynamic stack.
    """
    sections = list(ELFFile(io.BytesIO(relocatable)).iter_sections())
    table = next(each for each in sections if isinstance(each, SymbolTableSection))
    symbols = list(table.iter_symbols())
    uses: defaultdict[str, set[str]] = defaultdict(set)
    for symbol in symbols:
        kind, home = symbol["st_info"]["type"], f"#{symbol['st_shndx']}"
        if kind in ("STT_FUNC", "STT_OBJECT"):
            uses[symbol.name].add(home)
            uses[home].add(symbol.name)
        if kind == "STT_FUNC" and symbol.name not in code.kernels:
            uses[_ANY_FUNCTION].add(home)
    for section in sections:
        if isinstance(section, RelocationSection):
            targets = (symbols[each["r_info_sym"]] for each in section.iter_relocations())
            uses[f"#{section['sh_info']}"].update(f"#{each['st_shndx']}" for each in targets)
    for name, kernel in code.kernels.items():
        if name in uses and (kernel.uses_dynamic_stack or code.version < 5):  # which does not say
            uses[name].add(_ANY_FUNCTION)
    return uses
