"""The native thread that runs a device's rings: see `native/cuda/engine.h`."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hsastream.backends.base import Consumer, Fault
from hsastream.backends.cuda.driver import Attribute, Gpu
from hsastream.errors import DeviceLost, DeviceUnavailable
from hsastream.native._cuda import ffi, lib

_REPEAT_GROUPS_PER_UNIT = 8


class Engine:
    """`attach` is for the event loop. Any worker may ask for a pause; they take turns."""

    def __init__(self, gpu: Gpu, idle_stream: Any, repeat_kernels: Sequence[Any]) -> None:
        """The context is current."""
        self._driver = driver = gpu.driver
        self._turn = threading.Lock()
        self._stopped = False
        setup = ffi.new("hs_cuda_setup *", {"context": gpu.context, "repeat": repeat_kernels})
        for name, field in ffi.typeof("hs_cuda_driver").fields:
            setattr(setup.driver, name, ffi.cast(field.type, driver.address(name)))
        units = gpu.attribute(Attribute.MULTIPROCESSOR_COUNT)
        setup.repeat_groups = _REPEAT_GROUPS_PER_UNIT * units
        setup.anchor = driver.get("void *", "cuEventCreate", 0)
        try:
            driver.call("cuEventRecord", setup.anchor, idle_stream)
            driver.call("cuEventSynchronize", setup.anchor)
            setup.anchor_time = time.monotonic()
            self._native = lib.hs_cuda_start(setup)
            if not self._native:
                raise DeviceUnavailable("no thread could be started to launch CUDA kernels")
        except BaseException:
            driver.call("cuEventDestroy_v2", setup.anchor)
            raise

    def attach(self, ring: int, stream: Any) -> Consumer:
        if lane := lib.hs_cuda_attach(self._native, ring, stream):
            return _Lane(self, lane)
        raise DeviceUnavailable("the host has no memory for another CUDA queue")

    def failure(self) -> str:
        """Why the thread has ended."""
        failure = lib.hs_cuda_failed(self._native)
        if not failure.call:
            return "the device was closed while a kernel still ran"
        return self._driver.describe(ffi.string(failure.call).decode(), failure.status)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """*Blocking.* Keeps the device idle for the block, or raises `DeviceLost`.

        Some driver calls wait for every running kernel, and meanwhile lock all other threads out
        of the driver. Waiting here instead lets streams go on beside a long kernel.
        """
        with self._turn:
            if not lib.hs_cuda_pause(self._native) and not self._stopped:
                raise DeviceLost(self.failure())
            try:
                yield
            finally:
                lib.hs_cuda_resume(self._native)

    def stop(self) -> None:
        """*Blocking.* Nothing is in flight, and the context is current."""
        with self._turn:
            lib.hs_cuda_stop(self._native)
            self._stopped = True
            # The rings' counters live in the lanes, and the consumers keep this object alive.
            self._native = ffi.gc(self._native, lib.hs_cuda_destroy)

    def abandon(self) -> None:
        lib.hs_cuda_abandon(self._native)


class _Lane(Consumer):
    def __init__(self, engine: Engine, native: Any) -> None:
        self._engine, self._native = engine, native

    def times(self, position: int) -> tuple[float, float]:
        times = lib.hs_cuda_times(self._native, position)
        return times[0], times[1]

    def fault(self) -> Fault:
        return Fault(self._engine.failure(), fatal=True)

    def restart(self) -> None:
        raise DeviceLost(f"no CUDA context recovers from a fault: {self._engine.failure()}")
