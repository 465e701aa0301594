"""An AMD GPU as the other libraries of the process reach it: through the HIP that they loaded."""

import ctypes
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p

from hsastream.abi.packet import Triple
from hsastream.amdgpu.target import Target
from hsastream.backends.base import Limits, Program
from hsastream.backends.direct import VendorDriver
from hsastream.backends.hsa.agent import MOST_ITEMS
from hsastream.backends.hsa.compiler import HiprtcCompiler
from hsastream.backends.hsa.hip_program import HipProgram
from hsastream.backends.hsa.hip_runtime import LIBRARY_NAMES, Attribute, Hip, HipError, handle
from hsastream.backends.hsa.libraries import find_loaded
from hsastream.backends.hsa.runtime import shared_runtime, started
from hsastream.backends.hsa.visibility import visible_gpus
from hsastream.backends.hsa.watcher import heed_loss
from hsastream.compiler.base import Image
from hsastream.compiler.rtc import read_source
from hsastream.errors import (
    ArgumentError,
    DeviceLost,
    DeviceUnavailable,
    Error,
    GeometryError,
    KernelFault,
    OutOfMemory,
)
from hsastream.native._hsa import ffi, lib

_PROPERTIES_BYTES = 1 << 13  # several times any release's hipDeviceProp_t
_NAME_BYTES = 256  # with which that starts
_SPIN_SECONDS = 200e-6
_PAUSE_SHARE, _LAST_PAUSE_SECONDS = 32, 1e-3  # a pause is that share of the time waited so far
_ERRORS: dict[int, type[Error]] = {
    2: OutOfMemory,
    9: GeometryError,
    720: GeometryError,
    # A stream that is destroyed or another device's, or a capture that is spoiled or in the way.
    **dict.fromkeys((1, 101, 400, 709, *range(900, 909)), ArgumentError),
}


def _target(hip: Hip) -> Target:
    """Releases lay the properties out differently, but only one field reads like this."""
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    name = "hipGetDevicePropertiesR0600"
    hip.call(
        name if hasattr(hip.library, name) else "hipGetDeviceProperties", properties, hip.index
    )
    found = re.search(rb"gfx[0-9a-f]{3,}(:\w+[-+])*(?=\0)", properties.raw[_NAME_BYTES:])
    if found is None:
        raise DeviceUnavailable(f"HIP does not name the architecture of its device {hip.index}")
    return Target.parse(found[0].decode())


def _limits(hip: Hip) -> Limits:
    ask = hip.attribute

    def axes(first: int) -> Triple:
        return ask(first), ask(first + 1), ask(first + 2)

    hip.call("hipDeviceTotalMem", byref(memory := c_size_t()), hip.index)
    return Limits(
        block=axes(Attribute.BLOCK),
        groups=axes(Attribute.GRID),
        items=(MOST_ITEMS, MOST_ITEMS, MOST_ITEMS),
        shared_bytes=ask(Attribute.SHARED_BYTES),
        warp_size=ask(Attribute.WARP_SIZE),
        compute_units=ask(Attribute.COMPUTE_UNITS),
        memory_bytes=memory.value,
        cache_bytes=ask(Attribute.CACHE_BYTES),
    )


def _launcher(hip: Hip) -> int:
    calls = ffi.new("hs_hip_calls *")
    for name, field in ffi.typeof("hs_hip_calls").fields:
        setattr(calls, name, ffi.cast(field.type, ctypes.cast(hip.library[name], c_void_p).value))
    if not (address := lib.hs_hip_launcher_create(calls, hip.index)):
        raise OutOfMemory("the host has no memory left")
    return int(address)


class HipDriver(VendorDriver):
    checking_options = ("-DHS_CHECK_WARPS",)

    def __init__(self, hip: Hip) -> None:
        self._hip = hip
        with hip.current():
            self.limits = _limits(hip)
            compiler = HiprtcCompiler(_target(hip))
        compiler.prelude += read_source("backends/hsa/notices.h")
        self.compiler = compiler
        self.launcher = _launcher(hip)

    def _refuse_if_lost(self, what: str) -> None:
        """HIP 6 never hears of a fault that one of our devices has raised, and waits for ever."""
        if not started():
            return
        gpus = visible_gpus(shared_runtime())
        if self._hip.index < len(gpus) and (loss := heed_loss(gpus[self._hip.index])):
            raise DeviceLost(f"cannot {what}: the GPU was lost to {loss}")

    def load(self, image: Image) -> Program:
        self._refuse_if_lost("load a module")
        return HipProgram(self._hip, image.code)

    def error(self, status: int, kernel: str) -> Error:
        kind = _ERRORS.get(status, KernelFault)
        return kind(f"HIP could not launch {kernel}: {self._hip.describe(status)} ({status})")

    @contextmanager
    def _doing(self, what: str, otherwise: type[Error] = DeviceLost) -> Iterator[Hip]:
        try:
            with self._hip.current():
                yield self._hip
        except HipError as error:
            raise _ERRORS.get(error.status, otherwise)(f"cannot {what}: {error}") from None

    def capturing(self, stream: int) -> bool:
        with self._doing("use the library's stream") as hip:
            return hip.capturing(stream)

    def follow(self, stream: int, other: int) -> None:
        with self._doing("order two of HIP's streams") as hip, hip.recorded(other) as event:
            hip.call("hipStreamWaitEvent", handle(stream), event, 0)

    def _poll(self, event: c_void_p, what: str) -> None:
        start = time.monotonic()
        while not self._hip.reached(event):
            pause = (waited := time.monotonic() - start) / _PAUSE_SHARE
            if pause >= _LAST_PAUSE_SECONDS:
                self._refuse_if_lost(what)
            if waited > _SPIN_SECONDS:
                time.sleep(min(pause, _LAST_PAUSE_SECONDS))

    def finish(self, stream: int, kernel: str) -> None:
        with self._doing(what := f"finish {kernel}", KernelFault) as hip:
            try:
                with hip.recorded(stream) as event:
                    self._poll(event, what)
            finally:
                libc = ctypes.CDLL(None)
                libc.fflush(c_void_p.in_dll(libc, "stdout"))  # HIP prints into its buffer


def open_driver(index: int) -> VendorDriver:
    library = find_loaded(LIBRARY_NAMES)
    if library is None:
        raise DeviceUnavailable("the tensor is on an AMD GPU, but the process has not loaded HIP")
    try:
        return HipDriver(Hip(library, index))
    except HipError as error:
        raise DeviceUnavailable(f"cannot use HIP's device {index}: {error}") from None
