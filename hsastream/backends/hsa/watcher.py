"""The native side of an open device: its watcher thread, and what it knows of faults."""

import os
from contextlib import ExitStack
from typing import Any

from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.declarations import Hsa, MemoryFault
from hsastream.backends.hsa.driver import DRIVER
from hsastream.backends.hsa.runtime import Runtime
from hsastream.backends.hsa.topology import driver_id
from hsastream.errors import DeviceUnavailable
from hsastream.native._hsa import ffi, lib


def describe_fault(rocr: Runtime, fault: Any) -> str:
    if fault.kind == lib.HS_HSA_MEMORY_FAULT:
        names = (str(reason.name) for reason in MemoryFault(fault.code))
        reasons = ", ".join(names).lower().replace("_", " ") or "no reason given"
        return f"a memory fault in the page at {fault.address:#x} ({reasons})"
    if fault.kind == lib.HS_HSA_HARDWARE_FAULT:
        return "the driver reset the GPU, after a hang or a hardware error"
    if fault.kind == lib.HS_HSA_COPY_REFUSED:
        return f"hsa_amd_memory_async_copy failed with {rocr.describe(fault.code)}"
    if fault.code == Hsa.STATUS_ERROR_EXCEPTION:
        return "a trap or hardware exception in the kernel (HSA_STATUS_ERROR_EXCEPTION)"
    if fault.code == Hsa.STATUS_ERROR_OUT_OF_RESOURCES:
        return "no room for the kernel's scratch memory; drop buffers, or use less stack"
    if fault.code == Hsa.STATUS_ERROR_MEMORY_APERTURE_VIOLATION:
        return (
            "an address outside every aperture: a wild pointer, or a sync of the grid in a kernel "
            "that was not asked for with cooperative=True"
        )
    return rocr.describe(fault.code)


def gpu_loss(gpu: Agent) -> str | None:
    """What lost this GPU to the whole process, if anything has."""
    fault = lib.hs_hsa_loss(gpu.handle)
    return describe_fault(gpu.rocr, fault) if fault.kind else None


def heed_loss(gpu: Agent) -> str | None:
    """As `gpu_loss`, for a caller who will raise it. See `native/hsa/losses.c`."""
    if loss := gpu_loss(gpu):
        lib.hs_hsa_heed_loss(gpu.handle)
    return loss


def _open_driver() -> int:
    """Every descriptor that a process opens shares ROCr's events."""
    try:
        return os.open(DRIVER, os.O_RDWR | os.O_CLOEXEC)
    except OSError as error:
        raise DeviceUnavailable(f"cannot open {DRIVER}: {error.strerror}") from error


class Watcher:
    def __init__(self, gpu: Agent, rings: int) -> None:
        self._gpu = gpu
        self._failure: str | None = None
        with ExitStack() as undo, ExitStack() as running:
            kick = gpu.rocr.create_signal(0)
            undo.callback(gpu.rocr.call, "hsa_signal_destroy", kick)
            driver = _open_driver()
            running.callback(os.close, driver)
            calls = gpu.rocr.native_calls
            names = gpu.handle, driver_id(gpu)
            self.native = lib.hs_hsa_device_create(calls, *names, kick, driver, rings)
            if not self.native:
                raise DeviceUnavailable(f"cannot watch {DRIVER}: {os.strerror(ffi.errno)}")
            undo.callback(lib.hs_hsa_device_destroy, self.native)
            running.callback(lib.hs_hsa_device_stop, self.native)
            self._release, self._stop = undo.pop_all(), running.pop_all()

    def loss(self) -> str | None:
        return gpu_loss(self._gpu) or self._failure

    def lose(self, reason: str) -> None:
        self._failure = reason
        lib.hs_hsa_device_halt(self.native)

    def stop(self) -> None:
        self._stop.close()

    def release(self) -> None:
        """After `stop`, and once the hardware queues are gone."""
        self._release.close()
