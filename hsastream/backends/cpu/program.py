"""Loads a compiled module, a shared library with a table of its kernels."""

import copy
import ctypes
import io
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection

from hsastream.abi.info import ArgInfo, KernelInfo
from hsastream.abi.packet import DispatchTemplate, Triple, dispatch_template
from hsastream.abi.references import References
from hsastream.backends.base import Entry, Global, Program, Rpc, Unplaced
from hsastream.backends.cpu import host
from hsastream.backends.cpu.checking.layout import NOTES_SECTION, Layout
from hsastream.compiler.demangle import demangle, spell_ahead
from hsastream.errors import LoadError
from hsastream.native._cpu import ffi, lib

MAX_GROUP = 1024
WARP_SIZE = 32
SHARED_BYTES = 64 * 1024
TABLE = "hs_cpu_kernels_v6"  # the number changes with the structures of native/cpu/{api,work}.h
REFERENCES = "hs_cpu_references"  # a string from `References.dumps`
VARIABLE_PROBE = "hs_variable_probe"  # with a number, a function that gives a variable's type
PLAIN_SECTION = ".hs_plain"  # a library of a traced module's other kernels; see lockstep.py

_GPU_MACHINES = {"EM_AMDGPU": "an AMDGPU", "EM_CUDA": "an NVIDIA"}
_GPU_CONTAINERS = {
    b"__CLANG_OFFLOAD_BUNDLE__": "an AMDGPU",
    b"CCOB": "an AMDGPU",
    b"\x50\xed\x55\xba": "an NVIDIA",
}
_ADVICE = "give the kernel's source to `device.compile`"
_CLOSE_ON_EXEC = 1
_MODE_AT = 10  # a dispatch packet's `reserved` field
_LEAST_RESIDENT = 16  # groups, however few the cores
# Before Linux 6.13 a fiber's stack takes two of the 65,530 mappings that a process may have.
_MOST_RESIDENT_ITEMS = _LEAST_RESIDENT * MAX_GROUP
_WRITABLE = (".data", ".bss", ".ldata", ".lbss")
_loads = itertools.count()

Places = dict[int, list[Global]]  # of each variable, by its node in `References`


