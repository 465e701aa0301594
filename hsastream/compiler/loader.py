"""Asks the dynamic loader what ctypes does not."""

import ctypes
import os
from pathlib import Path

_RTLD_DI_LINKMAP = 2


def load_file(path: str) -> ctypes.CDLL:
    """Lets other threads run meanwhile, as a compiler is slow to load. Raises `OSError`."""
    ctypes.CDLL(None).dlopen(os.fsencode(path), os.RTLD_NOW)
    return ctypes.CDLL(path)


def dlopen_handle(library: ctypes.CDLL) -> int:
    return library._handle  # noqa: SLF001  ctypes documents it as public.


def loaded_path(library: ctypes.CDLL) -> Path:
    """The file behind a library. Its name, unlike a link's, changes with each release."""
    link_map = ctypes.POINTER(ctypes.c_char_p)()
    handle = ctypes.c_void_p(dlopen_handle(library))
    ctypes.CDLL(None).dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return Path(os.fsdecode(link_map[1])).resolve()  # l_name follows l_addr
