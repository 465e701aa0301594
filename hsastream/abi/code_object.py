"""Reads an AMDGPU code object: its target, its kernels and their descriptors."""

import io
import struct
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import msgpack
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection, SymbolTableSection

from hsastream.abi.info import ArgInfo, KernelInfo
from hsastream.errors import LoadError

MAX_KERNARG_SIZE = 1 << 20

_METADATA_NOTE: tuple[str, object] = ("AMDGPU", 32)
_DESCRIPTOR = struct.Struct("<III44xH6x")
_DYNAMIC_STACK = 1 << 11
_REBUILD = "Rebuild it with -mcode-object-version=5."

# The low byte of e_flags, from 0x20 on. A dash is a number that LLVM reserves.
_PROCESSOR_NAMES = """
    600 601 700 701 702 703 704 - 801 802 803 810 900 902 904 906
    908 909 90c 1010 1011 1012 1030 1031 1032 1033 602 705 805 1035 1034 90a
    940 1100 1013 1150 1103 1036 1101 1102 1200 1250 1151 941 942 - 1201 950
    - 9-generic 10-1-generic 10-3-generic 11-generic 1152 - - - 12-generic
"""
_PROCESSORS = {
    number: f"gfx{name}"
    for number, name in enumerate(_PROCESSOR_NAMES.split(), 0x20)
    if name != "-"
}

_TEXT_KEYS = {
    *("name", "symbol", "kind", "language"),
    *("value_kind", "type_name", "address_space", "access", "actual_access"),
}
_LIST_KEYS = {"reqd_workgroup_size", "language_version"}


@dataclass(frozen=True)
class Target:
    """A processor and its features. None means either setting, or that it has no such feature."""

    processor: str
    sramecc: bool | None = None
    xnack: bool | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """From a target ID such as `gfx90a:xnack-`, with or without a triple in front."""
        name, *features = text.split(":")
        settings = {feature[:-1]: feature.endswith("+") for feature in features}
        return cls(
            name[max(name.rfind("gfx"), 0) :], settings.get("sramecc"), settings.get("xnack")
        )

    def __str__(self) -> str:
        settings = {"sramecc": self.sramecc, "xnack": self.xnack}
        features = (f":{name}{'-+'[on]}" for name, on in settings.items() if on is not None)
        return self.processor + "".join(features)

    def runs_on(self, device: "Target") -> bool:
        return (
            self.processor == device.processor
            and self.sramecc in (None, device.sramecc)
            and self.xnack in (None, device.xnack)
        )


@dataclass(frozen=True)
class Descriptor:
    """What the command processor reads of a kernel. Assembly can make it differ from the note."""

    group_segment_fixed_size: int
    private_segment_fixed_size: int
    kernarg_size: int
    uses_dynamic_stack: bool


class Symbol(NamedTuple):
    address: int
    size: int


@dataclass(frozen=True, kw_only=True)
class CodeObject:
    target: Target
    version: int
    kernels: Mapping[str, KernelInfo]  # by name
    descriptors: Mapping[str, Descriptor]  # by kernel name
    instructions: Mapping[str, bytes]  # by kernel name; empty if its function has no size
    symbols: Mapping[str, Symbol]
    writable: tuple[range, ...]  # addresses
    printf_formats: tuple[bytes, ...]

    @property
    def marked_as_hip(self) -> bool:
        """HIP's metadata says "OpenCL C", but recent compilers leave a symbol."""
        return any(symbol.startswith("__hip_cuid_") for symbol in self.symbols)


def parse(code: bytes) -> CodeObject:
    """Raises `LoadError` for anything but a whole, linked code object of version 3 or later."""
    if not code.startswith(b"\x7fELF"):
        raise LoadError(
            f"expected an AMDGPU code object (an ELF file), but these {len(code)} bytes begin with "
            f"{code[:24]!r}. Build one with hipcc --genco --no-gpu-bundle-output."
        )
    try:
        return _parse(code)
    except LoadError:
        raise
    except Exception as error:  # pyelftools and msgpack raise many types on damaged input
        raise _damaged(f"{type(error).__name__}: {error}") from error


def _damaged(detail: str) -> LoadError:
    return LoadError(f"the code object is damaged or truncated ({detail}). Copy or build it again.")


def _parse(code: bytes) -> CodeObject:
    elf = ELFFile(io.BytesIO(code))
    version = _version(elf)
    _check_extents(elf, len(code))
    metadata = _metadata(elf)
    kernels = [_kernel(entry) for entry in metadata.get("amdhsa.kernels", ())]
    symbols = {
        symbol.name: Symbol(symbol["st_value"], symbol["st_size"])
        for section in elf.iter_sections()
        if isinstance(section, SymbolTableSection)
        for symbol in section.iter_symbols()
    }
    return CodeObject(
        target=_target(elf["e_flags"], version, metadata.get("amdhsa.target")),
        version=version,
        kernels={kernel.name: kernel for kernel in kernels},
        descriptors={
            kernel.name: _descriptor(elf, code, symbols[kernel.symbol].address)
            for kernel in kernels
        },
        instructions={
            kernel.name: _contents(elf, code, symbols.get(kernel.symbol.removesuffix(".kd")))
            for kernel in kernels
        },
        symbols=symbols,
        writable=tuple(
            range(segment["p_vaddr"], segment["p_vaddr"] + segment["p_memsz"])
            for segment in elf.iter_segments("PT_LOAD")
            if segment["p_flags"] & P_FLAGS.PF_W
        ),
        printf_formats=tuple(
            text.encode(errors="surrogateescape") for text in metadata.get("amdhsa.printf", ())
        ),
    )


