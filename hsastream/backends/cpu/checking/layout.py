"""Where a checked module has its variables, its shared arrays, and memory of its own."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

from hsastream.backends.cpu.symbols import GUARDS
from hsastream.compiler.demangle import demangle, spell_ahead
from hsastream.native._cpu import lib

NOTES_SECTION = ".hs_checked"
OUR_FOLDER = "/<hsastream>"  # what the debugging information calls the folder of our headers
SHARED_GAP, VARIABLE_GAP = 32 * 1024, 4096  # unused bytes on each side

_ANCHOR = "_ZN6hs_cpuL8detectorE"
_OURS = ("_ZN6hs_cpu", "_ZZN6hs_cpu")
_WRITABLE_SEGMENT = 2


class Region(NamedTuple):
    """Memory that a launch may use. The flags are `hs_region_flags` of `native/cpu/api.h`."""

    address: int
    size: int
    flags: int
    label: str = ""
    item_size: int = 0  # or 0 if that is not known
    written: int = 0


class Layout:
    def __init__(self, elf: ELFFile, base: int) -> None:
        self.elf, self.base = elf, base
        notes: Any = elf.get_section_by_name(NOTES_SECTION)
        self.source, writable, self._shared, self._dynamic = json.loads(notes.data())
        table: Any = elf.get_section_by_name(".symtab")
        symbols = list(table.iter_symbols())
        self._thread_locals = {
            symbol.name: (symbol["st_value"], symbol["st_size"])
            for symbol in symbols
            if symbol["st_info"]["type"] == "STT_TLS"
        }
        self._spellings = spell_ahead(self._thread_locals)  # for `shared`
        self._anchor = self._thread_locals[_ANCHOR][0]
        ours = [place for name, place in self._thread_locals.items() if name.startswith(_OURS)]
        start = min(ours)[0]
        self.own = start - self._anchor, sum(max(ours)) - start  # as `hs_check` has them
        self.variables = sorted(
            Region(
                base + symbol["st_value"],
                symbol["st_size"],
                lib.HS_REGION_WRITABLE * writable[symbol.name],
                _plain_name(symbol.name),
            )
            for symbol in symbols
            if symbol.name in writable
        )
        self.unwatched = list(self._between_variables())

    def _between_variables(self) -> Iterator[Region]:
        for segment in self.elf.iter_segments("PT_LOAD"):
            start = self.base + segment["p_vaddr"]
            end, flags = start + segment["p_memsz"], lib.HS_REGION_UNWATCHED
            if segment["p_flags"] & _WRITABLE_SEGMENT:
                flags |= lib.HS_REGION_WRITABLE
            for variable in [each for each in self.variables if start <= each.address < end]:
                if (size := variable.address - VARIABLE_GAP - start) > 0:
                    yield Region(start, size, flags)
                start = variable.address + variable.size + VARIABLE_GAP
            if start < end:
                yield Region(start, end - start, flags)

    def shared(self, kernel: str, dynamic_bytes: int) -> list[Region]:
        """A kernel's shared arrays. Their addresses count from the anchor."""
        regions: dict[int, Region] = {}  # the dynamic arrays are all the same memory
        flags = lib.HS_REGION_SHARED | lib.HS_REGION_WRITABLE
        for name in filter(self._thread_locals.__contains__, self._shared[kernel]):
            offset, size = self._thread_locals[name]
            size = dynamic_bytes if name in self._dynamic else size
            region = Region(offset - self._anchor, size, flags, f"shared {_plain_name(name)}")
            if name.startswith(GUARDS):
                region = region._replace(flags=flags | lib.HS_REGION_UNWATCHED, label="")
            regions.setdefault(offset, region)
        return list(regions.values())


def _plain_name(symbol: str) -> str:
    return demangle(symbol).rpartition("::")[2]
