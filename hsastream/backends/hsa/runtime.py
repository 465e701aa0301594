"""The process's one ROCr, with every call checked."""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cffi import FFI

from hsastream.backends.hsa import dumps
from hsastream.backends.hsa.declarations import FUNCTIONS, Hsa
from hsastream.backends.hsa.libraries import open_library
from hsastream.compiler.loader import dlopen_handle
from hsastream.errors import DeviceUnavailable, Error
from hsastream.native import _hsa

LIBRARY_NAMES = ("libhsa-runtime64.so.1", "libhsa-runtime64.so")

_CLOCK_SYNC_SECONDS = 1.0


class HsaError(Error):
    """A ROCr call failed."""

    def __init__(self, call: str, status: int, text: str) -> None:
        super().__init__(f"{call} failed with {text}")
        self.status = status


@contextmanager
def reported_as(kind: type[Error], what: str) -> Iterator[None]:
    try:
        yield
    except HsaError as error:
        raise kind(f"{what}: {error}") from error


def native_address(function: str) -> Any:
    return _hsa.ffi.cast("void *", _hsa.ffi.addressof(_hsa.lib, function))


class Runtime:
    """Any thread may call it. It is never shut down, since memory may outlive every device."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.destroyed_a_queue = False  # see `Allocator._may_fit`
        self.ffi: Any = FFI()
        self.ffi.cdef(FUNCTIONS)
        library = open_library(LIBRARY_NAMES)
        handle: Any = self.ffi.cast("void *", dlopen_handle(library))
        self._lib: Any = self.ffi.dlopen(handle)
        self.native_calls = _hsa.ffi.new("hs_hsa_calls *")
        for name, field in _hsa.ffi.typeof("hs_hsa_calls").fields:
            address = ctypes.cast(library[name], ctypes.c_void_p).value
            setattr(self.native_calls, name, _hsa.ffi.cast(field.type, address))
        first = not self._running()
        with dumps.variable_set():
            self.call("hsa_init")
        try:
            self.revision = self._read_revision()
            told = first and self.revision >= dumps.FIRST_WITH_VARIABLE
            self.may_dump = self.revision > 0 and not told
            self._frequency = self._system_info(Hsa.SYSTEM_INFO_TIMESTAMP_FREQUENCY)
            self._clocks = self._read_clocks()
            handler = native_address("hs_hsa_on_system_event")
            self.call("hsa_amd_register_system_event_handler", handler, self.ffi.NULL)
        except HsaError:
            self.call("hsa_shut_down")
            raise

    def call(self, name: str, *arguments: object) -> None:
        if name == "hsa_queue_destroy":
            self.destroyed_a_queue = True
        self.check(name, getattr(self._lib, name)(*arguments))

    def check(self, name: str, status: int) -> None:
        if status != Hsa.STATUS_SUCCESS:
            raise HsaError(name, status, self.describe(status))

    def describe(self, status: int) -> str:
        text = self.ffi.new("const char **")
        if self._lib.hsa_status_string(status, text) != Hsa.STATUS_SUCCESS:
            return f"status {status:#x}"
        return self.text(text[0]).rstrip(".")

    def text(self, characters: Any) -> str:
        return os.fsdecode(self.ffi.string(characters))

    def get(self, name: str, *arguments: object, ctype: str = "uint64_t") -> int:
        """Calls a function whose last parameter receives an integer."""
        value = self.ffi.new(f"{ctype} *")
        self.call(name, *arguments, value)
        return int(value[0])

    def get_array(self, name: str, *arguments: object, ctype: str) -> Any:
        values = self.ffi.new(ctype)
        self.call(name, *arguments, values)
        return values

    def collect(self, name: str, *arguments: object) -> list[int]:
        """The handles that an iterating function visits, which it does on the calling thread."""
        handles: list[int] = []

        def visit(handle: int, _: object) -> int:
            handles.append(handle)
            return Hsa.STATUS_SUCCESS

        self.call(
            name, *arguments, self.ffi.callback("int(uint64_t, void *)", visit), self.ffi.NULL
        )
        return handles

    def read(self, address: int, size: int) -> bytes:
        """From memory that the host may be unable to reach. Blocking."""
        data = self.ffi.new("char[]", size)
        self.call("hsa_memory_copy", int(self.ffi.cast("uintptr_t", data)), address, size)
        return bytes(self.ffi.buffer(data))

    def write(self, address: int, data: bytes) -> None:
        source = self.ffi.from_buffer(data)
        self.call("hsa_memory_copy", address, int(self.ffi.cast("uintptr_t", source)), len(data))

    def create_signal(self, value: int, *, awaited: bool = True) -> int:
        """Only a signal that the host awaits takes one of the driver's 4096 events."""
        attributes = 0 if awaited else Hsa.AMD_SIGNAL_AMD_GPU_ONLY
        return self.get("hsa_amd_signal_create", value, 0, self.ffi.NULL, attributes)

    def seconds(self, start: int, end: int) -> tuple[float, float]:
        """Two of ROCr's timestamps on the `time.monotonic` scale, from which its clock drifts."""
        if time.monotonic() - self._clocks[1] > _CLOCK_SYNC_SECONDS:
            self._clocks = self._read_clocks()
        ticks, now = self._clocks
        return now + (start - ticks) / self._frequency, now + (end - ticks) / self._frequency

    def nanoseconds(self, ticks: int) -> int:
        return ticks * 10**9 // self._frequency

    def _system_info(self, attribute: Hsa, ctype: str = "uint64_t") -> int:
        return self.get("hsa_system_get_info", attribute, ctype=ctype)

    def _read_revision(self) -> int:
        """Of AMD's extensions: 7 in ROCm 6.4 and 15 in 7.2. Debian's builds all claim to be 1.1."""
        try:
            return self._system_info(Hsa.AMD_SYSTEM_INFO_EXT_VERSION_MINOR, "uint16_t")
        except HsaError:
            return 0

    def _running(self) -> bool:
        """Whether other code has started it."""
        value = self.ffi.new("uint64_t *")
        status: int = self._lib.hsa_system_get_info(Hsa.SYSTEM_INFO_TIMESTAMP_FREQUENCY, value)
        return status != Hsa.STATUS_ERROR_NOT_INITIALIZED

    def _read_clocks(self) -> tuple[int, float]:
        """Both clocks at one moment: the quickest of a few tries, since any may be preempted."""
        tries = [
            (time.monotonic(), self._system_info(Hsa.SYSTEM_INFO_TIMESTAMP), time.monotonic())
            for _ in range(4)
        ]
        before, ticks, after = min(tries, key=lambda reading: reading[2] - reading[0])
        return ticks, (before + after) / 2


_lock = threading.Lock()
_runtime: Runtime | None = None


def started() -> bool:
    return _runtime is not None


def shared_runtime() -> Runtime:
    """Loads and initialises ROCr on first use. Raises `DeviceUnavailable`."""
    global _runtime
    with _lock, reported_as(DeviceUnavailable, "ROCr could not start"):
        try:
            _runtime = _runtime or Runtime()
        except OSError as error:
            raise DeviceUnavailable(
                f"{error}. Install ROCm's runtime, or set ROCM_PATH to its folder."
            ) from error
    if _runtime.pid != os.getpid():
        raise DeviceUnavailable(
            "ROCr was started before this process forked, and does not work in the child. "
            "Start child processes with the spawn method."
        )
    return _runtime
