"""A device's memory and code: taken from the backend, and given back off the event loop."""

from __future__ import annotations

import threading
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from hsastream.backends.base import Loaded, Memory, Program
from hsastream.engine.memory import MemoryPool, Region, SizeClass, free_later, size_class
from hsastream.engine.reuse import Reuse
from hsastream.engine.workers import Job
from hsastream.errors import OutOfMemory
from hsastream.log import logger
from hsastream.native._launch import Inbox, Span

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

T = TypeVar("T", bound=Loaded)


class Code(Generic[T]):
    """Keeps a program or a graph loaded for as long as anything refers to it."""

    def __init__(self, program: T) -> None:
        self.program = program
        self.exported = False  # another library may still see its variables after the device closes


class Resources:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._queues, self._workers = engine, engine.queues, engine.driver_threads
        self.pool = MemoryPool(engine)
        self.reuse = Reuse(engine)
        self.dropped: Inbox[weakref.ref[Code[Any]]] = Inbox(engine.calls.wake_fd)
        self._programs: dict[weakref.ref[Code[Any]], Loaded] = {}
        self._growing: dict[SizeClass, Job[Region]] = {}
        self._releasing: dict[Memory, tuple[Job[None], threading.Event]] = {}

    def take(self, size: int, memory: Memory, exact: bool = False) -> Span | None:
        """A block, which has no history, unless the pool has to grow first."""
        self._engine.check_open()
        shelf = self.pool.shelf(size_class(size, memory, exact))
        if not shelf:
            self._queues.reap()  # finished work may be all that holds one
        return self.pool.take_from(shelf, size) if shelf else None

    def grow(self, size: int, memory: Memory, *, evict: bool) -> Job[Region]:
        """Adds a region on a worker. All who need the same size at once wait for the same job."""
        wanted = size_class(size, memory)
        job = self._growing.get(wanted)
        if job is None or job.finished() or evict:
            evicted = self._evict_all(blocking=True) if evict else None
            job = self._workers.start(
                partial(self._new_region, wanted, evicted), self.pool.add, essential=True
            )
            self._growing[wanted] = job
            job.when_finished(
                lambda: self._growing.get(wanted) is job and self._growing.pop(wanted)
            )
        return job

    def allocate(self, size: int, memory: Memory, exact: bool = False) -> Span:
        """Blocks while the pool grows. An `exact` block is a whole allocation of the driver's."""
        while (block := self.take(size, memory, exact)) is None:
            self._release_spare()
            wanted = size_class(size, memory, exact)
            try:
                region = self._new_region(wanted, None)
            except OutOfMemory:
                region = self._new_region(wanted, self._evict_all(blocking=False))
            self.pool.add(region)
        return block

    def _releasable(self) -> tuple[Memory, ...]:
        """Some drivers unpin memory, and unload code, only between kernels."""
        stalls = self._engine.backend.releases_when_idle and self._queues.busy()
        return ("device",) if stalls else ("device", "host")

    def _evict_all(self, *, blocking: bool) -> tuple[list[Region], list[threading.Event]]:
        """Every empty region, and the events of those that a worker is already freeing."""
        memories = ("device", "host") if blocking else self._releasable()
        freeing = [self._releasing[memory][1] for memory in memories if memory in self._releasing]
        return self.pool.evict(memories, everything=True), freeing

    def _new_region(
        self, wanted: SizeClass, evicted: tuple[list[Region], list[threading.Event]] | None
    ) -> Region:
        if evicted is not None:
            self.pool.free(evicted[0])
            for freed in evicted[1]:
                freed.wait()
        logger().debug("pool_grows", bytes=wanted[1], memory=wanted[0])
        return Region(self.pool, wanted)

    def keep(self, code: Code[T]) -> Code[T]:
        self._programs[weakref.ref(code, self.dropped.put)] = code.program
        return code

    def tidy(self) -> None:
        self.reuse.forget_returned()
        self._release_spare()

    def _release_spare(self) -> None:
        """Starts to unload dropped code, and to free what the pool holds beyond its bound."""
        for memory in self._releasable():
            if memory in self._releasing and not self._releasing[memory][0].finished():
                continue
            regions, programs = self.pool.evict([memory]), []
            while memory == "host" and self.dropped.items:  # code goes when pinned memory can
                programs.append(self._programs.pop(self.dropped.items.pop(0)))
            if regions or programs:
                freed = threading.Event()
                job = self._workers.start(
                    partial(self._release, programs, regions, freed), essential=True
                )
                self._releasing[memory] = job, freed
                job.when_finished(partial(self._report, job))

    def _release(
        self, programs: list[Loaded], regions: list[Region], freed: threading.Event
    ) -> None:
        try:
            self.pool.free(regions)
        finally:
            freed.set()
        for program in programs:
            program.unload()

    def _report(self, job: Job[None]) -> None:
        if (error := getattr(job.result, "error", None)) is not None:
            self._engine.new_failure(error)

    def close(self) -> None:
        """Blocking. Nothing is in flight."""
        programs, self._programs = self._programs, {}
        for reference, program in reversed(programs.items()):  # graphs before their code
            if (code := reference()) is not None and code.exported:
                assert isinstance(program, Program)
                program.finalise()
                free_later(code, program.unload)
            else:
                program.unload()
        self.pool.close()
