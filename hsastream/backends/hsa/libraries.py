"""Finds ROCm's shared libraries."""

import ctypes
import importlib.util
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hsastream.backends.hsa import hip_runtime
from hsastream.compiler.loader import load_file
from hsastream.errors import DeviceUnavailable
from hsastream.log import logger

_BUNDLERS = ("torch", "_rocm_sdk_core")  # packages whose wheels may hold their own ROCm


def _installed(root: str | None, names: Sequence[str]) -> list[str]:
    paths = (Path(root, lib, name) for lib in ("lib", "lib64") for name in names) if root else ()
    return [str(path) for path in paths if os.path.lexists(path)]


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


def hip_loaded() -> bool:
    return find_loaded(hip_runtime.LIBRARY_NAMES) is not None


def _explained(error: OSError) -> str:
    if re.search(r"version `(GLIBCXX|CXXABI)_", str(error)):
        return f"{error}; name a newer libstdc++.so.6 in LD_PRELOAD"
    return str(error)


def open_library(names: Sequence[str]) -> ctypes.CDLL:
    """The copy that the process has, else PyTorch's, ROCM_PATH's, the loader's or /opt/rocm's.

    Sharing matters: a second ROCr in one process could not use the driver. Raises `OSError` if no
    copy loads, and `DeviceUnavailable` if ROCM_PATH's does not, since the user chose that one.
    """
    if library := find_loaded(names):
        return library
    root = os.environ.get("ROCM_PATH")
    chosen = _installed(root, names)
    failures = []
    for path in (*_bundled(names), *chosen, *names, *_installed("/opt/rocm", names)):
        try:
            library = ctypes.CDLL(path) if path in names else load_file(path)
        except OSError as error:
            if path in chosen:
                raise DeviceUnavailable(
                    f"{path} is in ROCM_PATH, but does not load ({_explained(error)}). Mend that "
                    "installation, or change ROCM_PATH."
                ) from error
            if path not in names or not str(error).startswith(f"{path}: cannot open"):
                failures.append(f"{path}: {_explained(error).removeprefix(f'{path}: ')}")
        else:
            if failures:
                logger().warning("library_passed_over", reason=failures[0], used=path)
            return library
    raise OSError(
        f"{names[0]} could not be loaded from ROCM_PATH ({root or 'not set'}), "
        f"the loader's path or /opt/rocm{f' ({failures[0]})' if failures else ''}"
    )
