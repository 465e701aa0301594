"""A device's rings: a few, made when first needed, that serve any number of streams."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from hsastream.backends.base import Priority, ring_counts
from hsastream.engine import rpc
from hsastream.engine.exposure import Exposure
from hsastream.engine.ops import Kind
from hsastream.engine.task import Task
from hsastream.errors import DeviceUnavailable, OutOfMemory
from hsastream.log import logger
from hsastream.native import _launch
from hsastream.native._core import ffi, lib

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

PENDING_LIMIT = 1024  # of the unfinished work of one stream
BORROWING_LIMIT = 200  # or the driver's queue could fill, and block the event loop in a launch
RING_CAPACITY = 1024
# Discarded work spoils what it should have written, so a cancelled stream may finish what is brief:
# this many of its Tasks, and any more that start within this time.
KEPT_TASKS, RECALL_SECONDS = 16, 0.1
SLAB_BYTES = 512 << 10

_LEVELS = (Priority.HIGH, Priority.NORMAL, Priority.LOW)


class Queue(_launch.Queue):
    """A ring with its own part of the kernarg slab, and the Tasks that are in flight on it."""

    def __init__(self, engine: Engine, slab: int, index: int, priority: Priority) -> None:
        self._engine = engine
        self.ring = lib.hs_ring_create(RING_CAPACITY, slab, SLAB_BYTES, engine.calls.wake_fd)
        if not self.ring:
            raise MemoryError("no memory for a ring")
        try:
            address = int(ffi.cast("uintptr_t", self.ring))
            super().__init__(address, index, priority)
            self.consumer = engine.backend.consume(address, priority)
        except BaseException:
            lib.hs_ring_destroy(self.ring)
            raise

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

    def unfinished(self) -> list[Task]:
        """Those in flight, but for any that only wait to be reaped."""
        completed = self.completed()
        return [task for task in self.tasks() if task.position > completed or task.settles_on_host]

    def halted(self) -> bool:
        return not self.dead and lib.hs_halted(self.ring)

    def recall(self, first: int, last: int) -> None:
        """Has the backend stop if it comes to one of these positions after a short while."""
        lib.hs_recall(self.ring, first, last, int(RECALL_SECONDS * 1e9))

    def stopped(self) -> int:
        """The recalled position that the backend has stopped before, or 0."""
        return 0 if self.dead else int(lib.hs_stopped(self.ring))


class QueuePool(_launch.Queues):
    """A stream holds a queue while it has work there. When all are held, the others take turns."""

    all: list[Queue]
    exposed: Exposure

    def __init__(self, engine: Engine, limit: int) -> None:
        """Blocking. Takes the whole slab now, as pinning memory may wait for running kernels."""
        self._engine, self._limits = engine, ring_counts(limit)
        self.due, self.task_type, self.backlog_type = engine.due, Task, deque
        self.thread, self.waits_on_device = engine.thread, engine.backend.waits_on_device
        self.all, self.exposed, self.pending_limit = [], Exposure(), PENDING_LIMIT
        self.shares_streams, self.borrowing_limit = engine.backend.shares_streams, BORROWING_LIMIT
        self.slab, self.slab_bytes = 0, sum(self._limits.values()) * SLAB_BYTES
        self.watched = False  # whether the engine's timer is running
        # By priority, the streams that are in line for an idle queue.
        self.lines: list[OrderedDict[Callable[[], object], None]] = [OrderedDict() for _ in _LEVELS]
        try:
            self.slab = engine.backend.allocate(self.slab_bytes, "kernarg")
            self.transfers = self._make(Priority.OWN)
            self._make(Priority.NORMAL)
        except BaseException:
            self.close(stuck=False)
            raise
        self._show_lines()

    def _make(self, priority: Priority) -> Queue:
        index = len(self.all)
        self.all.append(Queue(self._engine, self.slab + index * SLAB_BYTES, index, priority))
        return self.all[-1]

    def update(self) -> None:
        """Decides whether work may be published, and memory taken, with no further checks."""
        engine = self._engine
        usable = not (engine.closed or engine.lost or engine.forked)
        self.direct = self.watched and usable and not engine.observers
        engine.resources.pool.open = usable

    def _show_lines(self) -> None:
        for priority in _LEVELS:
            self.set_level(priority, self._limits[priority], bool(self.lines[priority]))

    def watch(self) -> None:
        """Has the engine's owner start its timer."""
        self.watched = True
        self.update()
        self._engine.calls.wake()

    def grow(self, number: int) -> bool:
        """Makes another queue of this priority, if there may be one."""
        priority = Priority(number)
        count = sum(queue.priority == priority for queue in self.all)
        if count == self._limits[priority]:
            return False
        try:
            self._make(priority)
        except (DeviceUnavailable, OutOfMemory) as error:
            if not count:
                raise
            self._limits[priority] = count
            self._show_lines()
            logger().warning("out_of_queues", queues=count, reason=str(error))
            return False
        logger().debug("queue_opened", queues=len(self.all) - 1)
        return True

    def wait_for_idle(self, priority: int, take_turn: Callable[[], object]) -> None:
        """No stream adds to a queue meanwhile, so each one drains unless its kernel never ends."""
        line = self.lines[priority]
        line[take_turn] = None
        if len(line) == 1:
            self._show_lines()
            self._hand_out_soon()

    def leave_line(self, priority: int, take_turn: Callable[[], object]) -> None:
        if priority != Priority.OWN and take_turn in (line := self.lines[priority]):
            del line[take_turn]
            self._show_lines()

    def _hand_out(self) -> None:
        for priority in _LEVELS:
            line = self.lines[priority]
            while line and (self.has_idle(priority) or self.grow(priority)):
                take_turn = next(iter(line))
                try:
                    del line[take_turn]
                    take_turn()
                except BaseException:
                    line[take_turn] = None
                    raise
            for queue in self.all if line else ():
                if queue.priority == priority and (last := queue.last) is not None:
                    last.listen(self._hand_out_soon)
        self._show_lines()

    def _hand_out_soon(self) -> None:
        self._engine.soon(self._hand_out)

    def reap(self) -> None:
        self.reap_all()
        self._engine.settle()

    def in_flight(self) -> list[Task]:
        return [task for queue in self.all for task in queue.tasks()]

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
