"""The tables of an ELF file, read in time and memory that are linear in its size.

pyelftools reads the headers. Its section objects follow links and sizes unchecked, so the contents
are sliced here, once each extent is known to lie in the file.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from hsastream.errors import LoadError

MAGIC = b"\x7fELF"

_MAX_SEGMENTS = 256  # linkers write about ten, and each address is looked for in all of them
_NAME_REUSE = 8  # names may share their tails, so together they can be longer than the file
_NOTE = struct.Struct("<III")
_RELOCATION = struct.Struct("<Q4xIq")
_SYMBOL = struct.Struct("<IBxHQQ")
_SYMBOL_KIND = np.dtype({"names": ["info", "size"], "formats": ["u1", "<u8"], "offsets": [4, 16]})
_OBJECT = 1
_OF_NAMES = ("SHT_STRTAB", "SHT_DYNSYM", "SHT_HASH", "SHT_GNU_HASH", "SHT_NOTE")


class TableEntry(NamedTuple):
    name: str
    address: int
    size: int
    is_data: bool  # an object that this file defines


def damaged(detail: str) -> LoadError:
    return LoadError(f"the binary is damaged or truncated ({detail}). Copy or build it again.")


@contextmanager
def reading() -> Iterator[None]:
    """Libraries raise many types on damaged input; callers see only `LoadError`."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise damaged(f"{type(error).__name__}: {error!s:.200}") from error


class Elf:
    """A 64-bit little-endian file. Use it inside `reading`."""

    def __init__(self, data: bytes) -> None:
        if data[4:6] != b"\x02\x01":
            raise damaged("expected a 64-bit little-endian ELF file")
        self._data = data
        self._name_budget = _NAME_REUSE * len(data)
        self._check_end(64)
        file = ELFFile(io.BytesIO(data))
        self.header: Any = file.header
        if file["e_phnum"] > _MAX_SEGMENTS:
            raise damaged(f"it has {file['e_phnum']} segments")
        self.sections = self._table(file.structs.Elf_Shdr, "e_sh", file.num_sections())
        self._section_names = file.get_shstrndx()
        segments = self._table(file.structs.Elf_Phdr, "e_ph", file["e_phnum"])
        self.loads = [segment for segment in segments if segment["p_type"] == "PT_LOAD"]
        self._check_extents(segments)

    def _check_end(self, end: int) -> None:
        if end > len(self._data):
            raise damaged(f"expected {end} bytes, but got {len(self._data)}")

    def _table(self, layout: Any, prefix: str, count: int) -> list[Any]:
        start, size = self.header[f"{prefix}off"], layout.sizeof()
        if count and self.header[f"{prefix}entsize"] != size:
            raise damaged(f"expected {prefix}entsize to be {size}")
        end = start + count * size
        self._check_end(end)
        return [layout.parse(self._data[at : at + size]) for at in range(start, end, size)]

    def _check_extents(self, segments: list[Any]) -> None:
        """ROCr's loader trusts these, and would read past the end."""
        stored = [each for each in self.sections if each["sh_type"] != "SHT_NOBITS"]
        for segment in segments:
            self._check_end(segment["p_offset"] + segment["p_filesz"])
        for section in stored:
            self._check_end(section["sh_offset"] + section["sh_size"])
        if sum(section["sh_size"] for section in stored) > len(self._data):
            raise damaged("its sections overlap")
        if any(segment["p_filesz"] > segment["p_memsz"] for segment in self.loads):
            raise damaged("a segment is larger in the file than in memory")

    def contents(self, section: Any) -> memoryview:
        size = 0 if section["sh_type"] == "SHT_NOBITS" else section["sh_size"]
        return memoryview(self._data)[section["sh_offset"] :][:size]

    def _name(self, table: Any, offset: int) -> str:
        start = table["sh_offset"] + offset
        end = self._data.index(0, start, table["sh_offset"] + table["sh_size"])
        self._name_budget -= end - start
        if self._name_budget < 0:
            raise damaged("its names overlap")
        return self._data[start:end].decode(errors="replace")

    def section_name(self, section: Any) -> str:
        return self._name(self.sections[self._section_names], section["sh_name"])

    def named(self, name: str) -> list[memoryview]:
        """The contents of the sections of this name."""
        return [self.contents(each) for each in self.sections if self.section_name(each) == name]

    def without_names(self) -> list[tuple[int, bytes]]:
        """The size and contents of each section that is loaded, but for those that hold names."""
        return [
            (each["sh_size"], bytes(self.contents(each)))
            for each in self.sections
            if each["sh_flags"] & SH_FLAGS.SHF_ALLOC and each["sh_type"] not in _OF_NAMES
        ]

    def symbols(self, kind: str) -> Iterator[TableEntry]:
        """The entries of "SHT_SYMTAB" or "SHT_DYNSYM", but for local ones of no type or size.

        Those are an assembler's labels and constants, of which a library can have millions.
        """
        for section in (each for each in self.sections if each["sh_type"] == kind):
            names = self.sections[section["sh_link"]]
            table = self.contents(section)
            rows = np.frombuffer(table, _SYMBOL_KIND)
            for row in np.flatnonzero(rows["info"] | rows["size"]).tolist():
                name, info, home, address, size = _SYMBOL.unpack_from(table, row * _SYMBOL.size)
                is_data = info & 0xF == _OBJECT and home != 0
                yield TableEntry(self._name(names, name), address, size, is_data)

    def pointers(self) -> Iterator[tuple[int, int]]:
        """Each address at which the loader writes a pointer, and the address that it points to."""
        for section in self.sections:
            if section["sh_type"] == "SHT_RELA" and section["sh_flags"] & SH_FLAGS.SHF_ALLOC:
                table = self.contents(self.sections[section["sh_link"]])
                for place, row, addend in _RELOCATION.iter_unpack(self.contents(section)):
                    base = _SYMBOL.unpack_from(table, row * _SYMBOL.size)[3] if row else 0
                    yield place, base + addend

    def notes(self, owner: bytes, kind: int) -> Iterator[memoryview]:
        for section in (each for each in self.sections if each["sh_type"] == "SHT_NOTE"):
            rest = self.contents(section)
            while len(rest) >= _NOTE.size:
                name_size, size, found = _NOTE.unpack_from(rest)
                start = _NOTE.size + name_size + -name_size % 4
                if start + size > len(rest):
                    raise damaged("a note is longer than its section")
                if found == kind and rest[_NOTE.size :][:name_size] == owner + b"\0":
                    yield rest[start : start + size]
                rest = rest[start + size + -size % 4 :]

    def at(self, address: int, size: int) -> memoryview | None:
        """The bytes that are loaded at an address, if the file holds them all."""
        for segment in self.loads:
            offset = address - segment["p_vaddr"]
            if 0 <= offset <= segment["p_filesz"] - size:
                return memoryview(self._data)[segment["p_offset"] + offset :][:size]
        return None
