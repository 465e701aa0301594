"""Finds ROCm's shared libraries."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_RTLD_DI_LINKMAP = 2


def _installed(root: str | None, names: Sequence[str]) -> list[str]:
    paths = (Path(root, lib, name) for lib in ("lib", "lib64") for name in names) if root else ()
    return [str(path) for path in paths if os.access(path, os.F_OK)]


def open_library(names: Sequence[str]) -> ctypes.CDLL:
    """The copy that the process has, else ROCM_PATH's, the loader's or /opt/rocm's.

    Sharing matters: a second ROCr in one process could not use the driver. Raises `OSError`.
    """
    for name in names:
        with suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    root = os.environ.get("ROCM_PATH")
    failures = []
    for path in (*_installed(root, names), *names, *_installed("/opt/rocm", names)):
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
