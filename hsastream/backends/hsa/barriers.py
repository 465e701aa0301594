"""The state behind `this_grid().sync()`, which a kernel finds through a hidden argument.

HIP writes a record for each launch. Ours differ only in their count of groups, so the device has a
table with one for each count, and `native/hsa/packets.h` picks from it. A launch that ends leaves
its record fit for the next, and cooperative launches take turns.

They run on the stream's own queue: a trap on ROCr's cooperative queue would abort the process.
"""

import struct
import threading
from functools import cached_property

from hsastream.abi.info import KernelInfo
from hsastream.amdgpu import grids
from hsastream.backends.base import Limits
from hsastream.backends.hsa.agent import Agent, Allocator
from hsastream.backends.hsa.caches import Caches
from hsastream.backends.hsa.declarations import Hsa
from hsastream.errors import GeometryError
from hsastream.native._hsa import lib

# For foreign code in an ordinary launch. Reading through null would lose the GPU to the process,
# whereas an address outside every aperture stops only its queue.
NO_BARRIER = 1 << 60

_RECORD = struct.Struct("<40xI")  # all is zero but the count of groups
_TRAILER = struct.Struct("<QQ")  # as `patch_barrier` reads it


class GridBarriers:
    def __init__(self, gpu: Agent, allocator: Allocator, caches: Caches, limits: Limits) -> None:
        self._gpu, self._allocator, self._caches, self._limits = gpu, allocator, caches, limits
        self._lock = threading.Lock()
        self._table = 0

    @cached_property
    def _units(self) -> grids.Units:
        waves, limits = self._gpu.number(Hsa.AMD_AGENT_INFO_MAX_WAVES_PER_CU), self._limits
        processor = self._gpu.target().processor
        return grids.Units(processor, limits.compute_units, waves, limits.shared_bytes)

    def refusal(self) -> str | None:
        if not grids.needs_gws(processor := self._units.processor):
            return None
        return (
            f"a cooperative launch on {processor} needs the global wave sync (GWS), which "
            "hsastream's queues lack. Use hs.jit, which launches through HIP."
        )

    def resident_groups(self, kernel: KernelInfo, block: int, shared: int) -> int:
        if reason := self.refusal():
            raise GeometryError(reason)
        return grids.resident_groups(self._units, kernel, block, shared)

    def _fresh_table(self) -> bytes:
        counts = range(self._gpu.resident_waves() + 1)
        return b"".join(_RECORD.pack(n).ljust(lib.HS_HSA_BARRIER_BYTES, b"\0") for n in counts)

    def prepare(self) -> None:
        """Makes the table, once. Blocking; any thread."""
        with self._lock:
            if not self._table and not self.refusal():
                self._table = self._allocator.upload(self._fresh_table())

    def appended_to(self, kernarg: bytes, slot: int) -> bytes:
        """A cooperative kernel's block, which ends by saying where the table and its slot are."""
        return kernarg + bytes(-len(kernarg) % _TRAILER.size) + _TRAILER.pack(self._table, slot)

    def reset(self) -> None:
        """The launch whose turn it is has trapped, and some groups may have counted themselves."""
        self._caches.write_back()
        self._gpu.rocr.write(self._table, self._fresh_table())
        self._caches.invalidate()

    def release(self) -> None:
        """No kernel is running."""
        if self._table:
            self._allocator.free(self._table)
            self._table = 0
