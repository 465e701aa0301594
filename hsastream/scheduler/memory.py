"""Pooled memory. A block returns to the pool when nothing refers to it, work in flight included."""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import trio

from hsastream.backends.base import Backend, Memory
from hsastream.errors import OutOfMemory
from hsastream.scheduler.ordering import UNTRACKED, Hazards, History, Segment
from hsastream.scheduler.work import Work

if TYPE_CHECKING:
    from hsastream.scheduler.lane import Lane

_SMALLEST = 256
_SHARED_REGION = 1 << 20  # blocks up to a quarter of this are cut from regions of this size
_GRANULE = 64 << 10
_MOST_CACHED = 1 << 30


class Region:
    """One allocation from the backend."""

    def __init__(self, backend: Backend, size: int, memory: Memory) -> None:
        self.size, self.memory = size, memory
        self.address = backend.allocate(size, memory)


class Block(NamedTuple):
    region: Region
    address: int
    size: int


class Allocation:
    """The bytes behind a buffer and its slices. `owner` is whatever keeps them valid."""

    __slots__ = (
        "__weakref__",
        "address",
        "exported",
        "history",
        "memory",
        "origin",
        "owner",
        "read_only",
        "size",
    )

    def __init__(self, address: int, size: int, memory: Memory, owner: object) -> None:
        self.address, self.memory, self.owner = address, memory, owner
        self.size, self.read_only = size, False
        self.history, self.origin = History(size), address  # the history counts from `origin`
        self.exported = False  # another library may still see it after the device closes


class Span:
    """A range of an allocation, as work reads or writes it."""

    __slots__ = ("_address", "_allocation", "_ordered", "_segment", "nbytes")

    def __init__(self, allocation: Allocation, address: int, nbytes: int, ordered: bool) -> None:
        self._allocation, self._address, self.nbytes = allocation, address, nbytes
        self._ordered = ordered
        self._segment = UNTRACKED

    def _pending(self) -> list[Work]:
        start = self._address - self._allocation.origin
        return self._allocation.history.pending(start, start + self.nbytes)

    def _track(self, lane: Lane, work: Work, hazards: Hazards, *, writes: bool) -> None:
        if self._ordered and self.nbytes:
            history, start = self._allocation.history, self._address - self._allocation.origin
            history.compact()
            track = history.write if writes else history.read
            self._segment = track(start, start + self.nbytes, lane, work, hazards)

    def _find_segment(self) -> bool:
        if self._ordered and self.nbytes:
            start = self._address - self._allocation.origin
            self._allocation.history.compact()
            self._segment = self._allocation.history.find(start, start + self.nbytes)
        else:  # a segment that nobody consults keeps launches on the fast path
            self._segment = Segment()
        return self._segment.exact


def _size_class(size: int) -> int:
    """Powers of two while small, then eight steps to each doubling."""
    power = 1 << (max(size, _SMALLEST) - 1).bit_length()
    if power <= _SHARED_REGION // 4:
        return power
    step = max(power // 16, _GRANULE)
    return -(-size // step) * step


class MemoryPool:
    def __init__(self, backend: Backend, on_large_drop: Callable[[], object]) -> None:
        self._backend = backend
        self._on_large_drop = on_large_drop  # called on any thread
        self._most_cached = min(_MOST_CACHED, backend.limits.memory_bytes // 8)
        self._regions: set[Region] = set()
        self._free: defaultdict[tuple[Memory, int], list[Block]] = defaultdict(list)
        self._live: dict[weakref.ref[Allocation], Block] = {}
        self._dropped: deque[weakref.ref[Allocation]] = deque()  # the collector appends, anywhere
        self.reserved = self.used = 0

    def collect(self) -> None:
        while self._dropped:
            block = self._live.pop(self._dropped.popleft())
            self.used -= block.size
            self._free[block.region.memory, block.size].append(block)

    def take(self, size: int, memory: Memory) -> Allocation | None:
        """An allocation from the cache, if there is one."""
        self.collect()
        blocks = self._free.get((memory, _size_class(size)))
        if not blocks:
            return None
        block = blocks.pop()
        allocation = Allocation(block.address, size, memory, block.region)
        large = block.size > _SHARED_REGION
        dropped = self._drop_large if large else self._dropped.append
        self._live[weakref.ref(allocation, dropped)] = block
        self.used += block.size
        return allocation

    def _drop_large(self, reference: weakref.ref[Allocation]) -> None:
        self._dropped.append(reference)
        self._on_large_drop()

    def new_region(self, size: int, memory: Memory) -> Region:
        """Any thread. A region for `add`, from which a block of this size can be taken."""
        size = _size_class(size)
        if memory == "device" and size > self._backend.limits.memory_bytes:
            raise OutOfMemory(
                f"asked for {size} bytes, but the device has {self._backend.limits.memory_bytes}"
            )
        shared = size <= _SHARED_REGION // 4
        return Region(self._backend, _SHARED_REGION if shared else size, memory)

    def add(self, region: Region, size: int) -> None:
        size = _size_class(size)
        self._regions.add(region)
        self.reserved += region.size
        starts = range(region.address + region.size - size, region.address - 1, -size)
        self._free[region.memory, size].extend(Block(region, start, size) for start in starts)

    def over_budget(self) -> bool:
        self.collect()
        return self.reserved - self.used > self._most_cached

    def evict(self, *, everything: bool, spare: Memory | None = None) -> list[Region]:
        """Takes unused regions out of the cache, largest first, for the caller to `free`."""
        self.collect()
        evicted = []
        for (memory, size), blocks in sorted(self._free.items(), key=lambda item: -item[0][1]):
            whole_regions = size > _SHARED_REGION // 4 and memory != spare
            while blocks and whole_regions and (everything or self.over_budget()):
                evicted.append(blocks.pop().region)
                self._regions.remove(evicted[-1])
                self.reserved -= size
        return evicted

    def free(self, regions: list[Region]) -> None:
        """Blocking."""
        for region in regions:
            self._backend.free(region.address, region.size, region.memory)

    def close(self) -> None:
        """Blocking. Memory that another library can still see is freed when it lets go."""
        live = [(reference(), block) for reference, block in self._live.items()]
        lent = {block.region for allocation, block in live if allocation and allocation.exported}
        self.free(list(self._regions - lent))
        for region in lent:
            where = (region.address, region.size, region.memory)
            weakref.finalize(region, _free_soon, self._backend, *where).atexit = False
        self._regions, self._live, self.reserved, self.used = set(), {}, 0, 0
        self._free.clear()
        self._dropped = deque()


def _free_soon(backend: Backend, address: int, size: int, memory: Memory) -> None:
    trio.lowlevel.start_thread_soon(lambda: backend.free(address, size, memory), lambda _: None)
