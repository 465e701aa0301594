"""Mappings with a guard on each side, so that an overrun faults before it reaches other memory."""

import mmap
import os
import resource
from pathlib import Path

from hsastream.errors import OutOfMemory
from hsastream.native._cpu import ffi, lib

_WIDEST_GUARD = 16 << 20  # wide, because other threads start well past the end at once
_NARROWEST_GUARD = 4 * mmap.PAGESIZE
_GUARDS_SHARE = 16  # of a limited address space, all guards together widen into one part in this
_GUARD_SHARE = 16  # and each takes one part in this of what is left of that
_ADVICE = "drop some buffers or use smaller ones"

_guards: dict[int, int] = {}  # the width of each mapping's, by its address


def _room() -> int | None:
    """How much more the process may map, if there is a limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    try:
        pages = int(Path("/proc/self/statm").read_bytes().split()[0])
    except OSError:
        pages = 0
    return max(limit - pages * mmap.PAGESIZE, 0)


def _guard_for(size: int, room: int | None) -> int:
    if room is None:
        return _WIDEST_GUARD
    held = 2 * sum(_guards.copy().values())
    width = ((room - size + held) // _GUARDS_SHARE - held) // _GUARD_SHARE
    return max(_NARROWEST_GUARD, min(width - width % mmap.PAGESIZE, _WIDEST_GUARD))


def allocate(size: int, host_bytes: int) -> int:
    """Any thread may call it."""
    # Linux may promise more than it has, and kill the process when that is touched.
    if size > host_bytes:
        raise OutOfMemory(
            f"cannot allocate {size:,} bytes on a host with {host_bytes:,}; {_ADVICE}"
        )
    room = _room()
    guard = _guard_for(size, room)
    if address := int(lib.hs_cpu_allocate(size, guard)):
        _guards[address] = guard
        return address
    if room is not None and size + 2 * guard > room:
        raise OutOfMemory(
            f"cannot allocate {size:,} bytes and their guards with {room:,} left under the limit "
            f"on address space; raise `ulimit -v`, or {_ADVICE}"
        )
    raise OutOfMemory(
        f"cannot allocate {size:,} bytes: the system refused to map them "
        f"({os.strerror(ffi.errno)}); {_ADVICE}"
    )


def free(address: int, size: int) -> None:
    lib.hs_cpu_free(address, size, _guards.pop(address))
