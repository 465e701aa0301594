"""An open device, with no event loop: its parts, its condition, and the step that moves it on."""

import contextlib
import itertools
import math
import os
import select
import weakref
from collections.abc import Callable, Iterable
from threading import get_ident

from hsastream import backends
from hsastream.backends.base import DEFAULT_QUEUES
from hsastream.engine import blame, faults, leftovers
from hsastream.engine.above import Adopt, Observer, Owner, no_tensors
from hsastream.engine.counter import Counter
from hsastream.engine.memory import BYTE
from hsastream.engine.order import Order
from hsastream.engine.queues import QueuePool
from hsastream.engine.resources import Resources
from hsastream.engine.task import FINISHED, ON_HOST, WAITING, Failure, Listener, Task, detach_raised
from hsastream.engine.workers import StartThread, Workers
from hsastream.errors import ClosedResourceError, DeviceLost, Discarded
from hsastream.log import logger
from hsastream.native._launch import Allocation, History, Inbox, Op, Span

_MOST_DRIVER_THREADS = 64

_open: weakref.WeakSet["Engine"] = weakref.WeakSet()


def _disown_in_child() -> None:
    for engine in _open:
        engine.forked = True
        engine.mute()
        engine.queues.update()
        for queue in engine.queues.all:
            queue.dead = True


os.register_at_fork(after_in_child=_disown_in_child)


