"""Runs the kernels that a kernel enqueues, in rounds, on that kernel's own hardware queue.

The parent's position completes only after the last round, so to the core the whole tree is one
launch. `protocols/enqueue.py` decides what runs, and `native/hsa/children.c` holds the queue.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from hsastream.abi.packet import Geometry, Quantity
from hsastream.amdgpu import hidden
from hsastream.amdgpu.code_object import CodeObject
from hsastream.backends.hsa.agent import Agent, Allocator, limits
from hsastream.backends.hsa.entry import HsaEntry
from hsastream.backends.hsa.executable import Executable
from hsastream.backends.hsa.protocols import enqueue, wire
from hsastream.backends.hsa.protocols.enqueue import (
    Command,
    DeviceQueue,
    Dispatch,
    EnqueueError,
    Tree,
)
from hsastream.backends.hsa.runtime import HsaError, reported_as
from hsastream.errors import LoadError, OutOfMemory
from hsastream.native._hsa import ffi, lib
from hsastream.rpc.requests import Abort

_HANDLE = struct.Struct("<QII")  # a kernel object, and its private and shared bytes
_PACKET = struct.Struct("<2xH3H2x3IIIQQ8xQ")  # without its header


def prepare(
    gpu: Agent, code: CodeObject, executable: Executable, entries: list[HsaEntry]
) -> list[HsaEntry]:
    """Fills in the blocks' handles, and tells each parent its blocks. Returns the other kernels."""
    blocks = {name: entry for entry in entries if (name := entry.info.device_enqueue_symbol)}
    for name, block in blocks.items():
        if (handle := executable.variable(name)) is None:
            raise LoadError(f"ROCr cannot find {name}, by which the code object enqueues a block")
        gpu.rocr.write(handle[0], _HANDLE.pack(block.kernel_object, block.stack, block.static_lds))

    kernels = [entry for entry in entries if not entry.info.device_enqueue_symbol]
    for entry in kernels:
        # Nothing says which blocks a kernel enqueues, and markers and user events need none.
        listed = hidden.slot(entry.info, hidden.DEFAULT_QUEUE) is not None
        if listed and (blocks or hidden.may_use_events(code, entry.info)):
            entry.adopt(blocks.values())
    return kernels


