"""Counts what the GPUs do, and makes the driver fail or run short, in a process on the rig."""

import ctypes
import errno
from ctypes import c_char_p, c_int64, c_uint64
from typing import NamedTuple

_UNLIMITED = (1 << 64) - 1


class Counts(NamedTuple):
    system_acquires: int
    system_releases: int
    interrupts: int


def take_counts() -> Counts:
    """Since the last call, on every queue and copy engine of the process, ROCr's own included."""
    counts = (c_uint64 * len(Counts._fields))()
    ctypes.CDLL(None).vgpu_take_counts(counts)
    return Counts(*counts)


def drained() -> bool:
    """Whether every queue has finished its packets, and raised their interrupts."""
    function = ctypes.CDLL(None).vgpu_drained
    function.restype = ctypes.c_bool
    return function()


def fail_call(nth: int, error: int = errno.ENOMEM) -> None:
    """Fail the `nth` ioctl or open of the device from now, on any thread. 0 calls that off."""
    ctypes.CDLL(None).vgpu_fail_call(c_int64(nth), error)


def failed_call() -> str | None:
    """The name of the call that failed since `fail_call`, if one has."""
    function = ctypes.CDLL(None).vgpu_failed_call
    function.restype = c_char_p
    name = function()
    return name and name.decode()


def limit(*, queues: int = _UNLIMITED, memory: int = _UNLIMITED) -> None:
    """Cap the process's compute queues, and its bytes of host and device memory together.

    ROCr's own count towards both. What exists already is kept.
    """
    ctypes.CDLL(None).vgpu_limit(c_uint64(queues), c_uint64(memory))
