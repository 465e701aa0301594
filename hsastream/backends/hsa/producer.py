"""HIP's streams, on which other libraries work, through the HIP runtime that they loaded."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref

from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.libraries import find_loaded, open_library
from hsastream.errors import ArgumentError, DeviceLost, DeviceUnavailable

LIBRARY_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5")
NULL_STREAM = 0  # DLPack's name for it on ROCm

_EVENT_BLOCKING_UNTIMED = 0x1 | 0x2
_STREAM_NON_BLOCKING = 1


def _call(hip: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := hip[name](*arguments):
        describe = hip["hipGetErrorString"]
        describe.restype = ctypes.c_char_p
        raise DeviceLost(
            f"cannot order work with HIP's: {name} failed with "
            f"{describe(status).decode(errors='replace')}"
        )


def _check_same_gpu(hip: ctypes.CDLL, gpu: Agent, index: int) -> None:
    place = ctypes.create_string_buffer(32)  # domain:bus:device.function
    _call(hip, "hipDeviceGetPCIBusId", place, len(place), index)
    # Some hosts give each GPU a domain to itself, and all of them the same bus number.
    ours = [gpu.number(Hsa.AMD_AGENT_INFO_DOMAIN), gpu.number(Hsa.AMD_AGENT_INFO_BDFID) >> 8 & 0xFF]
    if [int(part, 16) for part in place.value.split(b":")[:2]] != ours:
        raise ArgumentError(
            f"HIP's device {index} is another GPU than hsa:{index}: set "
            "HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES before either library starts"
        )


class HipStreams:
    """Every method blocks."""

    def __init__(self, gpu: Agent, index: int) -> None:
        self._gpu, self._index = gpu, index
        self._made: list[tuple[ctypes.CDLL, ctypes.c_void_p]] = []

    @contextmanager
    def _current(self, hip: ctypes.CDLL) -> Iterator[ExitStack]:
        _check_same_gpu(hip, self._gpu, self._index)
        previous = ctypes.c_int()
        with ExitStack() as undo:
            _call(hip, "hipGetDevice", byref(previous))
            _call(hip, "hipSetDevice", self._index)
            undo.callback(hip.hipSetDevice, previous)  # trio lends this thread to others too
            yield undo

    def create(self) -> int:
        stream = ctypes.c_void_p()
        try:
            hip = find_loaded(LIBRARY_NAMES) or open_library(LIBRARY_NAMES)
            with self._current(hip):
                _call(hip, "hipStreamCreateWithFlags", byref(stream), _STREAM_NON_BLOCKING)
        except (OSError, ArgumentError, DeviceLost) as error:
            raise DeviceUnavailable(f"an external call needs a HIP stream: {error}") from None
        self._made.append((hip, stream))
        return stream.value or NULL_STREAM

    def wait(self, stream: int) -> None:
        """An event lets the thread sleep, and leaves out the work that comes later."""
        hip = find_loaded(LIBRARY_NAMES)
        if hip is None:
            return  # a process without HIP has no streams
        with self._current(hip) as undo:
            event = ctypes.c_void_p()
            _call(hip, "hipEventCreateWithFlags", byref(event), _EVENT_BLOCKING_UNTIMED)
            undo.callback(hip.hipEventDestroy, event)
            _call(hip, "hipEventRecord", event, ctypes.c_void_p(stream))
            _call(hip, "hipEventSynchronize", event)

    def release(self) -> None:
        while self._made:
            hip, stream = self._made.pop()
            hip.hipStreamDestroy(stream)
