"""Finds ROCm's shared libraries."""

import ctypes
import importlib.util
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_RTLD_DI_LINKMAP = 2
_BUNDLERS = ("torch", "_rocm_sdk_core")  # packages whose wheels may hold their own ROCm


def _installed(root: str | None, names: Sequence[str]) -> list[str]:
    paths = (Path(root, lib, name) for lib in ("lib", "lib64") for name in names) if root else ()
    return [str(path) for path in paths if os.access(path, os.F_OK)]


def _bundled(names: Sequence[str]) -> list[str]:
    """In packages that may be imported later, and would then insist on their own copy."""
    paths = []
    for package in _BUNDLERS:
        with suppress(ImportError, ValueError):  # a stand-in in sys.modules has no spec
            spec = importlib.util.find_spec(package)
            for folder in (spec and spec.submodule_search_locations) or ():
                paths += _installed(folder, names)
    return paths


def _mapped(name: str) -> list[str]:
    """The process's files of this library, also with the hash that a wheel may add to its name."""
    stem = re.escape(name.partition(".so")[0])
    with suppress(OSError):
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
        return re.findall(rf" (/.*/{stem}(?:-[0-9a-f]+)?\.so[^/\s]*)$", maps, re.MULTILINE)
    return []


def find_loaded(names: Sequence[str]) -> ctypes.CDLL | None:
    """The copy that the process has, wherever it came from. Loads nothing."""
    for name in (*names, *_mapped(names[0])):
        with suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return None


def open_library(names: Sequence[str]) -> ctypes.CDLL:
    """The copy that the process has, else PyTorch's, ROCM_PATH's, the loader's or /opt/rocm's.

    Sharing matters: a second ROCr in one process could not use the driver. Raises `OSError`.
    """
    if library := find_loaded(names):
        return library
    root = os.environ.get("ROCM_PATH")
    preferred = (*_bundled(names), *_installed(root, names))
    failures = []
    for path in (*preferred, *names, *_installed("/opt/rocm", names)):
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            # Other failures, such as a missing dependency, say more than our summary does.
            if not str(error).startswith(f"{path}: cannot open"):
                failures.append(f" ({error})")
    raise OSError(
        f"{names[0]} could not be loaded from ROCM_PATH ({root or 'not set'}), "
        f"the loader's path or /opt/rocm{''.join(failures[:1])}"
    )


def loaded_path(library: ctypes.CDLL) -> Path:
    """The file behind a library. Its name, unlike a link's, changes with each release."""
    link_map = ctypes.POINTER(ctypes.c_char_p)()
    handle = ctypes.c_void_p(library._handle)
    ctypes.CDLL(None).dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return Path(os.fsdecode(link_map[1])).resolve()  # l_name follows l_addr
