"""Pooled memory. A block returns to the pool when nothing refers to it, work in flight included."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hsastream.backends.base import Backend, Memory
from hsastream.errors import OutOfMemory
from hsastream.native import _launch
from hsastream.native._launch import Allocation, History, Inbox, Span, block_size

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

BYTE = np.dtype(np.uint8)
LARGEST_SHARED_BLOCK = 256 << 10  # a larger one has a region to itself

_SHARED_REGION = 1 << 20
_MOST_CACHED = 1 << 30


class SizeClass(NamedTuple):
    memory: Memory
    block_size: int
    exact: bool  # whether its block is a whole allocation of the driver's, however small


def size_class(size: int, memory: Memory, exact: bool = False) -> SizeClass:
    return SizeClass(memory, max(size, 1) if exact or size >> 62 else block_size(size), exact)


def tracked(block: Span, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Span:
    """The same bytes, with a history of their own."""
    place = block.address, block.nbytes
    span = Span(block.engine, block.allocation, History(*place), *place, shape, dtype)
    span.on_host = block.on_host
    return span


class Region(_launch.Region):
    """One allocation from the backend, cut into blocks of one size. Any thread may make one."""

    def __init__(self, pool: MemoryPool, wanted: SizeClass) -> None:
        memory, block, exact = self.size_class = wanted
        if memory == "device" and block > (most := pool.backend.limits.memory_bytes):
            raise OutOfMemory(f"asked for {block} bytes, but the device has {most}")
        size = block if exact or block > LARGEST_SHARED_BLOCK else _SHARED_REGION
        super().__init__(pool, memory, pool.backend.allocate(size, memory), size, block)


class MemoryPool(_launch.Pool):
    def __init__(self, engine: Engine) -> None:
        self.engine, self.thread, self.byte = engine, engine.thread, BYTE
        self.backend: Backend = engine.backend
        self.most_cached = min(_MOST_CACHED, self.backend.limits.memory_bytes // 8)
        self.reserved = 0
        self.dropped = Inbox(engine.wake_fd)
        self.dtypes = {}
        self.shelves = {"device": defaultdict(list), "host": defaultdict(list)}
        self.lent: weakref.WeakSet[Allocation] = weakref.WeakSet()  # to other libraries
        self._exact: defaultdict[SizeClass, list[Region]] = defaultdict(list)
        self._regions: set[Region] = set()

    def learn(self, given: object, dtype: np.dtype[Any]) -> None:
        """Lets `small_buffer` take what the user gave for a dtype. A record's fields can change."""
        if isinstance(given, type | str | np.dtype) and dtype.names is None and not dtype.metadata:
            self.dtypes[given] = dtype, dtype.itemsize

    def shelf(self, wanted: SizeClass) -> list[Region]:
        """The regions of this class that have a free block."""
        memory, block, exact = wanted
        return self._exact[wanted] if exact else self.shelves[memory][block]

    def add(self, region: Region) -> None:
        self._regions.add(region)
        self.reserved += region.size
        self.empty_bytes += region.size
        region.shelf = self.shelf(region.size_class)
        region.shelf.append(region)

    def evict(self, memories: Iterable[Memory], *, everything: bool = False) -> list[Region]:
        """Takes out the regions that have been empty for longest, for the caller to `free`."""
        evicted, keep = [], 0 if everything else self.most_cached
        if self.empty_bytes <= keep:
            return []
        empty = (each for each in self._regions if each.empty and each.memory in memories)
        for region in sorted(empty, key=attrgetter("emptied")):
            if self.empty_bytes > keep:
                region.shelf.remove(region)
                self._regions.remove(region)
                self.empty_bytes -= region.size
                self.reserved -= region.size
                evicted.append(region)
        return evicted

    def free(self, regions: Iterable[Region]) -> None:
        """Blocking."""
        for region in regions:
            self.backend.free(region.address, region.size, region.size_class.memory)

    def close(self, memories: Container[Memory] = ("device", "host")) -> None:
        """Blocking. Memory that another library can still see is freed when it lets go."""
        regions = {region for region in self._regions if region.memory in memories}
        self._regions -= regions
        lent = regions.intersection(map(_owner, self.lent))
        for region in regions:
            region.shelf.clear()
            del region.shelf
        self.free(regions - lent)
        for region in lent:
            free_later(region, self.backend.free, region.address, region.size, region.memory)
        self.reserved = self.used = self.empty_bytes = 0


def keeper(allocation: Allocation) -> Allocation:
    """What keeps the same memory valid, but lets it be seen when nothing refers to `allocation`."""
    owner = allocation.owner
    if type(owner) is Allocation:
        return owner
    if type(owner) is not Region:
        return Allocation(allocation.memory, owner)
    allocation.owner = inner = Allocation(allocation.memory, None, allocation.address)
    inner.owner = owner
    return inner


def _owner(allocation: Allocation) -> object:
    return allocation.owner.owner if type(allocation.owner) is Allocation else allocation.owner


def free_later(owner: object, free: object, *arguments: object) -> None:
    """Calls a blocking function on a thread of its own, once nothing refers to `owner`."""
    assert callable(free)
    thread = threading.Thread(target=free, args=arguments, name="hsastream worker", daemon=True)

    def start() -> None:
        try:
            thread.start()
        except (RuntimeError, MemoryError):  # there is no thread to be had
            thread.run()

    weakref.finalize(owner, start).atexit = False