class Engine:
    """Its owner calls `step` whenever `wake_fd` is readable, and `tick` while `queues.watched`."""

    owner: Owner

    def __init__(
        self,
        name: str | None,
        queues: int | None,
        check: bool,
        thread: int,
        start_thread: StartThread,
    ) -> None:
        """Blocking."""
        self.checking = check
        self.thread = thread  # the event loop's
        self.adopt: Adopt = no_tensors
        self.lost: str | None = None
        self.closed = False
        self.forked = False
        self.observers: list[Observer] = []
        self.traced = False  # whether an observer needs the device's timestamps
        self.due: list[Task] = []  # whose listeners have something to hear
        self.ready: dict[Listener, None] = {}  # streams whose backlog may be able to move
        self.on_host: dict[Task, None] = {}  # work that the device must outlast, outside any ring
        self.backlogged: dict[Order, None] = {}  # the orders that have a backlog
        self.counters: weakref.WeakSet[Counter] = weakref.WeakSet()  # to fail if the device goes
        self.in_use: list[Op] = []  # by work that was given up, and may be running still
        self.settling = False
        # The kernels that take turns on the device are ordered as if they all wrote this.
        self.turn = Span(self, Allocation("device", None), History(0, 1), 0, 1, (1,), BYTE)
        self._unraised: dict[Failure, None] = {}
        with contextlib.ExitStack() as undo:
            self.wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            undo.callback(os.close, self.wake_fd)
            self.backend = backends.open_backend(name, self.wake_fd, queues or DEFAULT_QUEUES)
            if check:
                self.backend.start_checking()
            self.calls: Inbox[Listener] = Inbox(self.wake_fd)  # from other threads
            self.queues = QueuePool(self, queues or self.backend.default_queues)
            undo.pop_all()
        self.driver_threads = Workers(self, start_thread, _MOST_DRIVER_THREADS)
        # Users' functions and other libraries' streams may wait for one another, or for the driver.
        self.foreign_threads = Workers(self, start_thread, math.inf)
        self.resources = Resources(self)
        self._inboxes = (self.calls, self.resources.dropped, self.resources.pool.dropped)
        self._sleep()
        _open.add(self)
        leftovers.active.append(self.backend.info)

    def __repr__(self) -> str:
        info = self.backend.info
        return f"<Device {info.backend}:{info.index} {info.name}>"

    def check_caller(self) -> None:
        if self.forked:
            raise RuntimeError(
                "this device was opened before a fork, and the child cannot use it: "
                'start processes with the "spawn" method, and open a device in each'
            )
        if get_ident() != self.thread:
            raise RuntimeError(
                "a device belongs to the thread that opened it: from another thread, call it "
                "through trio.from_thread or asyncio.run_coroutine_threadsafe"
            )

    def check_open(self, *, allow_lost: bool = False) -> None:
        if self.closed or self.lost or self.forked or get_ident() != self.thread:
            self.check_caller()
            if self.closed:
                raise ClosedResourceError("the device is closed: use it inside its `async with`")
            if not allow_lost:
                raise DeviceLost(f"the device was lost ({self.lost}): restart the process")

    def remember(self, failure: Failure) -> Failure:
        """If nothing else raises it, closing the device will."""
        failure.ledger, failure.wake = self._unraised, self.calls.wake
        self._unraised[failure] = None
        return failure

    def new_failure(self, error: BaseException) -> Failure:
        return self.remember(Failure(error))

    def unraised(self) -> list[BaseException]:
        return list({id(failure.error): failure.error for failure in self._unraised}.values())

    def fence(self) -> Task:
        """A Task on no stream, which the host completes."""
        fence = Task()
        fence.due = self.due
        fence.move(ON_HOST)
        return fence

    def complete(self, task: Task) -> None:
        """Finishes a Task that is on the host."""
        task.move(FINISHED)
        self.on_host.pop(task, None)
        self.settle()

    def fence_after(self, tasks: Iterable[Task]) -> Task:
        """A fence that completes when all of these have finished."""
        fence, remaining = self.fence(), list(tasks)

        def look() -> None:
            while remaining and remaining[-1].finished():
                remaining.pop()
            if remaining:
                remaining[-1].listen(look)
            else:
                self.complete(fence)

        look()
        return fence

    def soon(self, action: Listener) -> None:
        """Calls it at the end of this round of `settle`, or else in one that this brings about."""
        self.ready[action] = None
        if not self.settling:
            self.calls.wake()

    def settle(self) -> None:
        """Tells listeners what has changed, and lets backlogs move, until nothing more can."""
        if self.settling or not (self.due or self.ready):
            return
        try:
            self.settling = True
            while self.due or self.ready:
                count = len(self.due)
                for task in itertools.islice(self.due, count):
                    task.notify()
                del self.due[:count]
                self._run_ready()
        except BaseException:
            self.calls.wake()  # what an interruption left undone is still listed
            raise
        finally:
            self.settling = False

    def _run_ready(self) -> None:
        for action in tuple(self.ready):
            try:
                self.ready.pop(action, None)
                action()
            except BaseException:
                self.ready[action] = None
                raise

    def step(self) -> None:
        try:
            self._step()
        except BaseException:
            self.calls.wake()  # the wake-up is spent, and its work is not
            raise

    def _step(self) -> None:
        try:  # noqa: SIM105 (`suppress` would add half a microsecond to every wake-up)
            os.eventfd_read(self.wake_fd)
        except BlockingIOError:
            pass
        for queue in self.queues.reap_all():
            if queue.halted():
                faults.handle_halt(self, queue)
            if position := queue.stopped():
                faults.handle_stop(self, queue, position)
            queue.serve_rpc()
        while self.calls.items:
            self.calls.items[0]()  # each may be called again after an interruption
            del self.calls.items[0]
        self.settle()
        if not self.queues.watched:
            self.queues.watch()

    def tick(self) -> None:
        """Gives back what finished work held, though nobody waits for it. An idle device sleeps."""
        self.queues.reap()
        if not (self.closed or self.lost):
            detach_raised()
            self.resources.tidy()
        if not self.queues.busy() and not self.on_host:
            self._sleep()

    def _sleep(self) -> None:
        """Until the next submission, or until something is dropped."""
        self.queues.watched = False
        self.queues.update()
        self.resources.dropped.armed = self.resources.pool.dropped.armed = True
        if self.resources.dropped.items and not self.lost:
            self.calls.wake()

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
            self.calls.wake()  # we may have taken a wake-up meant for the event loop

    def unfinished(self) -> list[Task]:
        """It changes nothing, so that a signal handler may ask."""
        backlogs = (task for order in self.backlogged for task in order.backlog)
        return [
            *(task for queue in self.queues.all for task in queue.unfinished()),
            *(task for task in self.on_host if task.order is not None),
            *(task for task in backlogs if task.state == WAITING),
        ]

    def begin_closing(self) -> Task:
        """Refuses new work and discards the backlogs. The fence completes once all has ended."""
        self.closed = True
        self.queues.update()
        self.queues.reap()
        for order in {task.order for task in self.unfinished()}:
            order.close(discard=True)
        return self.fence_after([*self.unfinished(), *self.queues.in_flight(), *self.on_host])

    def give_up(self, grace: float) -> bool:
        """Fails all that is left. Returns whether the device may still be using its memory."""
        self.queues.reap()
        for task in (task for queue in self.queues.all for task in faults.started(queue)):
            work = blame.describe_running(task)
            logger().warning("kernel_stuck", work=work, grace=grace)
        busy = self.queues.busy() or any(task.order is None for task in self.on_host)
        error = (DeviceLost if busy else Discarded)("the device closed before this finished")
        faults.fail_everything(self, Failure.known(error))
        self.driver_threads.abandon(error)
        self.foreign_threads.abandon(error)
        return busy or self.lost is not None

    def mute(self) -> None:
        """From now on, no thread or finalizer writes to the wake descriptor."""
        for inbox in self._inboxes:
            inbox.wake_fd = -1

    def release(self, *, stuck: bool) -> None:
        """Blocking. Nothing reads the wake descriptor any longer."""
        self.mute()
        with contextlib.ExitStack() as then:
            then.callback(os.close, self.wake_fd)
            if stuck:
                then.callback(leftovers.keep, self)
                self.queues.close(stuck=True)
            else:
                then.callback(leftovers.active.remove, self.backend.info)
                self.free_all()

    def free_all(self) -> None:
        """Blocking. Nothing is running."""
        try:
            self.resources.close()
        finally:
            self.queues.close(stuck=False)
