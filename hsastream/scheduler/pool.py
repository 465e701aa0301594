"""A few queues, made when first needed, that serve any number of lanes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hsastream.backends.base import Backend
from hsastream.errors import DeviceUnavailable, OutOfMemory
from hsastream.log import logger
from hsastream.scheduler import queue as queue_module
from hsastream.scheduler.queue import Queue

if TYPE_CHECKING:
    from hsastream.scheduler.lane import Lane


class QueuePool:
    def __init__(self, backend: Backend, wake_fd: int, limit: int, thread: int) -> None:
        """Blocking. Takes the whole slab now, as pinning memory may wait for running kernels."""
        self._backend, self._wake_fd, self._limit = backend, wake_fd, limit
        self.thread = thread  # the event loop's
        self.slab_bytes = -(-(limit + 1) * queue_module.SLAB_BYTES // 65536) * 65536
        self._slab = 0
        self.all: list[Queue] = []
        self._shared: list[Queue] = []
        try:
            self._slab = backend.allocate(self.slab_bytes, "kernarg")
            self.transfers = self._make()
            self._shared.append(self._make())
        except BaseException:
            self.close(stuck=False)
            raise

    def _make(self) -> Queue:
        slab = self._slab + len(self.all) * queue_module.SLAB_BYTES
        self.all.append(Queue(self._backend, self._wake_fd, slab, self.thread))
        return self.all[-1]

    def choose(self, lane: Lane) -> Queue:
        """The queue for a lane with nothing in flight: one to itself if possible."""
        best, least = self._shared[0], -1
        can_grow = len(self._shared) < self._limit
        for queue in self._shared:
            queue.reap()
            load = len(queue.works)
            if not load and (not can_grow or queue.user is None or queue.user is lane):
                return queue
            if least < 0 or load < least:
                best, least = queue, load
        return (self._grow() if can_grow else None) or best

    def _grow(self) -> Queue | None:
        try:
            self._shared.append(self._make())
        except (DeviceUnavailable, OutOfMemory) as error:
            self._limit = len(self._shared)
            logger().warning("out_of_queues", queues=self._limit, reason=str(error))
            return None
        logger().debug("queue_opened", queues=len(self._shared))
        return self._shared[-1]

    def reap(self) -> None:
        for queue in self.all:
            queue.reap()

    def close(self, *, stuck: bool) -> None:
        """Blocking. Closes the backend too: its threads read the rings until then."""
        self._backend.close(stuck=stuck)
        if not stuck:
            for queue in self.all:
                queue.destroy_ring()
        if self._slab and not stuck:
            self._backend.free(self._slab, self.slab_bytes, "kernarg")
