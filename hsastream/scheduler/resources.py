"""A device's memory and code: taken from the backend, and given back off the event loop."""

from __future__ import annotations

import weakref
from collections import deque
from functools import partial
from typing import Any, Generic, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from hsastream.backends.base import Image, Loaded, Memory, Program
from hsastream.errors import OutOfMemory
from hsastream.log import logger
from hsastream.scheduler.memory import Allocation, MemoryPool, Region
from hsastream.scheduler.scheduler import Scheduler

T = TypeVar("T", bound=Loaded)


class Code(Generic[T]):
    """Keeps a program or a graph loaded for as long as anything refers to it."""

    def __init__(self, program: T) -> None:
        self.program = program


class Resources:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._untidy = trio.Event()
        self._programs: dict[weakref.ref[Code[Any]], Loaded] = {}
        self._dropped: deque[weakref.ref[Code[Any]]] = deque()
        self.pool = MemoryPool(scheduler.backend, self._tidy_soon)

    def _take(self, size: int, memory: Memory) -> Allocation | None:
        self._scheduler.check_open()
        if (allocation := self.pool.take(size, memory)) is None:
            self._scheduler.queues.reap()  # finished work may be all that holds a block
            allocation = self.pool.take(size, memory)
        return allocation

    def _grow(self, size: int, memory: Memory, evicted: list[Region]) -> Region:
        self.pool.free(evicted)
        logger().debug("pool_grows", bytes=size, memory=memory)
        return self.pool.new_region(size, memory)

    @enable_ki_protection
    def allocate_nowait(self, size: int, memory: Memory) -> Allocation:
        while (allocation := self._take(size, memory)) is None:
            try:
                region = self._grow(size, memory, [])
            except OutOfMemory:
                busy = any(queue.works for queue in self._scheduler.queues.all)
                # Unpinning host memory may wait for running kernels, which this thread must not.
                evicted = self.pool.evict(everything=True, spare="host" if busy else None)
                region = self._grow(size, memory, evicted)
            self.pool.add(region, size)
        return allocation

    @enable_ki_protection
    async def allocate(self, size: int, memory: Memory) -> Allocation:
        add, offload = partial(self.pool.add, size=size), self._scheduler.offload
        while (allocation := self._take(size, memory)) is None:
            try:
                await offload(partial(self._grow, size, memory, []), add)
            except OutOfMemory:
                evicted = self.pool.evict(everything=True)
                await offload(partial(self._grow, size, memory, evicted), add)
        return allocation

    async def load(self, image: Image) -> Code[Program]:
        self._scheduler.check_open()
        self._scheduler.check_not_in_hook()  # a driver may load code only between kernels
        backend = self._scheduler.backend
        return await self._scheduler.offload(lambda: Code(backend.load(image)), self._adopt)

    def keep(self, loaded: T) -> Code[T]:
        self._adopt(code := Code(loaded))
        return code

    def _adopt(self, code: Code[Any]) -> None:
        self._programs[weakref.ref(code, self._drop)] = code.program

    def _drop(self, reference: weakref.ref[Code[Any]]) -> None:
        self._dropped.append(reference)
        self._tidy_soon()

    def _tidy_soon(self) -> None:
        self._scheduler.call_soon(self._mark_untidy)

    def _mark_untidy(self) -> None:
        self._untidy.set()

    @enable_ki_protection
    async def tidy(self) -> None:
        """Unloads dropped code and trims the pool, between kernels: drivers may stall for both."""
        while True:
            await self._untidy.wait()
            self._untidy = trio.Event()
            if not self._dropped and not self.pool.over_budget():
                continue
            for work in [queue.works[-1] for queue in self._scheduler.queues.all if queue.works]:
                await work._wait_finished()
            await trio.lowlevel.checkpoint()
            if self._scheduler.usable():
                dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
                programs = [self._programs.pop(reference) for reference in dropped]
                regions = self.pool.evict(everything=False)
                await self._scheduler.offload(partial(self._release, programs, regions))

    def _release(self, programs: list[Loaded], regions: list[Region]) -> None:
        for program in programs:
            program.unload()
        self.pool.free(regions)

    def close(self) -> None:
        """Blocking. Nothing is in flight."""
        programs, self._programs = list(self._programs.values())[::-1], {}  # graphs before code
        self._release(programs, [])
        self.pool.close()
