"""Waits for another library's HIP work, through the HIP runtime that this library loaded."""

import ctypes
from contextlib import ExitStack
from ctypes import byref

from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.libraries import find_loaded
from hsastream.errors import ArgumentError, DeviceLost

LIBRARY_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5")
NULL_STREAM = 0  # DLPack's name for it on ROCm

_EVENT_BLOCKING_UNTIMED = 0x1 | 0x2


def _call(hip: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := hip[name](*arguments):
        describe = hip["hipGetErrorString"]
        describe.restype = ctypes.c_char_p
        raise DeviceLost(
            f"cannot wait for the work that makes the tensor: {name} failed with "
            f"{describe(status).decode(errors='replace')}"
        )


def _check_same_gpu(hip: ctypes.CDLL, gpu: Agent, index: int) -> None:
    place = ctypes.create_string_buffer(32)  # domain:bus:device.function
    _call(hip, "hipDeviceGetPCIBusId", place, len(place), index)
    # Some hosts give each GPU a domain to itself, and all of them the same bus number.
    ours = [gpu.number(Hsa.AMD_AGENT_INFO_DOMAIN), gpu.number(Hsa.AMD_AGENT_INFO_BDFID) >> 8 & 0xFF]
    if [int(part, 16) for part in place.value.split(b":")[:2]] != ours:
        raise ArgumentError(
            f"the tensor is on HIP's device {index}, which is another GPU than hsa:{index}: set "
            "HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES before either library starts"
        )


def wait_for_null_stream(gpu: Agent, index: int) -> None:
    """Blocking. An event lets the thread sleep, and leaves out the work that comes later."""
    hip = find_loaded(LIBRARY_NAMES)
    if hip is None:
        return  # a process without HIP has no streams
    _check_same_gpu(hip, gpu, index)
    previous, event = ctypes.c_int(), ctypes.c_void_p()
    with ExitStack() as undo:
        _call(hip, "hipGetDevice", byref(previous))
        _call(hip, "hipSetDevice", index)
        undo.callback(hip.hipSetDevice, previous)  # trio lends this thread to others too
        _call(hip, "hipEventCreateWithFlags", byref(event), _EVENT_BLOCKING_UNTIMED)
        undo.callback(hip.hipEventDestroy, event)
        _call(hip, "hipEventRecord", event, None)
        _call(hip, "hipEventSynchronize", event)
