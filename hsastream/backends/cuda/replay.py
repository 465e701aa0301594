"""A user's graph, as the native thread takes it: see `native/cuda/replay.c`."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import cast

from hsastream.abi.packet import VENDOR_HEADER
from hsastream.backends.base import Replay, Step
from hsastream.backends.cuda.capture import Captures
from hsastream.backends.cuda.driver import DriverError
from hsastream.backends.cuda.engine import Engine
from hsastream.backends.cuda.program import CudaEntry
from hsastream.errors import DeviceLost
from hsastream.native._cuda import ffi, lib

_PACKET = struct.Struct("<HH28xQ12xI8x")  # the header, the format, the replay, its values' size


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
    """Making one calls no driver, unless it has external calls to capture."""

    def __init__(self, engine: Engine, steps: Sequence[Step]) -> None:
        self._engine = engine
        self._captures = Captures(engine.gpu)
        children = [step.call and self._captures.take(step.call) for step in steps]
        self.refused = [i for i, step in enumerate(steps) if step.call and not children[i]]
        edges = direct_edges([step.after for step in steps])
        self._parts = [
            {
                "image": ffi.new("char[]", step.image),
                "after": ffi.new("uint32_t[]", after),
                "edges": len(after),
                "patches": ffi.new("hs_cuda_patch[]", step.patches),
                "patch_count": len(step.patches),
                "pattern": step.pattern[0],
                "period": step.pattern[1],
                "child": child or ffi.NULL,
            }
            for step, after, child in zip(steps, edges, children, strict=True)
        ]
        self._steps = ffi.new("hs_cuda_step[]", self._parts)
        if not (native := lib.hs_cuda_create_replay(self._steps, len(steps))):
            raise MemoryError("no memory for a graph")
        self.native = ffi.gc(native, lib.hs_cuda_destroy_replay)
        self._address = int(ffi.cast("uintptr_t", native))
        self._entries = {cast(CudaEntry, step.entry) for step in steps if step.entry is not None}
        for entry in self._entries:
            entry.replays.add(self)

    def image(self, values: bytes) -> bytes:
        return _PACKET.pack(VENDOR_HEADER, lib.HS_CUDA_REPLAY, self._address, len(values)) + values

    def build(self) -> bool:
        engine, native = self._engine, self._engine.native
        # The rings report a lost context.
        with suppress(DeviceLost, DriverError), engine.pause(), engine.gpu.current():
            return not engine.stopped and bool(lib.hs_cuda_build_replay(native, self.native))
        return False

    def unload(self) -> None:
        self._engine.release(self.native)
        self._captures.close()
        for entry in self._entries:
            entry.replays.discard(self)
