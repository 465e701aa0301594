"""Device memory from a stream-ordered pool, and pinned host memory."""

import threading
from contextlib import suppress
from typing import Any

from hsastream.backends.base import Memory
from hsastream.backends.cuda.driver import HOST_MAPPED, DriverError, Gpu, Status
from hsastream.backends.cuda.program import Pause
from hsastream.errors import DeviceLost, OutOfMemory

_PAGE = 4096
_GRANULE = 256  # the driver starts each allocation at a multiple of this


class Allocator:
    """Any thread may call it. `cuMemFree` waits for every kernel, which a pool's free does not.

    The pool's stream never carries work, so waiting for it waits for no kernel.
    """

    def __init__(self, gpu: Gpu, pool: Any, idle_stream: Any, pause: Pause) -> None:
        """The context is current."""
        self._gpu, self._stream, self._pause = gpu, idle_stream, pause
        self._total: int = gpu.driver.get("size_t", "cuDeviceTotalMem_v2", gpu.handle)
        self.exact = False  # whether a buffer must end where the driver's allocation does
        self._pool = pool  # or None
        self._pool_open = threading.Lock()  # keeps `close` from crossing with a free
        self._starts: dict[int, int] = {}  # what the driver gave, by the address that we gave

    def allocate(self, size: int, memory: Memory) -> int:
        advice = "drop some buffers, or ask for less"
        # The driver would take all that there is, from other processes too, before it refused.
        if size > (self._total if memory == "device" else 1 << 62):
            raise OutOfMemory(f"no room for {size:,} bytes of {memory} memory; {advice}")
        try:
            with self._gpu.current():
                return self._allocate(size, memory)
        except DriverError as error:
            if error.status not in (Status.OUT_OF_MEMORY, Status.INVALID_VALUE):
                raise DeviceLost(str(error)) from None
            message = f"no room for {size:,} bytes of {memory} memory: {error}; {advice}"
            raise OutOfMemory(message) from None

    def _allocate(self, size: int, memory: Memory) -> int:
        driver = self._gpu.driver
        pool = self._pool if memory == "device" else None
        # Nobody else uses the pool, so whole pages keep it aligned. The driver packs the rest among
        # other libraries' small allocations.
        padding = 0 if pool else _PAGE
        if self.exact:  # a gap must follow, or an overrun would land in the next allocation
            padding = 0 if size % _GRANULE else _GRANULE // 2
        size += padding
        if pool:
            start = driver.get("uint64_t", "cuMemAllocFromPoolAsync", size, pool, self._stream)
            driver.call("cuStreamSynchronize", self._stream)
        elif memory == "device":
            start = driver.get("uint64_t", "cuMemAlloc_v2", size)
        else:
            start = driver.get("uint64_t", "cuMemHostAlloc", size, HOST_MAPPED)
        address = start + (padding if self.exact or pool else -start % _PAGE)
        self._starts[address] = start
        return int(address)

    def free(self, address: int, memory: Memory) -> None:
        start = self._starts.pop(address, address)
        # A lost context keeps its memory. The rings report the loss.
        with suppress(DeviceLost, DriverError), self._gpu.current() as driver:
            with self._pool_open:
                if memory == "device" and self._pool:
                    driver.call("cuMemFreeAsync", start, self._stream)
                    driver.call("cuStreamSynchronize", self._stream)  # the pool shrinks here
                    return
            with self._pause():
                call = "cuMemFree_v2" if memory == "device" else "cuMemFreeHost"
                driver.call(call, start)

    def close(self) -> None:
        """The pool's stream passes to another device, so later frees do without it."""
        with self._pool_open:
            self._pool = None