class Children:
    """One ring's device queue. `undo` releases it."""

    def __init__(
        self, gpu: Agent, allocator: Allocator, queue: Any, capacity: int, undo: ExitStack
    ) -> None:
        self._rocr, self._queue, self._capacity = gpu.rocr, queue, capacity
        self._most_groups = limits(gpu, allocator.pools["device"]).groups
        with ExitStack() as made, reported_as(OutOfMemory, "cannot make a device queue"):
            address = allocator.allocate_cached(enqueue.QUEUE_BYTES)
            made.callback(allocator.free, address)
            signals = []
            for index in range(1 + enqueue.ROUND):
                signals.append(self._rocr.create_signal(0, awaited=not index))
                made.callback(self._rocr.call, "hsa_signal_destroy", signals[-1])
            undo.push(made.pop_all())
        self._signals = signals[1:]  # for the timestamps of a round's children
        self._memory = DeviceQueue(wire.view(address, enqueue.QUEUE_BYTES), address)
        self._rounds: Iterator[list[Command]] | None = None
        self._advancing = 0  # the position whose next round is being made
        self._running: list[Command] = []
        self._ends: dict[int, tuple[int, int]] = {}  # by slot of the ring: a position and a tick
        lib.hs_hsa_children_attach(queue, signals[0])

    def hidden_arguments(self) -> dict[str, int]:
        """A parent's, by kind."""
        memory = self._memory
        return {hidden.DEFAULT_QUEUE: memory.address, hidden.COMPLETION_ACTION: memory.root}

    def due(self) -> int:
        """The position of the parent whose round has ended, or 0."""
        return int(lib.hs_hsa_children_due(self._queue))

    def advance(
        self, position: int, parent: HsaEntry, shared: Mapping[str, int], batch: wire.Batch
    ) -> None:
        """Starts the round that is due, or ends the launch. Its children get `shared`, by kind."""
        interrupted, self._advancing = self._advancing == position, position
        try:
            if interrupted:  # as by Ctrl-C, so children may have been lost
                raise EnqueueError("the host was interrupted while it scheduled its children")
            self._read_times(position)
            self._rounds = self._rounds or Tree(self._memory, self._capture).rounds()
            if (children := next(self._rounds, None)) is not None:
                dispatches = (child.dispatch for child in children if child.dispatch)
                packets = b"".join(self._packet(parent, each, shared) for each in dispatches)
                self._running = children
                lib.hs_hsa_children_run(self._queue, packets, self._signals, len(children))
                self._advancing = 0
                return
        except (EnqueueError, HsaError) as error:
            batch.add(Abort(position, str(error)))
        self.reset()
        lib.hs_hsa_children_finish(self._queue)

    def reset(self) -> None:
        """None of the tree's kernels is running."""
        self._rounds, self._running = None, []
        self._memory.reset()

    def last_tick(self, position: int) -> int | None:
        """When the last descendant of the launch at this position ended, if it had any."""
        owner, tick = self._ends.get(position % self._capacity, (0, 0))
        return tick if owner == position else None

    def _read_times(self, position: int) -> None:
        ticks = ffi.new("uint64_t[2]")
        for child, signal in zip(self._running, self._signals, strict=False):
            status = lib.hs_hsa_children_ticks(self._queue, signal, ticks)
            self._rocr.check("hsa_amd_profiling_get_dispatch_time", status)
            child.times = self._rocr.nanoseconds(ticks[0]), self._rocr.nanoseconds(ticks[1])
            self._ends[position % self._capacity] = position, ticks[1]

    def _capture(self, address: int, data: bytes) -> None:
        # ROCr would take any other address for the host's, and write there itself.
        if not lib.hs_hsa_children_reach(self._queue, address, len(data)):
            raise EnqueueError(
                f"it gave capture_event_profiling_info {address:#x}, which is not the GPU's memory"
            )
        self._rocr.write(address, data)
        lib.hs_hsa_children_acquire(self._queue)

    def _packet(self, parent: HsaEntry, dispatch: Dispatch, shared: Mapping[str, int]) -> bytes:
        """Also writes the hidden arguments that the device libraries leave out, or merely copy."""
        if (block := (parent.blocks or {}).get(dispatch.kernel_object)) is None:
            raise EnqueueError(f"it enqueued {dispatch.kernel_object:#x}, which is not a block")
        geometry = dispatch.geometry
        if fault := self._fault(block, geometry):
            raise EnqueueError(f"it enqueued {block.info.name} {fault}")
        arguments = wire.view(dispatch.arguments, enqueue.ARGUMENT_BYTES)
        values = {**shared, hidden.HEAP: block.heap, hidden.MULTIGRID: 0}
        for offset, value in block.link(values):
            struct.pack_into("<Q", arguments, offset, value)
        for field in hidden.geometry_fields(block.info):
            if field.quantity == Quantity.SHARED:
                struct.pack_into("<I", arguments, field.offset, geometry.shared - block.static_lds)
        sizes = geometry.dimensions, *geometry.block, *geometry.items, block.stack, geometry.shared
        return _PACKET.pack(*sizes, block.kernel_object, dispatch.arguments, block.patches)

    def _fault(self, block: HsaEntry, geometry: Geometry) -> str | None:
        """The device libraries check little of a range, and the GPU nothing."""
        info, items, group = block.info, geometry.items, geometry.block
        if not 0 < math.prod(group) <= info.max_flat_workgroup_size:
            return f"with groups of {group}"
        if any(map(int.__gt__, geometry.groups, self._most_groups)):
            return f"with {geometry.groups} groups, but the most is {self._most_groups}"
        if info.uniform_work_group_size and any(map(int.__mod__, items, group)):
            return f"with {items} work-items in groups of {group}, but it takes no partial group"
        if geometry.shared < block.static_lds:
            return f"with {geometry.shared} bytes of local memory, but it has {block.static_lds}"
        if info.kernarg_segment_size > enqueue.ARGUMENT_BYTES:
            return f"with over {enqueue.ARGUMENT_BYTES} bytes of arguments"
        return None