def _version(elf: ELFFile) -> int:
    if elf["e_machine"] != "EM_AMDGPU":
        raise LoadError(
            f"expected an AMDGPU code object, but this ELF file is for {elf['e_machine']}. "
            "Build the device code alone, with hipcc --genco --no-gpu-bundle-output."
        )
    version: int = elf["e_ident"]["EI_ABIVERSION"] + 2
    if version == 2:
        raise LoadError(f"expected code object version 3 or later, but got version 2. {_REBUILD}")
    if elf["e_type"] != "ET_DYN":
        raise LoadError(
            f"expected a linked code object, but got one of type {elf['e_type']}. "
            "Link it with ld.lld -shared."
        )
    return version


def _check_extents(elf: ELFFile, size: int) -> None:
    """ROCr's loader trusts these, and would read past the end."""
    ends = [elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"]]
    if ends[0] <= size:
        ends += [segment["p_offset"] + segment["p_filesz"] for segment in elf.iter_segments()]
        ends += [
            section["sh_offset"] + section["sh_size"]
            for section in elf.iter_sections()
            if section["sh_type"] != "SHT_NOBITS"
        ]
    if max(ends) > size:
        raise _damaged(f"expected {max(ends)} bytes, but got {size}")


def _metadata(elf: ELFFile) -> dict[str, Any]:
    notes = [
        msgpack.unpackb(note["n_descdata"], unicode_errors="surrogateescape")
        for section in elf.iter_sections()
        if isinstance(section, NoteSection)
        for note in section.iter_notes()
        if (note["n_name"], note["n_type"]) == _METADATA_NOTE
    ]
    if not notes:
        raise LoadError(
            f"the code object has no AMDGPU metadata to describe its kernels. {_REBUILD}"
        )
    # Linking several objects leaves a note for each.
    merged: dict[str, Any] = dict(notes[0])
    for key in ("amdhsa.kernels", "amdhsa.printf"):
        merged[key] = [item for note in notes for item in note.get(key, ())]
    return merged


def _target(flags: int, version: int, declared: str | None) -> Target:
    number = flags & 0xFF
    # Only a processor newer than our table is taken from the note, which ROCr does not consult.
    processor = _PROCESSORS.get(number) or Target.parse(declared or f"gfx<{number:#x}>").processor
    if version == 3:
        # One bit each, clear both for "off" and for a processor without the feature.
        return Target(processor, bool(flags & 0x200) or None, bool(flags & 0x100) or None)
    settings = (None, None, False, True)
    return Target(processor, settings[flags >> 10 & 3], settings[flags >> 8 & 3])


def _values(record: type[ArgInfo | KernelInfo], entry: Mapping[str, Any]) -> dict[str, Any]:
    """The note's values for a record's plain fields, each checked for its type."""
    names = (field.name for field in fields(record) if field.name != "args")
    values = {name: entry[f".{name}"] for name in names if f".{name}" in entry}
    for name, value in values.items():
        if name in _LIST_KEYS:
            values[name] = tuple(value)
            valid = all(map(_is_count, value))
        else:
            valid = _is_text(value) if name in _TEXT_KEYS else _is_count(value)
        if not valid:
            raise _damaged(f".{name} is {value!r}")
    return values


def _is_text(value: object) -> bool:
    """Only a printf format may hold bytes that are not UTF-8."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 1 << 32


def _kernel(entry: Mapping[str, Any]) -> KernelInfo:
    args = tuple(ArgInfo(**_values(ArgInfo, arg)) for arg in entry.get(".args", ()))
    values = _values(KernelInfo, entry)
    if not any(values.get("reqd_workgroup_size", ())):
        values["reqd_workgroup_size"] = None
    kernel = KernelInfo(args=args, **values)
    size, alignment = kernel.kernarg_segment_size, kernel.kernarg_segment_align
    if size > MAX_KERNARG_SIZE or alignment.bit_count() != 1:
        raise _damaged(f"{kernel.name} has {size} bytes of arguments, aligned to {alignment}")
    if any(arg.offset + arg.size > size for arg in args if not arg.hidden):
        raise _damaged(f"an argument of {kernel.name} lies outside its {size} bytes")
    return kernel


def _contents(elf: ELFFile, code: bytes, symbol: Symbol | None) -> bytes:
    offset = next(elf.address_offsets(*symbol), None) if symbol else None
    return code[offset : offset + symbol.size] if symbol and offset is not None else b""


def _descriptor(elf: ELFFile, code: bytes, address: int) -> Descriptor:
    offset = next(elf.address_offsets(address, _DESCRIPTOR.size))
    group, private, kernarg, properties = _DESCRIPTOR.unpack_from(code, offset)
    if kernarg > MAX_KERNARG_SIZE:
        raise _damaged(f"a descriptor asks for {kernarg} bytes of arguments")
    return Descriptor(group, private, kernarg, bool(properties & _DYNAMIC_STACK))
