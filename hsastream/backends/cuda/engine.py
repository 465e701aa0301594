"""The native thread that runs a device's rings: see `native/cuda/engine.h`."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from hsastream.backends.base import POSITION, Consumer, Entry, Fault, Link
from hsastream.backends.cuda import marks, repeat, sanitizer
from hsastream.backends.cuda.channel import ChannelMemory
from hsastream.backends.cuda.driver import Attribute, Driver, DriverError, Gpu
from hsastream.errors import DeviceLost, DeviceUnavailable
from hsastream.native._cuda import ffi, lib
from hsastream.rpc.mailbox import Mailbox
from hsastream.rpc.requests import Request

_REPEAT_GROUPS_PER_UNIT = 8
_NOT_READY = 600
_LEGACY_STREAM = 1  # DLPack's numbers for the default streams are the driver's handles


def fill_calls(calls: Any, driver: Driver) -> None:
    """Points each field of an `hs_cuda_driver` at the function of that name."""
    for name, field in ffi.typeof("hs_cuda_driver").fields:
        setattr(calls, name, ffi.cast(field.type, driver.address(name)))


class Engine:
    """`attach` is for the event loop. Any worker may ask for a pause; they take turns."""

    def __init__(self, gpu: Gpu, idle_stream: Any, kernels: Mapping[str, Any]) -> None:
        """The context is current. `kernels` has those of `repeat` and `marks`."""
        self.gpu = gpu
        self._driver = driver = gpu.driver
        self._turn = threading.Lock()
        self.stopped = False
        setup = ffi.new("hs_cuda_setup *", {"context": gpu.context})
        *repeats, setup.transfer = (kernels[name] for name in repeat.NAMES)
        setup.repeat = repeats
        setup.mark, setup.placeholder = (kernels[name] for name in marks.NAMES)
        fill_calls(setup.driver, driver)
        units = gpu.attribute(Attribute.MULTIPROCESSOR_COUNT)
        setup.repeat_groups = _REPEAT_GROUPS_PER_UNIT * units
        setup.anchor = driver.get("void *", "cuEventCreate", 0)
        try:
            driver.call("cuEventRecord", setup.anchor, idle_stream)
            driver.call("cuEventSynchronize", setup.anchor)
            setup.anchor_time = time.monotonic()
            self.native = lib.hs_cuda_start(setup)
            if not self.native:
                raise DeviceUnavailable("no thread could be started to launch CUDA kernels")
        except BaseException:
            driver.undo("cuEventDestroy_v2", setup.anchor)
            raise

    def wait_started(self) -> None:
        """*Blocking.* The thread grants a pause only once it has taken the context."""
        if not lib.hs_cuda_pause(self.native):
            raise DeviceUnavailable(f"CUDA cannot be used: {self.failure()}")
        lib.hs_cuda_resume(self.native)

    def build_graphs(self, idle_stream: Any) -> None:
        """*Blocking.* The context is current."""
        lib.hs_cuda_build_graphs(self.native, idle_stream)
        self._driver.call("cuStreamSynchronize", idle_stream)

    def attach(self, ring: int, stream: Any, memory: ChannelMemory, urgent: bool) -> Consumer:
        parts = memory.mark, memory.mailbox.address, urgent
        if channel := lib.hs_cuda_attach(self.native, ring, stream, *parts):
            return _Channel(self, channel, memory.mailbox, int(ffi.cast("uintptr_t", stream)))
        raise DeviceUnavailable("the host has no memory for another CUDA queue")

    def failed(self) -> bool:
        return bool(lib.hs_cuda_failed(self.native).call)

    def failure(self) -> str:
        """Why the thread has ended."""
        failure = lib.hs_cuda_failed(self.native)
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
            if not lib.hs_cuda_pause(self.native) and not self.stopped:
                raise DeviceLost(self.failure())
            try:
                self._settle_sanitizer()
                yield
            finally:
                lib.hs_cuda_resume(self.native)

    def _settle_sanitizer(self) -> None:
        """compute-sanitizer reads what a launch recorded only when the program waits for it."""
        if sanitizer.watching():
            with suppress(DriverError), self.gpu.current() as driver:
                driver.call("cuCtxSynchronize")

    def release(self, replay: Any) -> None:
        """*Blocking.* Destroys the CUDA graph of a replay that is not in flight."""
        if lib.hs_cuda_instantiated(replay):
            # A lost context keeps its graphs. The rings report the loss.
            with suppress(DeviceLost, DriverError), self.pause(), self.gpu.current():
                lib.hs_cuda_release_replay(self.native, replay)

    def stop(self) -> None:
        """*Blocking.* Nothing is in flight, and the context is current."""
        with self._turn:
            if self.stopped:
                return
            self._settle_sanitizer()
            lib.hs_cuda_stop(self.native)
            self.stopped = True
            # The rings' counters live in the channels, and the consumers keep this object alive.
            self.native = ffi.gc(self.native, lib.hs_cuda_destroy)

    def abandon(self) -> None:
        lib.hs_cuda_abandon(self.native)

    def stop_if_idle(self) -> bool:
        """*Blocking.* After `abandon`, with the context current."""
        status = lib.hs_cuda_query(self.native)
        if status not in (0, _NOT_READY):
            raise DeviceLost(self._driver.describe("cuStreamQuery", status))
        if not status:
            self.stop()
        return not status


class _Channel(Consumer):
    def __init__(self, engine: Engine, native: Any, mailbox: Mailbox, stream: int) -> None:
        self._engine, self._native, self._mailbox = engine, native, mailbox
        self.stream = stream

    def times(self, position: int) -> tuple[float, float]:
        times = lib.hs_cuda_times(self._native, position)
        return times[0], times[1]

    def connect(self, entry: Entry, position: int) -> Link:
        start = entry.info.args[-1].offset
        return (start, self._mailbox.address), (start + 8, POSITION)

    def take(self) -> list[Request]:
        return [] if self._engine.stopped else self._mailbox.take(salvage=self._engine.failed())

    def has_room(self) -> bool:
        return bool(lib.hs_cuda_has_room(self._native))

    def hand_over(self, position: int) -> bool:
        return bool(lib.hs_cuda_hand_over(self._native, position))

    def hold_foreign_stream(self, stream: int | None, position: int) -> bool:
        handle = ffi.cast("void *", stream or _LEGACY_STREAM)
        return bool(lib.hs_cuda_hand_back(self._native, handle, position))

    def fault(self) -> Fault:
        uncertain = lib.hs_cuda_uncertain(self._native)
        return Fault(self._engine.failure(), fatal=True, uncertain=uncertain)

    def restart(self) -> None:
        raise DeviceLost(f"no CUDA context recovers from a fault: {self._engine.failure()}")
