"""Turns return addresses into the user's file and line, by the module's debugging information."""

import linecache
import posixpath
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from elftools.dwarf.ranges import BaseAddressEntry

from hsastream.backends.cpu.checking.layout import OUR_FOLDER, Layout
from hsastream.compiler.reading import lines_called

_MAIN_FILE = "kernel.hip"
_NOT_THE_USERS = (OUR_FOLDER, "/usr/include/", "/usr/lib/")
_SCOPES = ("DW_TAG_subprogram", "DW_TAG_inlined_subroutine", "DW_TAG_lexical_block")


class Line(NamedTuple):
    file: str
    number: int
    text: str


class Lines:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._dwarf: Any = layout.elf.get_dwarf_info()
        self._unit: Any = next(self._dwarf.iter_CUs())
        program: Any = self._dwarf.line_program_for_CU(self._unit)
        self._program = program
        self._rows = [entry.state for entry in self._program.get_entries() if entry.state]

    def find(self, calls: Sequence[int]) -> Line | None:
        """The innermost place that is neither in our headers nor in the system's."""
        for call in calls:
            address = call - 1 - self._layout.base
            inlined = list(self._inlined_calls(self._unit.get_top_DIE(), address))
            for index, number in [*self._row(address), *reversed(inlined)]:
                file = self._file(index)
                if number and not file.startswith(_NOT_THE_USERS) and "/include/c++/" not in file:
                    return Line(file, number, self._text(file, number))
        return None

    def _row(self, address: int) -> Iterator[tuple[int, int]]:
        for row, following in pairwise(self._rows):
            if not row.end_sequence and row.address <= address < following.address:
                yield row.file, row.line

    def _inlined_calls(self, parent: Any, address: int) -> Iterator[tuple[int, int]]:
        """The file and line of each, the outermost first."""
        for entry in parent.iter_children():
            if entry.tag in _SCOPES and self._covers(entry, address):
                if file := entry.attributes.get("DW_AT_call_file"):
                    yield file.value, entry.attributes["DW_AT_call_line"].value
                yield from self._inlined_calls(entry, address)
                return

    def _covers(self, entry: Any, address: int) -> bool:
        attributes = entry.attributes
        if "DW_AT_high_pc" in attributes:  # which both compilers give as a length
            return bool(
                0 <= address - attributes["DW_AT_low_pc"].value < attributes["DW_AT_high_pc"].value
            )
        if "DW_AT_ranges" not in attributes:
            return False
        base = self._unit.get_top_DIE().attributes["DW_AT_low_pc"].value
        offset = attributes["DW_AT_ranges"].value
        for part in self._dwarf.range_lists().get_range_list_at_offset(offset, self._unit):
            if isinstance(part, BaseAddressEntry):
                base = part.base_address
            elif part.begin_offset <= address - base < part.end_offset:
                return True
        return False

    def _file(self, index: int) -> str:
        entry = self._program["file_entry"][index - 1]
        folder = self._program["include_directory"][entry.dir_index - 1] if entry.dir_index else b""
        return posixpath.normpath(posixpath.join(folder, entry.name).decode(errors="replace"))

    def _text(self, file: str, number: int) -> str:
        """Empty where `#line` leaves it in doubt."""
        found = lines_called(self._layout.source, _MAIN_FILE, file, number)
        if not found and file != _MAIN_FILE:
            linecache.checkcache(file)
            found = lines_called("".join(linecache.getlines(file)), file, file, number)
        return found[0] if len(found) == 1 else ""
