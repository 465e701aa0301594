"""Pooled memory. A block returns to the pool when nothing refers to it, work in flight included."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable

from hsastream.backends.base import Backend, Memory
from hsastream.engine.task import Task
from hsastream.errors import OutOfMemory
from hsastream.native._launch import Inbox

_SMALLEST = 256
_SHARED_REGION = 1 << 20  # blocks up to a quarter of this are cut from regions of this size
_GRANULE = 64 << 10
_MOST_CACHED = 1 << 30

SizeClass = tuple[Memory, int, bool]  # a block's size, and whether it has a region to itself


class Region:
    """One allocation from the backend, cut into blocks of one size. Any thread may make one."""

    def __init__(self, backend: Backend, size_class: SizeClass) -> None:
        self.size_class = size_class
        self.memory, self.block_size, alone = size_class
        if self.memory == "device" and self.block_size > backend.limits.memory_bytes:
            raise OutOfMemory(
                f"asked for {self.block_size} bytes, but the device has "
                f"{backend.limits.memory_bytes}"
            )
        self.size = self.block_size if alone else _SHARED_REGION
        self.address = backend.allocate(self.size, self.memory)
        self.free = list(range(self.address, self.address + self.size, self.block_size))[::-1]
        self.taken = 0


class Allocation:
    """The bytes behind a buffer and its views. `owner` is whatever keeps them valid."""

    __slots__ = ("__weakref__", "clearing", "exported", "memory", "owner")

    def __init__(self, memory: Memory, owner: object) -> None:
        self.memory = memory
        self.owner = owner
        self.exported = False  # another library may still see it after the device closes
        self.clearing: Task | None = None  # the fill of a large `zeros`, which a view must wait for


def size_class(size: int, memory: Memory, exact: bool = False) -> SizeClass:
    """Powers of two while small, then eight steps to each doubling."""
    if exact:
        return memory, max(size, 1), True
    power = _SMALLEST if size <= _SMALLEST else 1 << (size - 1).bit_length()
    if power <= _SHARED_REGION // 4:
        return memory, power, False
    step = max(power // 16, _GRANULE)
    return memory, -(-size // step) * step, True


class MemoryPool:
    def __init__(self, backend: Backend, wake_fd: int) -> None:
        self._backend = backend
        self.most_cached = min(_MOST_CACHED, backend.limits.memory_bytes // 8)
        self.reserved = 0
        self.used = 0
        self.dropped: Inbox[weakref.ref[Allocation]] = Inbox(wake_fd)
        self._regions: set[Region] = set()
        self._open: defaultdict[SizeClass, dict[Region, None]] = defaultdict(dict)  # not full
        self._empty: dict[Region, None] = {}  # the longest unused first
        self._empty_bytes = 0
        self._live: dict[weakref.ref[Allocation], tuple[Region, int]] = {}

    def collect(self) -> None:
        dropped = self.dropped.items
        while dropped:
            region, address = self._live.pop(dropped.pop())
            region.free.append(address)
            region.taken -= 1
            self.used -= region.block_size
            self._open[region.size_class][region] = None
            if not region.taken:
                self._empty[region] = None
                self._empty_bytes += region.size

    def take(self, wanted: SizeClass) -> tuple[Allocation, int] | None:
        """A block and its address, if the pool has one of this class."""
        if self.dropped.items:
            self.collect()
        regions = self._open.get(wanted)
        if not regions:
            return None
        region = regions.popitem()[0]
        if not region.taken:
            del self._empty[region]
            self._empty_bytes -= region.size
        region.taken += 1
        self.used += region.block_size
        address = region.free.pop()
        if region.free:
            regions[region] = None
        allocation = Allocation(region.memory, region)
        self._live[weakref.ref(allocation, self.dropped.put)] = region, address
        return allocation, address

    def add(self, region: Region) -> None:
        self._regions.add(region)
        self.reserved += region.size
        self._empty[region] = None
        self._empty_bytes += region.size
        self._open[region.size_class][region] = None

    def evict(self, memories: Iterable[Memory], *, everything: bool = False) -> list[Region]:
        """Takes regions that hold no block out of the pool, for the caller to `free`."""
        self.collect()
        evicted, keep = [], 0 if everything else self.most_cached
        for region in list(self._empty) if self._empty_bytes > keep else ():
            if region.memory in memories and self._empty_bytes > keep:
                del self._open[region.size_class][region], self._empty[region]
                self._regions.remove(region)
                self._empty_bytes -= region.size
                self.reserved -= region.size
                evicted.append(region)
        return evicted

    def free(self, regions: Iterable[Region]) -> None:
        """Blocking."""
        for region in regions:
            self._backend.free(region.address, region.size, region.memory)

    def close(self) -> None:
        """Blocking. Memory that another library can still see is freed when it lets go."""
        live = [(reference(), region) for reference, (region, _) in self._live.items()]
        lent = {region for allocation, region in live if allocation and allocation.exported}
        self.free(self._regions - lent)
        for region in lent:
            free_later(region, self._backend.free, region.address, region.size, region.memory)
        self._regions, self._live, self._empty = set(), {}, {}
        self.reserved = self.used = self._empty_bytes = 0
        self._open.clear()
        self.dropped.items.clear()


def free_later(owner: object, free: object, *arguments: object) -> None:
    """Calls a blocking function on a thread of its own, once nothing refers to `owner`."""
    assert callable(free)
    thread = threading.Thread(target=free, args=arguments, name="hsastream worker", daemon=True)
    weakref.finalize(owner, thread.start).atexit = False
