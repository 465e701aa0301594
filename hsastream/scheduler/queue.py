"""A ring with its kernarg slab, and the record of what is in flight on it."""

from __future__ import annotations

from heapq import heappop, heappush
from typing import TYPE_CHECKING

from trio.lowlevel import enable_ki_protection

from hsastream.backends.base import Backend
from hsastream.native._core import ffi, lib
from hsastream.scheduler.work import Work

if TYPE_CHECKING:
    from hsastream.scheduler.lane import Lane

RING_CAPACITY = 1024
SLAB_BYTES = 512 << 10

_NO_ROOM = lib.hs_ring_create(0, 0, 0, -1)


class Queue:
    """`works[i]` is at position `retired + 1 + i`, and `kept[i]` is all that it must keep alive."""

    __slots__ = (
        "capacity",
        "consumer",
        "dead",
        "kept",
        "retired",
        "ring",
        "user",
        "watched",
        "works",
    )

    def __init__(self, backend: Backend, wake_fd: int, slab: int, thread: int) -> None:
        self.capacity = RING_CAPACITY
        self.ring = lib.hs_ring_create(self.capacity, slab, SLAB_BYTES, wake_fd)
        if not self.ring:
            raise MemoryError("no memory for a ring")
        lib.hs_ring_reserve_for(self.ring, thread)
        try:
            self.consumer = backend.consume(int(ffi.cast("uintptr_t", self.ring)))
        except BaseException:
            lib.hs_ring_destroy(self.ring)
            raise
        self.works: list[Work] = []
        self.kept: list[object] = []
        self.retired = 0
        self.user: Lane | None = None  # the last to publish here
        self.dead = False  # the ring is no longer to be touched
        self.watched: list[int] = []  # a heap of the positions that have listeners

    def record(self, work: Work, position: int, kept: object) -> None:
        work._queue, work._position = self, position
        count = position - self.retired - len(self.works)  # a graph takes several
        self.works += [work] * count
        self.kept += [kept] * count

    def wait_for(self, other: Queue, position: int) -> bool:
        """Holds what follows until `other` has completed a position. False if there is no room."""
        if at := lib.hs_wait(self.ring, other.ring, position):
            self.works.append(wait := Work())
            self.kept.append(None)
            wait._queue, wait._position = self, at
        return bool(at)

    def hand_to(self, lane: Lane | None) -> None:
        if self.user is not None and self.user is not lane and self.user.direct is self:
            self.user.direct = None
        self.user = lane

    @enable_ki_protection
    def reap(self) -> int:
        """Retires what has completed, and returns the last position retired."""
        if not self.works or self.dead:
            return self.retired
        completed: int = lib.hs_reap(self.ring)
        if count := completed - self.retired:
            due = self._take_due(completed) if self.watched else ()
            self.retired = completed
            del self.works[:count], self.kept[:count]
            for work in due:
                work._notify()
        return self.retired

    def _take_due(self, completed: int) -> list[Work]:
        first, watched, due = self.retired + 1, self.watched, []
        while watched and watched[0] <= completed:
            due.append(self.works[heappop(watched) - first])
        if due and watched:
            lib.hs_wake_at(self.ring, watched[0])
        return due

    def watch(self, position: int) -> None:
        """The loop is woken only for the lowest awaited position: each wake-up costs a launch."""
        if position > self.retired:
            if not self.watched or position < self.watched[0]:
                lib.hs_wake_at(self.ring, position)
            heappush(self.watched, position)

    def full(self) -> bool:
        if len(self.works) >= self.capacity:
            self.reap()
        return len(self.works) >= self.capacity

    def room_maker(self) -> Work:
        """Work to wait for when full: far enough in that the wake-up pays for many launches."""
        return self.works[len(self.works) // 4]

    def abandon(self) -> tuple[list[Work], list[object]]:
        """Counts all as retired, without touching the ring. Returns what was in flight."""
        in_flight = self.works, self.kept
        self.retired += len(self.works)
        self.works, self.kept, self.watched = [], [], []
        self.dead = True
        self.hand_to(None)
        return in_flight

    def destroy_ring(self) -> None:
        """A launch from the wrong thread may be on its way to the ring, and must be refused."""
        ring, self.ring = self.ring, _NO_ROOM
        lib.hs_ring_destroy(ring)
