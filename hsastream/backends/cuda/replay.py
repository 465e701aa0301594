"""A user's graph, as the native thread takes it: see `native/cuda/replay.c`."""

import struct
from collections.abc import Iterator, Sequence
from typing import cast

from hsastream.abi.packet import VENDOR_HEADER
from hsastream.backends.base import Replay, Step
from hsastream.backends.cuda.engine import Engine
from hsastream.backends.cuda.program import CudaEntry
from hsastream.native._cuda import ffi, lib

_PACKET = struct.Struct("<HH28xQ24x")  # the header, the vendor's format, and the replay


def direct_edges(after: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Without the edges that others imply: the driver is fastest on a plain chain."""
    ancestors: list[int] = []  # of each step, as bits
    for earlier in after:
        reached, direct = 0, []
        for index in sorted(earlier, reverse=True):
            if not reached >> index & 1:
                direct.append(index)
                reached |= ancestors[index] | 1 << index
        ancestors.append(reached)
        yield direct


class CudaReplay(Replay):
    """Making one calls no driver."""

    def __init__(self, engine: Engine, steps: Sequence[Step]) -> None:
        self._engine = engine
        edges = direct_edges([step.after for step in steps])
        self._parts = [
            (ffi.from_buffer(step.image), ffi.new("uint32_t[]", after), len(after))
            for step, after in zip(steps, edges, strict=True)
        ]
        self._steps = ffi.new("hs_cuda_step[]", self._parts)
        if not (native := lib.hs_cuda_create_replay(self._steps, len(steps))):
            raise MemoryError("no memory for a graph")
        self.native = ffi.gc(native, lib.hs_cuda_destroy_replay)
        address = int(ffi.cast("uintptr_t", native))
        self.packet = _PACKET.pack(VENDOR_HEADER, lib.HS_CUDA_REPLAY, address)
        self._entries = {cast(CudaEntry, step.entry) for step in steps}
        for entry in self._entries:
            entry.replays.add(self)

    def unload(self) -> None:
        self._engine.release(self.native)
        for entry in self._entries:
            entry.replays.discard(self)
