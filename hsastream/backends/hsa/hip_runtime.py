"""Calls the HIP runtime of the process, on threads whose HIP state belongs to other libraries."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_void_p
from enum import IntEnum

LIBRARY_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5")
NULL_STREAM = 0  # DLPack's name for it on ROCm

_LEGACY_STREAM = 1
_RELAXED = 2
_NOT_READY, _CAPTURE_IMPLICIT = 600, 906
_UNTIMED = 2


class Attribute(IntEnum):
    COOPERATIVE_LAUNCH = 10
    CACHE_BYTES = 19
    BLOCK = 26  # and the next two
    GRID = 29  # likewise
    COMPUTE_UNITS = 63
    SHARED_BYTES = 74
    WARP_SIZE = 87


class HipError(Exception):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def handle(stream: int) -> c_void_p:
    """Some of HIP 6's functions take `hipStreamLegacy` for an address."""
    return c_void_p(NULL_STREAM if stream == _LEGACY_STREAM else stream)


class Hip:
    """One of HIP's devices. Any thread may call it, and a failure is a `HipError`."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self.library, self.index = library, index
        library.hipGetErrorString.restype = ctypes.c_char_p

    def describe(self, status: int) -> str:
        text: bytes = self.library.hipGetErrorString(status)
        return text.decode(errors="replace")

    def call(self, name: str, *arguments: object, allow: int = 0) -> int:
        """The status, which is 0 or `allow`."""
        status: int = getattr(self.library, name)(*arguments)
        if status:
            self.library.hipGetLastError()  # or the library's next check would find ours
            if status != allow:
                raise HipError(f"{name} failed with {self.describe(status)}", status)
        return status

    def create(self, name: str, *arguments: object) -> c_void_p:
        """Calls a function whose first parameter receives a handle."""
        self.call(name, byref(made := c_void_p()), *arguments)
        return made

    def number(self, name: str, *arguments: object) -> int:
        self.call(name, byref(value := c_int()), *arguments)
        return value.value

    def attribute(self, attribute: int) -> int:
        return self.number("hipDeviceGetAttribute", attribute, self.index)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the device current, in the one capture mode in which a call spoils no capture."""
        with ExitStack() as undo:
            self.call("hipThreadExchangeStreamCaptureMode", mode := byref(c_int(_RELAXED)))
            undo.callback(self.library.hipThreadExchangeStreamCaptureMode, mode)
            if (previous := self.number("hipGetDevice")) != self.index:
                self.call("hipSetDevice", self.index)
                undo.callback(self.library.hipSetDevice, previous)
            yield

    # The rest need `current`.

    def capturing(self, stream: int) -> bool:
        """Also true of the null stream during the capture of a stream that it would wait for."""
        state = c_int()
        asked = handle(stream), byref(state)
        return bool(
            self.call("hipStreamIsCapturing", *asked, allow=_CAPTURE_IMPLICIT) or state.value
        )

    def idle(self, stream: int) -> bool:
        return not self.call("hipStreamQuery", handle(stream), allow=_NOT_READY)

    def reached(self, event: c_void_p) -> bool:
        return not self.call("hipEventQuery", event, allow=_NOT_READY)

    @contextmanager
    def recorded(self, stream: int) -> Iterator[c_void_p]:
        """An event after what the stream has now, which releases that at system scope."""
        event = self.create("hipEventCreateWithFlags", _UNTIMED)
        try:
            self.call("hipEventRecord", event, handle(stream))
            yield event
        finally:
            self.library.hipEventDestroy(event)
