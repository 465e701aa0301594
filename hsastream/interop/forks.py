"""Gives a forked child its own copy of the pinned memory that other libraries can see.

Drivers keep pinned pages from a child, where a view that it inherited would crash. So they are
copied just before the fork, and the child moves the copy to their address.
"""

import ctypes
import mmap
import os
import threading
import weakref
from contextlib import suppress
from ctypes import c_int, c_long, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from hsastream.log import logger
from hsastream.native._launch import Allocation

_MOVE_TO_ADDRESS = 1 | 2  # MREMAP_MAYMOVE | MREMAP_FIXED
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

_libc = ctypes.CDLL(None)
_libc.mmap.restype = _libc.mremap.restype = c_void_p
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mremap.argtypes = c_void_p, c_size_t, c_size_t, c_int, c_void_p
_libc.munmap.argtypes = c_void_p, c_size_t
_FAILED = c_void_p(-1).value


class _Copy(NamedTuple):
    address: int
    size: int
    copy: int


_pages: dict[weakref.ref[Allocation], tuple[int, int]] = {}
_fork = threading.local()  # `copies` are those of the fork that this thread is making


def bequeath(allocation: Allocation, start: int, end: int) -> None:
    """Children get these bytes for as long as the allocation lives."""
    pages = start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE
    if end > start:
        _pages[weakref.ref(allocation, _forget)] = pages


def _forget(reference: weakref.ref[Allocation]) -> None:
    with suppress(KeyError):
        del _pages[reference]


def _map(address: int | None, size: int) -> int | None:
    """The address is only a hint, so nothing is replaced."""
    mapped: int = _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE, -1, 0)
    return None if mapped == _FAILED else mapped


def _take_copies() -> None:
    _fork.copies, reached = [], 0
    held = [(reference(), pages) for reference, pages in _pages.copy().items()]
    for first, end in sorted(pages for allocation, pages in held if allocation is not None):
        start, reached = max(first, reached), max(end, reached)  # small buffers share pages
        if (size := end - start) <= 0:
            continue
        if (copy := _map(None, size)) is None:
            logger().warning("not_inherited", bytes=size, reason="no memory to copy a host buffer")
            continue
        ctypes.memmove(copy, start, size)
        _fork.copies.append(_Copy(start, size, copy))


def _drop_copies() -> None:
    for _, size, copy in vars(_fork).pop("copies", ()):
        _libc.munmap(copy, size)


def _shared_with_parent(address: int) -> bool:
    """NVIDIA's driver gives a child the very same pages, so its writes would reach the parent."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        bounds, permissions = line.split()[:2]
        start, end = (int(each, 16) for each in bounds.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"s")
    return False


def _place_copies() -> None:
    for address, size, copy in vars(_fork).pop("copies", ()):
        claimed = _map(address, size)
        if claimed == address or _shared_with_parent(address):
            _libc.mremap(copy, size, size, _MOVE_TO_ADDRESS, address)
        else:
            _libc.munmap(copy, size)  # this driver has given the child a copy already
        if claimed not in (None, address):
            _libc.munmap(claimed, size)
    _pages.clear()  # they are ordinary memory now


os.register_at_fork(before=_take_copies, after_in_parent=_drop_copies, after_in_child=_place_copies)
