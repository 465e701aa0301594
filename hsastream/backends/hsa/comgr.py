"""comgr, the compiler behind hiprtc.

hiprtc opens it by a versioned name at its first use. It crashes if that fails, and also when asked
for a processor that comgr does not know.
"""

import ctypes
import os
import re
from functools import cache
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from hsastream.amdgpu.target import Target
from hsastream.backends.hsa.libraries import open_library
from hsastream.compiler.loader import load_file

_PLAIN_NAME = "libamd_comgr.so"  # a PyTorch wheel has no other, so hiprtc cannot find it there


def _run_path(library: Path) -> list[Path]:
    """The folders that a library names for those that it opens."""
    with library.open("rb") as file:
        tables = (
            part for part in ELFFile(file).iter_segments() if isinstance(part, DynamicSegment)
        )
        tags = [vars(tag) for table in tables for tag in table.iter_tags()]
    text = ":".join(tag[key] for tag in tags for key in ("rpath", "runpath") if key in tag)
    text = re.sub(r"\$\{?ORIGIN\}?", lambda _: str(library.parent), text)
    return [Path(folder) for folder in text.split(":") if folder]


@cache
def load_comgr(hiprtc: Path) -> ctypes.CDLL:
    """The copy that this hiprtc will then use. Raises `OSError` or `DeviceUnavailable`."""
    wanted = re.search(rb"libamd_comgr\.so\.\d+", hiprtc.read_bytes())
    name = wanted[0].decode() if wanted else _PLAIN_NAME
    if library := _loaded(name):
        return library
    beside = (hiprtc.with_name(name), hiprtc.with_name(_PLAIN_NAME))
    for path in (*beside, *(folder / name for folder in _run_path(hiprtc))):
        if os.access(path, os.F_OK):
            load_file(str(path))
            if library := _loaded(name):  # under the plain name, it may be another release
                return library
    return open_library([name])


def _loaded(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None


def known_processors(comgr: ctypes.CDLL) -> set[str]:
    count, name = ctypes.c_size_t(), ctypes.c_char_p()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    processors = set()
    for index in range(count.value):
        comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        processors.add(Target.parse(os.fsdecode(name.value or b"")).processor)
    return processors
