"""One open device: its parts, and the step that turns a wake-up into progress."""

import contextlib
import os
import select
import weakref
from collections.abc import Callable

from hsastream import backends
from hsastream.backends.base import DEFAULT_QUEUES
from hsastream.engine import blame, faults
from hsastream.engine.order import Order
from hsastream.engine.queues import QueuePool
from hsastream.engine.resources import Resources
from hsastream.engine.scheduler import Scheduler
from hsastream.engine.task import WAITING, Failure, Task
from hsastream.engine.workers import StartThread, Workers
from hsastream.errors import DeviceLost, Discarded
from hsastream.log import logger

_MOST_DRIVER_THREADS, _MOST_COPY_THREADS = 64, 8

_open: weakref.WeakSet["Engine"] = weakref.WeakSet()
_leaked: list["Engine"] = []  # a kernel that never ended may use all that these hold


def _disown_in_child() -> None:
    for engine in _open:
        engine.scheduler.forked = True
        engine.mute()
        engine.queues.update()
        for queue in engine.queues.all:
            queue.dead = True


os.register_at_fork(after_in_child=_disown_in_child)


class Engine:
    """Its owner calls `step` whenever `wake_fd` is readable, and `tick` while `queues.watched`."""

    def __init__(
        self,
        name: str | None,
        queues: int | None,
        check: bool,
        thread: int,
        start_thread: StartThread,
        future_of: Callable[[Task], object],
    ) -> None:
        """Blocking."""
        with contextlib.ExitStack() as undo:
            self.wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            undo.callback(os.close, self.wake_fd)
            self.backend = backends.open_backend(name, self.wake_fd, (queues or DEFAULT_QUEUES) + 1)
            if check:
                self.backend.start_checking()
            self.scheduler = Scheduler(self.backend, self.wake_fd, thread, future_of)
            self.queues = QueuePool(self.scheduler, queues or self.backend.default_queues)
            undo.pop_all()
        # Apart, since a driver may hold its threads until a kernel ends that waits for a copy.
        self.driver_threads = Workers(self.scheduler, start_thread, _MOST_DRIVER_THREADS)
        self.copy_threads = Workers(self.scheduler, start_thread, _MOST_COPY_THREADS)
        self.resources = Resources(self.scheduler, self.queues, self.driver_threads)
        self._inboxes = (self.scheduler.calls, self.resources.dropped, self.resources.pool.dropped)
        self._sleep()
        _open.add(self)

    def new_order(self, stream: object = None) -> Order:
        return Order(self.scheduler, self.queues, stream)

    def step(self) -> None:
        try:
            self._step()
        except BaseException:
            self.scheduler.calls.wake()  # the wake-up is spent, and its work is not
            raise

    def _step(self) -> None:
        scheduler = self.scheduler
        try:  # noqa: SIM105 (`suppress` would add half a microsecond to every wake-up)
            os.eventfd_read(self.wake_fd)
        except BlockingIOError:
            pass
        for queue in self.queues.all:
            queue.reap()
            if queue.halted():
                faults.handle_halt(scheduler, self.queues, queue)
            queue.serve_rpc()
        while scheduler.calls.items:
            scheduler.calls.items[0]()  # each may be called again after an interruption
            del scheduler.calls.items[0]
        scheduler.settle()
        if not self.queues.watched:
            self.queues.watch()

    def tick(self) -> None:
        """Gives back what finished work held, though nobody waits for it. An idle device sleeps."""
        self.queues.reap()
        if not (self.scheduler.closed or self.scheduler.lost):
            self.resources.tidy()
        if not self.queues.busy() and not self.scheduler.on_host:
            self._sleep()

    def _sleep(self) -> None:
        """Until the next submission, or until something is dropped."""
        self.queues.watched = False
        self.queues.update()
        self.resources.dropped.armed = self.resources.pool.dropped.armed = True
        if self.resources.dropped.items and not self.scheduler.lost:
            self.scheduler.calls.wake()

    def block_until_finished(self, task: Task, needs_loop: Callable[[], bool]) -> bool:
        """For calls that cannot be awaited. It serves the device meanwhile, but no task can run.

        So it returns False, in place of waiting, once only a task could let the work go on.
        """
        poll = select.poll()
        poll.register(self.wake_fd, select.POLLIN)
        try:
            while True:
                self.step()
                if task.finished():
                    return True
                if not self.queues.busy() or needs_loop():
                    return False
                task.want()
                poll.poll(100)  # the rings may drain with nobody watching their last packets
        finally:
            self.scheduler.calls.wake()  # we may have taken a wake-up meant for the event loop

    def unfinished(self) -> list[Task]:
        self.queues.reap()
        backlogs = (task for order in self.scheduler.backlogged for task in order.backlog)
        return [
            *(task for queue in self.queues.all for task in queue.tasks()),
            *(task for task in self.scheduler.on_host if task.order is not None),
            *(task for task in backlogs if task.state == WAITING),
        ]

    def begin_closing(self) -> Task:
        """Refuses new work and discards the backlogs. The fence completes once all has ended."""
        self.scheduler.closed = True
        self.queues.update()
        for order in {task.order for task in self.unfinished()}:
            order.close(discard=True)
        return self.scheduler.fence_after([*self.unfinished(), *self.scheduler.on_host])

    def give_up(self, grace: float) -> bool:
        """Fails all that is left. Returns whether the device may still be using its memory."""
        self.queues.reap()
        for task in (task for queue in self.queues.all for task in faults.started(queue)):
            work = blame.describe_running(task)
            logger().warning("kernel_stuck", work=work, grace=grace, memory="leaked")
        busy = self.queues.busy() or any(task.order is None for task in self.scheduler.on_host)
        error = (DeviceLost if busy else Discarded)("the device closed before this finished")
        faults.fail_everything(self.scheduler, self.queues, Failure.known(error))
        self.driver_threads.abandon(error)
        return busy or self.scheduler.lost is not None

    def mute(self) -> None:
        """From now on, no thread or finalizer writes to the wake descriptor."""
        for inbox in self._inboxes:
            inbox.wake_fd = -1

    def release(self, *, stuck: bool) -> None:
        """Blocking. Nothing reads the wake descriptor any longer."""
        self.mute()
        with contextlib.ExitStack() as then:
            then.callback(os.close, self.wake_fd)
            then.callback(self.queues.close, stuck=stuck)
            if stuck:
                _leaked.append(self)
            else:
                self.resources.close()
