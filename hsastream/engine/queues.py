"""A device's rings: a few, made when first needed, that serve any number of streams."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from hsastream.engine import rpc
from hsastream.engine.ops import Kind
from hsastream.engine.task import Task
from hsastream.errors import DeviceUnavailable, OutOfMemory
from hsastream.log import logger
from hsastream.native import _launch
from hsastream.native._core import ffi, lib

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

RING_CAPACITY = 1024
SLAB_BYTES = 512 << 10


class Queue(_launch.Queue):
    """A ring with its own part of the kernarg slab, and the Tasks that are in flight on it."""

    def __init__(self, engine: Engine, slab: int, index: int) -> None:
        self._engine = engine
        self.ring = lib.hs_ring_create(RING_CAPACITY, slab, SLAB_BYTES, engine.calls.wake_fd)
        if not self.ring:
            raise MemoryError("no memory for a ring")
        try:
            address = int(ffi.cast("uintptr_t", self.ring))
            super().__init__(address, index)
            self.consumer = engine.backend.consume(address)
        except BaseException:
            lib.hs_ring_destroy(self.ring)
            raise

    def reap(self) -> None:
        """Retires what has completed, once all that it asked of the host has been taken."""
        completed = self.completed()
        if completed > self.retired:
            if self.rpc_until > self.retired:
                self.take_requests(completed)
            self.retire(completed)

    def take_requests(self, position: int = 0) -> None:
        """Takes a batch, and goes on while more may come from launches up to `position`."""
        while requests := self.consumer.take():
            for request in requests:
                rpc.route(self._engine, self.task_at(request.position), request)
            if max(request.position for request in requests) > position:
                self._engine.calls.wake()  # the backend wakes us only after it has run dry
                return

    def serve_rpc(self) -> None:
        """One bounded batch, so that other tasks get their turn."""
        running = self.task_at(0) if self.rpc_until > self.retired else None
        if running is not None and not (running.op.rpc and running.order.hooks.behind()):
            self.take_requests()

    def connect(self, task: Task) -> None:
        """Readies this queue for a kernel that uses RPC."""
        signature = task.op.signature
        if signature.entry.links_each_launch:
            position = (self.last.position if self.last else self.retired) + 1
            task.link = self.consumer.connect(signature.entry, position)
        elif self not in signature.links:
            signature.links[self] = self.consumer.connect(signature.entry, 0)

    def read_times(self, task: Task) -> tuple[float, float]:
        """Called as a timed Task is retired, before its slots are reused."""
        start, end = self.consumer.times(task.first)
        if task.position != task.first:
            end = self.consumer.times(task.position)[1]
        return end if task.op.kind == Kind.MARK else start, end

    def halted(self) -> bool:
        return not self.dead and lib.hs_halted(self.ring)


class QueuePool:
    """A stream holds a queue while it has work there. When all are held, the others take turns."""

    def __init__(self, engine: Engine, limit: int) -> None:
        """Blocking. Takes the whole slab now, as pinning memory may wait for running kernels."""
        self._engine, self._limit = engine, limit
        self.slab_bytes = -(-(limit + 1) * SLAB_BYTES // 65536) * 65536
        self.slab = 0
        self.all: list[Queue] = []
        self.watched = False  # whether the engine's timer is running
        self.waiting: OrderedDict[Callable[[], object], None] = OrderedDict()  # for an idle queue
        try:
            self.slab = engine.backend.allocate(self.slab_bytes, "kernarg")
            self.transfers = self._make()
            self.transfers.shared = True
            self.for_streams = [self._make()]
        except BaseException:
            self.close(stuck=False)
            raise

    def _make(self) -> Queue:
        index = len(self.all)
        self.all.append(Queue(self._engine, self.slab + index * SLAB_BYTES, index))
        return self.all[-1]

    def update(self) -> None:
        """Decides whether streams may publish with no further checks."""
        engine = self._engine
        special = engine.closed or engine.lost or engine.forked or engine.observers
        for queue in self.all:
            queue.direct = self.watched and not special and (queue.shared or not self.waiting)

    def watch(self) -> None:
        """Has the engine's owner start its timer."""
        self.watched = True
        self.update()
        self._engine.calls.wake()

    def find_idle(self) -> Queue | None:
        for queue in self.for_streams:
            if queue.idle():
                queue.reap()
                return queue
        if len(self.for_streams) == self._limit:
            return None
        try:
            self.for_streams.append(self._make())
        except (DeviceUnavailable, OutOfMemory) as error:
            self._limit = len(self.for_streams)
            logger().warning("out_of_queues", queues=self._limit, reason=str(error))
            return None
        logger().debug("queue_opened", queues=len(self.for_streams))
        self.update()
        return self.for_streams[-1]

    def may_wait(self, *, spare: int) -> bool:
        """Whether one more queue may wait for another, which might never end.

        That takes so many `spare` queues, so that one is left for work that needs neither.
        """
        busy = [queue for queue in self.for_streams if not queue.idle()]
        waiting = sum(queue.waits_until > queue.retired for queue in busy)
        enough = self._limit - len(busy) >= spare and waiting < self._limit // 2
        return self._engine.backend.waits_on_device and enough

    def wait_for_idle(self, take_turn: Callable[[], object]) -> None:
        """No stream adds to a queue meanwhile, so each one drains unless its kernel never ends."""
        self.waiting[take_turn] = None
        if len(self.waiting) == 1:
            self.update()
        self._engine.soon(self._hand_out)

    def _hand_out(self) -> None:
        while self.waiting and self.find_idle() is not None:
            take_turn = next(iter(self.waiting))
            try:
                del self.waiting[take_turn]
                take_turn()
            except BaseException:
                self.waiting[take_turn] = None
                raise
        if not self.waiting:
            self.update()
            return
        for queue in self.for_streams:
            if (last := queue.last) is not None:
                last.listen(self._hand_out_soon)

    def _hand_out_soon(self) -> None:
        self._engine.soon(self._hand_out)

    def reap(self) -> None:
        for queue in self.all:
            queue.reap()
        self._engine.settle()

    def busy(self) -> bool:
        return any(queue.last is not None for queue in self.all)

    def close(self, *, stuck: bool) -> None:
        """Blocking. Closes the backend too: its threads read the rings until then."""
        backend = self._engine.backend
        backend.close(stuck=stuck)
        for queue in self.all:
            queue.dead = True
            if not stuck:
                lib.hs_ring_destroy(queue.ring)
        if self.slab and not stuck:
            backend.free(self.slab, self.slab_bytes, "kernarg")
