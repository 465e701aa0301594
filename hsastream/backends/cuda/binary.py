"""Tells cubin, fatbin and PTX apart. The driver takes no length, so it must not see a cut file."""

import io
import re
import struct
from typing import Literal

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from hsastream.errors import LoadError

Format = Literal["cubin", "fatbin", "ptx"]

FATBIN_HEADER = struct.Struct("<4s2xHQ")
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_AMD_BUNDLES = (b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")
_PARAMETER_BANK = ".nv.constant0."  # every kernel has such a section, and nothing else does
VARIABLE_SECTIONS = (".nv.global", ".nv.constant3")  # a __constant__ may hold a pointer
# Literals, the maths library's tables, and what `rpc` adds.
NOT_VARIABLES = ("$str", "$hs_str", "__unnamed_", "__cudart_", "__const_$", "hs_rpc$", ".nv.")
_PTX_VARIABLE = re.compile(rb"^(?:\.\w+ )?\.(?:global|const) .*?\.[bfsu]\d+ ([\w$]+)", re.MULTILINE)
_EXPECTED = "expected a cubin, a fatbin or PTX for this NVIDIA GPU"
_ADVICE = "build one with nvcc -cubin, -fatbin or -ptx, or give the source to device.compile"


def identify(code: bytes) -> Format:
    if code.startswith(b"\x7fELF"):
        _cubin_sections(code)
        return "cubin"
    if code.startswith(_FATBIN_MAGIC) and len(code) >= FATBIN_HEADER.size:
        _, header_size, body_size = FATBIN_HEADER.unpack_from(code)
        if header_size + body_size > len(code):
            raise _refusal(f"a fatbin cut to {len(code)} of its {header_size + body_size} bytes")
        return "fatbin"
    if code.startswith(_AMD_BUNDLES):
        raise _refusal("a bundle of AMDGPU code objects")
    if re.search(rb"^[ \t]*\.version\s+\d+\.\d+", ptx_text(code), re.MULTILINE):
        return "ptx"
    raise _refusal(f"{len(code)} bytes that start with {code[:8]!r}")


def ptx_text(code: bytes) -> bytes:
    """Without a byte order mark or a terminator."""
    return code.removeprefix(b"\xef\xbb\xbf").partition(b"\0")[0]


def kernel_names(code: bytes) -> list[str]:
    """Of a cubin, or of PTX as a compiler writes it."""
    if identify(code) == "ptx":
        entries = re.findall(rb"^(?:\.\w+ )?\.entry ([\w$]+)", code, re.MULTILINE)
        return [name.decode() for name in entries]
    banks = (name for name in _cubin_sections(code) if name.startswith(_PARAMETER_BANK))
    return [name.removeprefix(_PARAMETER_BANK) for name in banks]


def variable_names(code: bytes) -> list[str]:
    """Of a cubin, or of PTX as a compiler writes it."""
    if identify(code) == "ptx":
        names = [name.decode() for name in _PTX_VARIABLE.findall(code)]
        return [name for name in names if not name.startswith(NOT_VARIABLES)]
    return _cubin_variables(code)


def has_variables(cubin: bytes) -> bool:
    """Whether its kernels can share anything but their arguments."""
    return bool(_cubin_variables(cubin))


def _cubin_variables(cubin: bytes) -> list[str]:
    sections = list(ELFFile(io.BytesIO(cubin)).iter_sections())
    homes = {i for i, each in enumerate(sections) if each.name.startswith(VARIABLE_SECTIONS)}
    tables = (each for each in sections if homes and isinstance(each, SymbolTableSection))
    return [
        symbol.name
        for table in tables
        for symbol in table.iter_symbols()
        if symbol["st_shndx"] in homes and symbol.name and not symbol.name.startswith(NOT_VARIABLES)
    ]


def _cubin_sections(code: bytes) -> list[str]:
    try:
        elf = ELFFile(io.BytesIO(code))
        if elf["e_machine"] == "EM_AMDGPU":
            raise _refusal("an AMDGPU code object")
        if elf["e_machine"] != "EM_CUDA":
            raise _refusal(f"an ELF file for {elf['e_machine']}")
        sections = list(elf.iter_sections())
    except (ELFError, OverflowError, ValueError) as error:
        raise _refusal(f"a damaged ELF file ({error})") from None
    ends = [elf["e_phoff"] + elf["e_phnum"] * elf["e_phentsize"]]
    ends += [s["sh_offset"] + s["sh_size"] for s in sections if s["sh_type"] == "SHT_PROGBITS"]
    if max(ends) > len(code):
        raise _refusal(f"a cubin cut to {len(code)} of its {max(ends)} bytes")
    return [section.name for section in sections]


def _refusal(given: str) -> LoadError:
    return LoadError(f"{_EXPECTED}, but got {given}; {_ADVICE}")
