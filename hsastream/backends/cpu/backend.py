"""The open device: its memory, and the native threads that serve its rings."""

import os
import platform
from collections.abc import Sequence
from typing import Any

from hsastream.backends.base import (
    Backend,
    Consumer,
    DeviceInfo,
    Entry,
    Fault,
    Inspection,
    Limits,
    Link,
    Memory,
    Priority,
    Reach,
)
from hsastream.backends.cpu import host
from hsastream.backends.cpu.checking.inspection import HostInspection
from hsastream.backends.cpu.compiler import HostCompiler
from hsastream.backends.cpu.memory import allocate, free
from hsastream.backends.cpu.program import (
    MAX_GROUP,
    SHARED_BYTES,
    WARP_SIZE,
    HostEntry,
    HostProgram,
)
from hsastream.compiler.base import Image
from hsastream.errors import DeviceUnavailable
from hsastream.native._cpu import ffi, lib
from hsastream.rpc.mailbox import Mailbox, mailbox_bytes, senders_bytes
from hsastream.rpc.requests import Request


def hardware_present() -> bool:
    return True


def discover() -> list[DeviceInfo]:
    arch = platform.machine()
    return [DeviceInfo("cpu", 0, host.model().get("model name", f"{arch} processor"), arch)]


def open_backend(info: DeviceInfo, wake_fd: int, queues: int) -> Backend:
    # Each ring carries the descriptor, and gets its thread when it is opened.
    return HostBackend(info)


class HostConsumer(Consumer):
    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._mailbox: Mailbox | None = None
        self._mail_memory: Any = None

    def connect(self, entry: Entry, position: int) -> Link:
        if self._mailbox is None:
            self._mail_memory = ffi.new("uint64_t[]", (mailbox_bytes() + senders_bytes()) // 8)
            address = int(ffi.cast("uintptr_t", self._mail_memory))
            self._mailbox = Mailbox(address, address + mailbox_bytes())
            lib.hs_cpu_set_mailbox(self._queue, address)
        return ()

    def take(self) -> list[Request]:
        return self._mailbox.take() if self._mailbox else []

    def times(self, position: int) -> tuple[float, float]:
        times = lib.hs_cpu_times(self._queue, position)
        return times[0] / 1e9, times[1] / 1e9

    def interrupt(self, first: int, last: int) -> bool:
        lib.hs_cpu_interrupt(self._queue, first, last)
        return True

    def fault(self) -> Fault:
        reason = ffi.string(lib.hs_cpu_fault(self._queue)).decode(errors="replace")
        return Fault(reason, fatal=False, interrupted=lib.hs_cpu_interrupted(self._queue))

    def restart(self) -> None:
        lib.hs_cpu_restart(self._queue)


class HostBackend(Backend):
    unified_memory = True
    worth_polling = False
    waits_on_device = True
    isolates_buffers = False

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.compiler = HostCompiler()
        self.limits = Limits(
            block=(MAX_GROUP, MAX_GROUP, MAX_GROUP),
            groups=(2**32 - 1, 2**16 - 1, 2**16 - 1),  # their product fits 64 bits
            items=(2**32 - 1, 2**32 - 1, 2**32 - 1),
            shared_bytes=SHARED_BYTES,
            warp_size=WARP_SIZE,
            compute_units=host.cores(),
            memory_bytes=host.memory_bytes(),
            cache_bytes=host.cache_bytes(),
        )
        self._device = lib.hs_cpu_open(self.limits.compute_units)
        if not self._device:
            raise DeviceUnavailable(f"cannot open the cpu device: {os.strerror(ffi.errno)}")

    def start_checking(self) -> None:
        self.compiler = HostCompiler(checked=True)

    def inspect(self, entry: Entry, image: bytes, reach: Sequence[Reach]) -> Inspection | None:
        # A binary that was compiled without checking has only the guards.
        if not isinstance(entry, HostEntry) or entry.layout is None:
            return None
        return HostInspection(entry.layout, entry.info, image, reach)

    def allocate(self, size: int, memory: Memory) -> int:
        return allocate(size, self.limits.memory_bytes)

    def free(self, address: int, size: int, memory: Memory) -> None:
        free(address, size)

    def load(self, image: Image) -> HostProgram:
        return HostProgram(image.code)

    def consume(self, ring: int, priority: Priority = Priority.NORMAL) -> Consumer:
        if not self._device:
            raise DeviceUnavailable("the cpu device is closed; open another")
        queue = lib.hs_cpu_consume(self._device, ring, min(priority, Priority.HIGH))
        if not queue:
            raise DeviceUnavailable(
                f"cannot start a queue's thread: {os.strerror(ffi.errno)}; "
                "open the device with fewer queues, or raise the limit on threads"
            )
        return HostConsumer(queue)

    def close(self, *, stuck: bool) -> None:
        if self._device and stuck:
            lib.hs_cpu_stop(self._device)
            lib.hs_cpu_end_kernels(self._device)
        elif self._device:
            device, self._device = self._device, ffi.NULL
            lib.hs_cpu_close(device)

    def has_stopped(self) -> bool:
        return bool(lib.hs_cpu_end_kernels(self._device))
