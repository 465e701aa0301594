"""Reads an AMDGPU code object: its target, its kernels and their descriptors."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgpack
from elftools.elf.constants import P_FLAGS
from elftools.elf.enums import ENUM_E_MACHINE

from hsastream.abi.elf import MAGIC, Elf, damaged, reading
from hsastream.abi.info import ArgInfo, KernelInfo
from hsastream.amdgpu.target import Target as Target
from hsastream.errors import LoadError

MAX_KERNARG_SIZE = 1 << 20
MAX_METADATA_SIZE = 64 << 20  # a kernel takes 2 to 4 KiB
VERSIONS = range(3, 7)

_HEADER = struct.Struct("<7xBB7xHH28xI12x")
_AMDGPU, _HSA_ABI, _SHARED_OBJECT = 224, 64, 3
_MACHINES = {number: name for name, number in ENUM_E_MACHINE.items()}
_METADATA_NOTE = (b"AMDGPU", 32)
_DESCRIPTOR = struct.Struct("<III32x12sHH4x")
_WAVE32 = 1 << 10
_DYNAMIC_STACK = 1 << 11
_REBUILD = "Rebuild it with -mcode-object-version=5."

_TEXT_KEYS = {
    *("name", "symbol", "kind", "language", "vec_type_hint", "device_enqueue_symbol"),
    *("value_kind", "type_name", "address_space", "access", "actual_access"),
}
_LIST_KEYS = {"reqd_workgroup_size", "workgroup_size_hint", "language_version"}
_KEYS = {
    record: {f".{each.name}": each.name for each in fields(record) if each.name != "args"}
    for record in (ArgInfo, KernelInfo)
}
_NOTE_LISTS = ("amdhsa.kernels", "amdhsa.printf")


@dataclass(frozen=True)
class Descriptor:
    """What the command processor reads of a kernel. Assembly can make it differ from the note."""

    group_segment_fixed_size: int
    private_segment_fixed_size: int
    kernarg_size: int
    uses_dynamic_stack: bool
    wave32: bool = False
    preload_dwords: int = 0
    preload_offset: int = 0
    settings: bytes = field(default=b"", compare=False)  # register counts and floating-point modes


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
    variables: Mapping[str, int]  # the sizes of those that it exports
    writable: tuple[range, ...]  # addresses
    printf_formats: tuple[bytes, ...]

    @cached_property
    def marked_as_hip(self) -> bool:
        """HIP's metadata says "OpenCL C", but recent compilers leave a symbol."""
        return any(symbol.startswith("__hip_cuid_") for symbol in self.symbols)


def is_amdgpu(code: bytes | memoryview) -> bool:
    return code[:4] == MAGIC and int.from_bytes(code[18:20], "little") == _AMDGPU


def identify(code: bytes | memoryview) -> tuple[int, int]:
    """The version and `e_flags`. Refuses what the ELF header alone shows cannot be loaded."""
    if code[:4] == b"BC\xc0\xde":
        raise LoadError(
            "expected machine code, but got LLVM bitcode. Rebuild it with -fno-gpu-rdc."
        )
    if code[:4] != MAGIC:
        raise LoadError(
            f"expected an AMDGPU code object (an ELF file), but these {len(code)} bytes begin with "
            f"{bytes(code[:24])!r}. Build one with hipcc --genco."
        )
    if len(code) < _HEADER.size:
        raise damaged(f"expected {_HEADER.size} bytes or more, but got {len(code)}")
    abi, abi_version, kind, machine, flags = _HEADER.unpack_from(code)
    if machine != _AMDGPU:
        raise LoadError(
            "expected an AMDGPU code object, but this ELF file is for "
            f"{_MACHINES.get(machine, machine)}. Build the device code with hipcc --genco."
        )
    if abi != _HSA_ABI:
        raise LoadError(
            f"expected code for the HSA runtime, but its OS ABI is {abi}. "
            "Rebuild it with --target=amdgcn-amd-amdhsa."
        )
    if (version := abi_version + 2) not in VERSIONS:
        raise LoadError(
            f"expected code object version {VERSIONS[0]} to {VERSIONS[-1]}, but got version "
            f"{version}. {_REBUILD}"
        )
    if kind != _SHARED_OBJECT:
        raise LoadError(
            f"expected a linked code object, but its ELF type is {kind}. "
            "Link it with ld.lld -shared."
        )
    return version, flags


def parse(code: bytes) -> CodeObject:
    """Raises `LoadError` for anything but a whole, linked code object of version 3 to 6."""
    version, flags = identify(code)
    with reading():
        return _parse(Elf(code), len(code), version, flags)


def _parse(elf: Elf, size: int, version: int, flags: int) -> CodeObject:
    metadata = _metadata(elf)
    kernels: list[KernelInfo] = metadata["amdhsa.kernels"]
    exported = list(elf.symbols("SHT_DYNSYM"))
    symbols = {
        each.name: Symbol(each.address, each.size)
        for each in (*exported, *elf.symbols("SHT_SYMTAB"))
    }
    declared = metadata.get("amdhsa.target")
    return CodeObject(
        target=Target.from_flags(flags, version, declared if _is_text(declared) else None),
        version=version,
        kernels={kernel.name: kernel for kernel in kernels},
        descriptors={kernel.name: _descriptor(elf, kernel, symbols) for kernel in kernels},
        instructions=_instructions(elf, size, kernels, symbols),
        symbols=symbols,
        variables={
            each.name: each.size
            for each in exported
            if each.is_data and not each.name.endswith(".kd")
        },
        writable=tuple(
            range(segment["p_vaddr"], segment["p_vaddr"] + segment["p_memsz"])
            for segment in elf.loads
            if segment["p_flags"] & P_FLAGS.PF_W
        ),
        printf_formats=tuple(
            text.encode(errors="surrogateescape") for text in metadata["amdhsa.printf"]
        ),
    )


