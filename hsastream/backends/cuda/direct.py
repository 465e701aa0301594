"""An NVIDIA GPU for the direct call, in the context and on the streams of other libraries."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from hsastream.backends.base import Program, Rpc
from hsastream.backends.cuda.backend import limits_of
from hsastream.backends.cuda.compiler import DirectCompiler
from hsastream.backends.cuda.driver import Driver, DriverError, Gpu, Status
from hsastream.backends.cuda.engine import fill_calls
from hsastream.backends.cuda.program import CudaProgram
from hsastream.backends.cuda.rpc import RPC_VARIABLE
from hsastream.backends.direct import VendorDriver
from hsastream.compiler.base import Image
from hsastream.errors import DeviceLost, DeviceUnavailable, Error, KernelFault, OutOfMemory
from hsastream.native._cuda import ffi, lib

_EVENT_UNTIMED = 2
_LEGACY_STREAMS = (0, 1)
_FAULTS = (700, 702, 710, *range(714, 720))  # after which the context refuses every call


class CudaDriver(VendorDriver):
    checking_options = ("-lineinfo",)

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, driver = gpu, gpu.driver
        self.limits = limits_of(gpu)
        self.compiler = DirectCompiler(gpu.capability, driver.get("int", "cuDriverGetVersion"))
        calls = ffi.new("hs_cuda_driver *")
        fill_calls(calls, driver)
        self.launcher = lib.hs_cuda_new_launcher(calls, gpu.context)
        if not self.launcher:
            raise MemoryError("no memory for a launcher")

    def load(self, image: Image) -> Program:
        # To reserve local memory would wait for the device, which a capture forbids.
        program = CudaProgram(self._gpu, image.code, nullcontext, reserves=False)
        for entry in program.entries:
            entry.rpc |= Rpc(int(image.probes.get(RPC_VARIABLE + entry.info.name, 0)))
        return program

    def error(self, status: int, kernel: str) -> Error:
        reason = self._gpu.driver.describe("cuLaunchKernel", status)
        message = f"kernel {kernel} could not be launched: {reason}"
        if status in _FAULTS:
            return DeviceLost(
                f"{message}. Earlier work has failed: restart the process, "
                "and set HSASTREAM_CHECK=1 to have each direct call wait for its kernel"
            )
        if status == Status.NOT_INITIALIZED:
            return DeviceUnavailable(
                f"{message}. CUDA does not survive a fork, so start child processes with spawn"
            )
        return (OutOfMemory if status == Status.OUT_OF_MEMORY else Error)(message)

    @contextmanager
    def _current(self) -> Iterator[Driver]:
        try:
            with self._gpu.current() as driver:
                yield driver
        except DriverError as error:
            raise (DeviceLost if error.status in _FAULTS else Error)(str(error)) from None

    def _handle(self, stream: int) -> Any:
        return self._gpu.driver.ffi.cast("void *", stream)

    def capturing(self, stream: int) -> bool:
        if stream in _LEGACY_STREAMS:  # it cannot be, and to ask is an error beside a capture
            return False
        with self._current() as driver:
            status = driver.ffi.new("int *")
            driver.call("cuStreamIsCapturing", self._handle(stream), status)
            return bool(status[0])

    def follow(self, stream: int, other: int) -> None:
        with self._current() as driver:
            event = driver.get("void *", "cuEventCreate", _EVENT_UNTIMED)
            try:
                driver.call("cuEventRecord", event, self._handle(other))
                driver.call("cuStreamWaitEvent", self._handle(stream), event, 0)
            finally:
                driver.undo("cuEventDestroy_v2", event)

    def finish(self, stream: int, kernel: str) -> None:
        try:
            with self._gpu.current() as driver:
                driver.call("cuStreamSynchronize", self._handle(stream))
        except DriverError as error:
            raise KernelFault(f"kernel {kernel}, or work before it, failed: {error}") from None
        finally:
            ctypes.CDLL(None).fflush(None)  # the driver prints through the C library
