"""What it takes to run cleanly under NVIDIA's compute-sanitizer.

The tool reports every driver call that fails. The usual way to find a kernel's last parameter, or
that a variable is missing, is to ask until the driver refuses. So here the cubin is read instead.
"""

import io
import os
import struct
from typing import NamedTuple

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

_KERNEL_INFO = ".nv.info."
_RECORD = struct.Struct("<BBH")  # its format, its attribute, and its value or that value's size
_SIZED_FORMAT = 4
_PARAMETER_ATTRIBUTES = (0x17, 0x45)  # the second is for kernels with over 4 KiB of them


def watching() -> bool:
    """Whether compute-sanitizer started this process."""
    return any(name.startswith("NV_SANITIZER_") for name in os.environ)


class Outline(NamedTuple):
    symbols: set[str]
    parameter_counts: dict[str, int]  # by kernel


def outline(cubin: bytes) -> Outline:
    found = Outline(set(), {})
    for section in ELFFile(io.BytesIO(cubin)).iter_sections():
        if isinstance(section, SymbolTableSection):
            found.symbols.update(symbol.name for symbol in section.iter_symbols())
        elif section.name.startswith(_KERNEL_INFO):
            kernel = section.name.removeprefix(_KERNEL_INFO)
            found.parameter_counts[kernel] = _count_parameters(section.data())
    return found


def _count_parameters(records: bytes) -> int:
    count = at = 0
    while at + _RECORD.size <= len(records):
        form, attribute, size = _RECORD.unpack_from(records, at)
        count += attribute in _PARAMETER_ATTRIBUTES
        at += _RECORD.size + (size if form == _SIZED_FORMAT else 0)
    return count