class HostEntry(Entry):
    partial_groups = True

    def __init__(
        self, kernel: Any, references: References, places: Places, layout: Layout | None
    ) -> None:
        self.layout = layout  # of its module, if that was compiled for checking
        self._references, self._places = references, places
        self._address = int(ffi.cast("uintptr_t", kernel))
        self.probe: str = ffi.string(kernel.probe()).decode()
        self.rpc = Rpc(kernel.rpc)
        self.cooperative = bool(kernel.syncs_grid)
        name = ffi.string(kernel.name).decode()
        self.info = KernelInfo(
            name=name,
            symbol=name,
            args=tuple(map(_argument, kernel.parameters[0 : kernel.parameter_count])),
            kernarg_segment_size=kernel.kernarg_size,
            kernarg_segment_align=kernel.kernarg_alignment,
            group_segment_fixed_size=kernel.shared_size,
            private_segment_fixed_size=0,  # work-items use their thread's or fiber's stack
            uses_dynamic_stack=True,
            max_flat_workgroup_size=kernel.max_group_size,
            wavefront_size=WARP_SIZE,
        )

    def globals(self) -> list[Global]:
        nodes = self._references.reached(self.info.name)
        return [place for node in nodes for place in self._places[node]]

    def template(self) -> DispatchTemplate:
        kernarg, shared = bytes(self.info.kernarg_segment_size), self.info.group_segment_fixed_size
        image, fields = dispatch_template(self._address, kernarg, group_segment=shared)
        mode = bytes([lib.HS_CPU_COOPERATIVE * self.cooperative])
        return DispatchTemplate(image[:_MODE_AT] + mode + image[_MODE_AT + 1 :], fields)

    def launched(self, *, cooperative: bool, cluster: Triple | None) -> "HostEntry":
        if cluster:
            raise LoadError("the cpu has no clusters, which need an NVIDIA GPU of sm_90 or later")
        other = copy.copy(self)
        other.cooperative = cooperative
        return other

    def resident_groups(self, block: int, shared: int) -> int:
        return max(_LEAST_RESIDENT, min(host.cores(), _MOST_RESIDENT_ITEMS // block))


class HostProgram(Program):
    entries: list[HostEntry]

    def __init__(self, code: bytes) -> None:
        self._objects = _data_objects(code)
        self._library = _open_library(code)
        self._plain = None
        self._base = _table_address(self._library) - self._objects.pop(TABLE)[0]
        kernels = _kernels(self._library)
        elf = ELFFile(io.BytesIO(code))
        layout = Layout(elf, self._base) if elf.has_section(NOTES_SECTION) else None
        if plain := elf.get_section_by_name(PLAIN_SECTION):
            try:
                self._plain = _open_library(plain.data())
            except LoadError:
                self.unload()
                raise
            self._share_variables(plain.data())
            kernels |= _kernels(self._plain)
        text = ffi.cast("char *", self._base + self._objects.pop(REFERENCES)[0])
        references = References.loads(ffi.string(text))
        places = self._places_of(references, elf)
        self._spellings = spell_ahead(self._objects)  # for `variable`
        self.entries = [HostEntry(row, references, places, layout) for row in kernels.values()]

    def _share_variables(self, plain: bytes) -> None:
        """Points the plain library at the traced one's variables.

        The loader cannot be left to do it, as it would prefer a namesake in libc or in Python.
        """
        elf, own = ELFFile(io.BytesIO(plain)), _data_objects(plain)
        base = _table_address(self._plain) - own[TABLE][0]
        for table in (each for each in elf.iter_sections() if isinstance(each, RelocationSection)):
            symbols: Any = elf.get_section(table["sh_link"])
            for relocation in table.iter_relocations():
                name = symbols.get_symbol(relocation["r_info_sym"]).name
                if name in own:
                    target = place[0] if (place := self._place(name)) else base + own[name][0]
                    slot = ffi.cast("uint64_t *", base + relocation["r_offset"])
                    slot[0] = target + relocation["r_addend"]

    def variable_probe(self, index: int) -> str:
        address = lib.hs_cpu_symbol(self._library, f"{VARIABLE_PROBE}{index}".encode())
        return str(ffi.string(ffi.cast("const char *(*)(void)", address)()).decode())

    def _place(self, symbol: str) -> tuple[int, int] | None:
        if symbol not in self._objects:
            return None
        offset, size = self._objects[symbol]
        return self._base + offset, size

    def _places_of(self, references: References, elf: ELFFile) -> Places:
        """The optimiser may have split a static variable, made it constant or done away with it."""
        variables, places = references.variables, Places()
        private = {each.name for each in variables.values()} - self._objects.keys()
        parts = _private_parts(elf, private) if private else {}
        for node, (name, _, writable) in variables.items():
            found = parts.get(name, []) if name in private else [self._objects[name]]
            placed = [Global(self._base + offset, size, writable) for offset, size in found]
            places[node] = placed or [Global(Unplaced(), 1, writable)]
        return places

    def variable(self, name: str) -> tuple[int, int] | None:
        for symbol in self._objects:
            if name in (symbol, demangle(symbol)):
                return self._place(symbol)
        return None

    def unload(self) -> None:
        libraries, self._library, self._plain = (self._library, self._plain), None, None
        for library in filter(None, libraries):
            lib.hs_cpu_unload(library)


def _table_address(library: Any) -> int:
    return int(ffi.cast("uintptr_t", lib.hs_cpu_symbol(library, TABLE.encode())))


def _kernels(library: Any) -> dict[bytes, Any]:
    """The rows of its table, by their names."""
    table = ffi.cast("hs_cpu_kernel *", _table_address(library))
    rows = itertools.takewhile(lambda row: row.name, (table + i for i in itertools.count()))
    return {ffi.string(row.name): row for row in rows}


def _argument(parameter: Any) -> ArgInfo:
    return ArgInfo(
        offset=parameter.offset,
        size=parameter.size,
        value_kind="global_buffer" if parameter.is_pointer else "by_value",
        address_space="global" if parameter.is_pointer else None,
    )


def _gpu_binary(vendor: str) -> LoadError:
    return LoadError(
        f"this is {vendor} binary, and the CPU cannot run it; open that GPU, or {_ADVICE}"
    )


def _data_objects(code: bytes) -> dict[str, tuple[int, int]]:
    """The offset and size of each global. Refuses all that our compiler did not make."""
    for magic, vendor in _GPU_CONTAINERS.items():
        if code.startswith(magic):
            raise _gpu_binary(vendor)
    if not code.startswith(b"\x7fELF") and b".target sm_" in code:
        raise _gpu_binary("an NVIDIA PTX")
    try:
        elf = ELFFile(io.BytesIO(code))
        if elf["e_machine"] in _GPU_MACHINES:
            raise _gpu_binary(_GPU_MACHINES[elf["e_machine"]])
        objects = {
            symbol.name: (symbol["st_value"], symbol["st_size"])
            for table in elf.iter_sections()
            if isinstance(table, SymbolTableSection) and table.name == ".dynsym"
            for symbol in table.iter_symbols()
            if symbol["st_info"]["type"] == "STT_OBJECT" and symbol["st_shndx"] != "SHN_UNDEF"
        }
    except (ELFError, OverflowError, ValueError) as error:
        raise LoadError(f"expected a module for the CPU, but: {error}; {_ADVICE}") from error
    if TABLE not in objects or REFERENCES not in objects:
        raise LoadError(
            "expected a module that this version of hsastream compiled for the CPU, and got "
            f"another ELF file; the CPU cannot run GPU code inside a host binary: {_ADVICE}"
        )
    return objects


def _private_parts(elf: ELFFile, names: set[str]) -> dict[str, list[tuple[int, int]]]:
    """The offsets and sizes of these variables' writable parts, which are named as "table.0"."""
    parts: dict[str, list[tuple[int, int]]] = {}
    table: Any = elf.get_section_by_name(".symtab")
    for symbol in table.iter_symbols() if table else ():
        name = symbol.name.partition(".")[0]
        if name in names and elf.get_section(symbol["st_shndx"]).name in _WRITABLE:
            parts.setdefault(name, []).append((symbol["st_value"], symbol["st_size"]))
    return parts


def _memory_file() -> int:
    """Through libc, because the `os` of conda's Python lacks this call."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kernels", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise LoadError(f"cannot load the module: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _open_library(code: bytes) -> Any:
    """The loader shares libraries by name, so each load has a name that no other ever had.

    The code itself stays in memory, because the temporary folder may forbid execution.
    """
    error = ffi.new("char[]", 1024)
    with (
        os.fdopen(_memory_file(), "wb") as file,
        tempfile.TemporaryDirectory(prefix="hsastream-") as folder,
    ):
        file.write(code)
        file.flush()
        link = Path(folder, f"kernels-{next(_loads)}.so")
        link.symlink_to(f"/proc/self/fd/{file.fileno()}")
        library = lib.hs_cpu_load(bytes(link), error, len(error))
    if not library:
        raise LoadError(f"cannot load the module: {os.fsdecode(ffi.string(error))}; {_ADVICE}")
    return library