def _metadata(elf: Elf) -> dict[str, Any]:
    packed = list(elf.notes(*_METADATA_NOTE))
    if not packed:
        raise LoadError(
            f"the code object has no AMDGPU metadata to describe its kernels. {_REBUILD}"
        )
    if (size := sum(map(len, packed))) > MAX_METADATA_SIZE:
        raise LoadError(
            f"the code object has {size} bytes of metadata, past the limit of "
            f"{MAX_METADATA_SIZE >> 20} MiB. Split its kernels over several files."
        )
    merged: dict[str, Any] = {key: [] for key in _NOTE_LISTS}
    for note in packed:  # linking several objects leaves a note for each
        for key, value in _unpack(note):
            if key in _NOTE_LISTS:
                merged[key].append(_kernel(value) if key == "amdhsa.kernels" else value)
            else:
                merged.setdefault(key, value)
    return merged


def _unpack(note: memoryview) -> Iterator[tuple[str, Any]]:
    """The keys that we use, each with its value or with each item of its list in turn.

    The unpacker keeps the GIL, so it is never given more than a kernel at once.
    """
    cursor = msgpack.Unpacker(max_buffer_size=max(len(note), 1))
    cursor.feed(note)

    def take() -> Any:
        # Unpacking allocates each array at its declared length; skipping proves the lengths first.
        start = cursor.tell()
        cursor.skip()
        item = note[start : cursor.tell()]
        return msgpack.unpackb(item, unicode_errors="surrogateescape", strict_map_key=False)

    for _ in range(cursor.read_map_header()):
        key = take()
        if key in _NOTE_LISTS:
            yield from ((key, take()) for _ in range(cursor.read_array_header()))
        elif key == "amdhsa.target":
            yield key, take()
        else:
            cursor.skip()
    if cursor.tell() != len(note):
        raise damaged("a metadata note goes on after its end")


def _values(record: type[ArgInfo | KernelInfo], entry: Mapping[str, Any]) -> dict[str, Any]:
    """The note's values for a record's plain fields, each checked for its type."""
    values = {name: entry[key] for key, name in _KEYS[record].items() if key in entry}
    for name, value in values.items():
        if name in _LIST_KEYS:
            values[name] = tuple(value)
            valid = all(map(_is_count, value)) and (name == "language_version" or len(value) == 3)
        else:
            valid = _is_text(value) if name in _TEXT_KEYS else _is_count(value)
        if not valid:
            raise damaged(f".{name} is {value!r:.200}")
    return values


def _is_text(value: object) -> bool:
    """Only a printf format may hold bytes that are not UTF-8."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 1 << 32


@lru_cache(maxsize=4096, typed=True)
def _shared_arg(*values: object) -> ArgInfo:
    """A library's kernels have few distinct arguments, so each is checked and kept once."""
    pairs = zip(_KEYS[ArgInfo], values, strict=True)
    return ArgInfo(**_values(ArgInfo, {key: value for key, value in pairs if value is not None}))


def _arg(entry: Mapping[str, Any]) -> ArgInfo:
    try:
        return _shared_arg(*map(entry.get, _KEYS[ArgInfo]))
    except TypeError:  # a value has no hash or is missing, and the full check says which
        return ArgInfo(**_values(ArgInfo, entry))


def _kernel(entry: Mapping[str, Any]) -> KernelInfo:
    args = tuple(map(_arg, entry.get(".args", ())))
    values = _values(KernelInfo, entry)
    if not any(values.get("reqd_workgroup_size", ())):
        values["reqd_workgroup_size"] = None
    kernel = KernelInfo(args=args, **values)
    size, alignment = kernel.kernarg_segment_size, kernel.kernarg_segment_align
    if size > MAX_KERNARG_SIZE or alignment.bit_count() != 1:
        raise damaged(f"{kernel.name} has {size} bytes of arguments, aligned to {alignment}")
    if any(arg.offset + arg.size > size for arg in kernel.explicit_args):
        raise damaged(f"an argument of {kernel.name} lies outside its {size} bytes")
    return kernel


def _instructions(
    elf: Elf, size: int, kernels: list[KernelInfo], symbols: Mapping[str, Symbol]
) -> dict[str, bytes]:
    functions = {
        kernel.name: symbols.get(kernel.symbol.removesuffix(".kd"), Symbol(0, 0))
        for kernel in kernels
    }
    views = {symbol: elf.at(*symbol) or b"" for symbol in functions.values()}
    if sum(map(len, views.values())) > size:
        raise damaged("its kernels overlap")
    bodies = {symbol: bytes(view) for symbol, view in views.items()}
    return {name: bodies[symbol] for name, symbol in functions.items()}


def _descriptor(elf: Elf, kernel: KernelInfo, symbols: Mapping[str, Symbol]) -> Descriptor:
    symbol = symbols.get(kernel.symbol)
    data = elf.at(symbol.address, _DESCRIPTOR.size) if symbol else None
    if data is None:
        raise damaged(f"the descriptor {kernel.symbol!r} is missing")
    group, private, kernarg, settings, properties, preload = _DESCRIPTOR.unpack(data)
    if kernarg > MAX_KERNARG_SIZE:
        raise damaged(f"a descriptor asks for {kernarg} bytes of arguments")
    dynamic_stack, wave32 = bool(properties & _DYNAMIC_STACK), bool(properties & _WAVE32)
    preloaded = preload & 0x7F, preload >> 7
    return Descriptor(group, private, kernarg, dynamic_stack, wave32, *preloaded, settings)
