"""The device heap behind HIP's malloc and new.

The allocator is in each code object's device library, and its state is one control block a device.
HIP prepares that with a kernel, which zeroes it and hands it a few slabs. Those are optional: the
allocator asks the host for each further slab and large block. So a copy prepares it as well.
"""

import struct
import threading

from hsastream.backends.hsa.agent import Allocator
from hsastream.backends.hsa.protocols.heap import Heap

_CONTROL_BYTES = 128 << 10
_SLAB_BYTES = 2 << 20  # `free` finds a block's slab by rounding its address down to this


def _fresh_control() -> bytes:
    """The block opens with three rows of 16 counters, a cache line each. The third row says how
    many slabs of a kind can be recorded. Older libraries set that on first use; newer ones do not.
    """
    recordable = struct.pack("<I124x", 256) * 16
    return (bytes(2 * len(recordable)) + recordable).ljust(_CONTROL_BYTES, b"\0")


def slab_heap(allocator: Allocator) -> Heap:
    """Aligns each block of a slab or more to a slab, as HIP's and LLVM libc's `free` assume."""
    starts: dict[int, int] = {}  # of the allocations that hold realigned blocks

    def allocate(size: int) -> int:
        address = allocator.allocate(size, "device")
        if size >= _SLAB_BYTES and address % _SLAB_BYTES:  # ROCr promises only whole pages
            allocator.free(address)
            start = allocator.allocate(size + _SLAB_BYTES, "device")
            address = start + -start % _SLAB_BYTES
            starts[address] = start
        return address

    return Heap(allocate, lambda address: allocator.free(starts.pop(address, address)))


class DeviceHeap:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._lock = threading.Lock()
        self._control = 0
        self.blocks = slab_heap(allocator)

    def control(self) -> int:
        """The control block, made on first use. Blocking; any thread."""
        with self._lock:
            if not self._control:
                self._control = self._allocator.upload(_fresh_control())
            return self._control

    def release(self) -> None:
        """No kernel is running."""
        self.blocks.clear()
        if self._control:
            self._allocator.free(self._control)
            self._control = 0
