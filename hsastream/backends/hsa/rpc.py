"""What one queue's kernels ask of the host, over every protocol. For the event loop only.

Nothing is allocated until a kernel lists it. A ring runs one packet at a time, so what arrives
while a wave waits is from the position after the last one completed.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from hsastream.amdgpu import hidden
from hsastream.backends.base import Link
from hsastream.backends.hsa.agent import Agent, Allocator
from hsastream.backends.hsa.children import Children
from hsastream.backends.hsa.entry import HsaEntry
from hsastream.backends.hsa.offload import Reduction
from hsastream.backends.hsa.ports import ProgramPorts
from hsastream.backends.hsa.protocols import buffered, hostcall, wire
from hsastream.backends.hsa.protocols.buffered import PrintBuffer
from hsastream.backends.hsa.protocols.heap import Heap
from hsastream.backends.hsa.runtime import reported_as
from hsastream.errors import DeviceUnavailable, OutOfMemory
from hsastream.native._hsa import lib
from hsastream.rpc.requests import Request

_SPARE_BUFFERS = 4
_SILENT_BYTES = 4096


@dataclass
class _Launch:
    """One that may leave something to read or to reset after it has ended."""

    ports: ProgramPorts | None
    reduction: Reduction | None
    buffer: PrintBuffer | None = None
    records: Iterator[Request] | None = None
    parent: tuple[HsaEntry, dict[str, int]] | None = None  # with the pointers for its children


class RpcServer:
    def __init__(self, gpu: Agent, allocator: Allocator, heap: Heap, ring: int, queue: Any) -> None:
        self._gpu, self._allocator, self._heap = gpu, allocator, heap
        self._ring, self._queue = ring, queue
        self._hostcall: hostcall.Hostcall | None = None
        self._children: Children | None = None
        self._stopped = False
        self._silent: PrintBuffer | None = None  # shared by the kernels known never to print
        self._spare: list[PrintBuffer] = []
        self._launches: dict[int, _Launch] = {}  # in order of position
        self._release = ExitStack()

    def connect(self, entry: HsaEntry, position: int) -> Link:
        if position in self._launches:  # the ring had no room for that one
            self._end(position)
        if entry.needs_host_atomics and not self._allocator.host_link.atomics:
            raise DeviceUnavailable(
                f"{entry.info.name} may use printf, assert, malloc or hs_call, which need PCIe "
                "atomics, but this GPU's link to the host has none. Take those out, build with "
                "-mprintf-kind=buffered, or give the GPU a slot that has atomics."
            )
        addresses = {}
        if hidden.HOSTCALL in entry.listed:
            self._hostcall = self._hostcall or self._make_hostcall()
            addresses[hidden.HOSTCALL] = self._hostcall.address
        launch = _Launch(entry.ports, entry.reduction)
        own = {}
        if entry.blocks is not None:
            self._children = self._children or self._make_children()
            own = self._children.hidden_arguments()
            launch.parent = entry, addresses
        if hidden.PRINTF in entry.listed:
            addresses[hidden.PRINTF] = self._lend_buffer(entry, position, launch).address
        if launch.ports:
            launch.ports.begin(self._ring, position)
        if launch.ports or launch.buffer or launch.reduction or launch.parent:
            self._launches[position] = launch
        return entry.link(addresses | own)

    def _make_children(self) -> Children:
        capacity = lib.hs_hsa_ring_capacity(self._ring)
        return Children(self._gpu, self._allocator, self._queue, capacity, self._release)

    def _make_hostcall(self) -> hostcall.Hostcall:
        rocr = self._gpu.rocr
        with ExitStack() as undo, reported_as(OutOfMemory, "cannot make a hostcall buffer"):
            packets = self._gpu.resident_waves()
            address = self._allocator.allocate(hostcall.buffer_bytes(packets), "host")
            undo.callback(self._allocator.free, address)
            doorbell = rocr.create_signal(0)
            undo.callback(rocr.call, "hsa_signal_destroy", doorbell)
            self._release.push(undo.pop_all())
        lib.hs_hsa_queue_listen(self._queue, doorbell)
        return hostcall.Hostcall(address, packets, doorbell, self._heap)

    def _make_buffer(self, size: int) -> PrintBuffer:
        return PrintBuffer(self._allocator.allocate(size, "host"), size)

    def _lend_buffer(self, entry: HsaEntry, position: int, launch: _Launch) -> PrintBuffer:
        if entry.formats is None:
            if self._silent is None:
                self._silent = self._make_buffer(_SILENT_BYTES)
                self._release.callback(self._allocator.free, self._silent.address)
            return self._silent
        buffer = self._spare.pop() if self._spare else self._make_buffer(buffered.BUFFER_BYTES)
        launch.buffer, launch.records = buffer, buffer.read(entry.formats, position)
        return buffer

    def take(self) -> list[Request]:
        batch = wire.Batch()
        # First, so that the counter is read while the packets still hold their kernel.
        if self._hostcall:
            self._hostcall.collect()
        halted = lib.hs_hsa_ring_halted(self._ring)
        running: int = lib.hs_hsa_ring_completed(self._ring) + 1
        for position, launch in list(self._launches.items()):
            if launch.ports:
                launch.ports.serve(self._ring, position, batch if position <= running else None)
            if launch.records and position < running + halted:
                while not batch.full and (request := next(launch.records, None)):
                    batch.add(request)
            if batch.full:
                return batch.requests
            if position < running:
                self._end(position)
        if self._hostcall:
            self._hostcall.serve(running, batch)
        # Last, since all that earlier launches asked must come before the parent's failure.
        if self._children and not self._stopped and (position := self._children.due()):
            parent = self._launches[position].parent
            assert parent
            self._children.advance(position, *parent, batch)
        return batch.requests

    def last_tick(self, position: int) -> int | None:
        """When the last descendant of the launch at this position ended, if it had any."""
        return self._children.last_tick(position) if self._children else None

    def _end(self, position: int, *, trapped: bool = False) -> None:
        launch = self._launches.pop(position)
        if launch.buffer and len(self._spare) < _SPARE_BUFFERS:
            launch.buffer.reset()
            self._spare.append(launch.buffer)
        elif launch.buffer:
            self._allocator.free(launch.buffer.address)
        if launch.ports:
            launch.ports.end(self._ring, position, trapped=trapped)
        if launch.reduction and trapped:  # some teams may have counted themselves in
            launch.reduction.reset()

    def recover(self, position: int) -> None:
        """The launch at `position` trapped, and its waves are gone."""
        if self._hostcall:
            self._hostcall.reset()
        if self._children:
            self._children.reset()
        if position in self._launches:
            self._end(position, trapped=True)

    def stop_rpc(self) -> None:
        """Ends polling and ignores later answers. Frees nothing."""
        self._stopped = True
        if self._hostcall:
            self._hostcall.close()
        for position, launch in self._launches.items():
            if launch.ports:
                launch.ports.end(self._ring, position, trapped=False)

    def release(self) -> None:
        """After `stop_rpc`, once the watcher has stopped and the hardware queue is gone."""
        with self._release:
            for position in list(self._launches):
                self._end(position)
            while self._spare:
                self._allocator.free(self._spare.pop().address)
