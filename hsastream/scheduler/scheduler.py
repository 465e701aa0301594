"""One device's scheduling state, and the task that turns wake-ups into progress."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable
from threading import get_ident
from typing import Protocol, TypeVar

import outcome
import trio
from trio.lowlevel import enable_ki_protection

from hsastream.backends.base import Backend
from hsastream.errors import DeviceLost
from hsastream.native._core import lib
from hsastream.scheduler import faults
from hsastream.scheduler.lane import Lane
from hsastream.scheduler.pool import QueuePool
from hsastream.scheduler.talk import Switchboard
from hsastream.scheduler.work import Failure, Latch, Work

T = TypeVar("T")

LAUNCHES_PER_YIELD = 64


class Recorder(Protocol):
    def submitted(self, work: Work, after: Iterable[Work]) -> None: ...

    def printed(self, work: Work, text: bytes) -> None: ...


_open: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def _disown_in_child() -> None:
    for scheduler in _open:
        scheduler.forked = True
        for queue in scheduler.queues.all:
            queue.dead = True
            queue.hand_to(None)


os.register_at_fork(after_in_child=_disown_in_child)


class Scheduler:
    def __init__(self, backend: Backend, queues: QueuePool, wake_fd: int) -> None:
        self.backend, self.queues, self.wake_fd = backend, queues, wake_fd
        self.thread = queues.thread
        self.token = trio.lowlevel.current_trio_token()
        self.budget = LAUNCHES_PER_YIELD
        self.yields = 0  # by waiters: one that sees this move is not the only task
        self.blocked: dict[Lane, None] = {}  # the lanes with a backlog
        self.failures = 0  # a count, so that lanes look for new ones only when there are some
        self.lost: str | None = None
        self.closed = self.forked = False
        self.leaked: list[object] = []  # what kernels that never finished may still be using
        self.latches: weakref.WeakSet[Latch] = weakref.WeakSet()  # to fail if the device goes
        self.offloaded: set[Latch] = set()
        self.logs_launches = False
        self.recorder: Recorder | None = None
        self.switchboard = Switchboard(self)
        self.nursery: trio.Nursery | None = None  # of the service tasks
        self.hooks_started = 0  # and not yet ended, though some may not have run yet
        self.hook_tasks: set[trio.lowlevel.Task] = set()
        self._unraised: dict[Failure, None] = {}
        self._wake_all = False
        self._ready: dict[Lane, None] = {}
        self._pumping = False
        _open.add(self)

    def usable(self) -> bool:
        return not (self.closed or self.lost or self.forked) and get_ident() == self.thread

    def check_caller(self) -> None:
        if self.forked:
            raise RuntimeError(
                "this device was opened before a fork, and the child cannot use it: "
                'start processes with the "spawn" method, and open a device in each'
            )
        if get_ident() != self.thread:
            raise RuntimeError(
                "a device belongs to the thread that opened it: "
                "from another thread, call it through trio.from_thread"
            )

    def check_open(self, *, losing: bool = False) -> None:
        """With `losing`, the caller has yet to hear of the fault, and will by its futures."""
        if self.usable():
            return
        self.check_caller()
        if self.closed:
            raise trio.ClosedResourceError("the device is closed: use it inside its `async with`")
        if not losing:
            raise DeviceLost(f"the device was lost ({self.lost}): restart the process")

    def remember(self, failure: Failure) -> Failure:
        failure.ledger = self._unraised
        self._unraised[failure] = None
        return failure

    def new_failure(self, error: BaseException) -> Failure:
        return self.remember(Failure(error))

    def unraised(self) -> list[BaseException]:
        return list({id(failure.error): failure.error for failure in self._unraised}.values())

    def note_failure(self) -> None:
        """Any lane with a backlog may depend on it. They all look once, however many fail."""
        self.failures += 1
        if self.blocked and not self._wake_all:
            self._wake_all = True
            self.poke()

    def wake(self, lane: Lane) -> None:
        """Lanes are pumped later, one by one: a wake-up may come from inside another's pump."""
        if not self._ready and not self._pumping:
            self.poke()
        self._ready[lane] = None

    def poke(self) -> None:
        """Has `serve` go round again."""
        if self.wake_fd >= 0:
            os.eventfd_write(self.wake_fd, 1)

    def pump_ready(self) -> None:
        if self._pumping:
            return
        self._pumping = True
        try:
            while self._ready or self._wake_all:
                ready, self._ready = self._ready, {}
                if not ready:
                    ready, self._wake_all = dict(self.blocked), False
                for lane in ready:
                    lane.pump()
        finally:
            self._pumping = False

    @enable_ki_protection
    async def serve(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self.wake_fd)
            self.step()

    @enable_ki_protection
    def step(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.wake_fd)
        self._pumping = True
        for queue in self.queues.all:
            queue.reap()
            if not queue.dead and lib.hs_halted(queue.ring):
                faults.handle_halt(self, queue)
        self.switchboard.serve()
        self._pumping = False
        self.pump_ready()

    def has_ready(self) -> bool:
        return bool(self._ready) or self._wake_all

    def observed(self) -> bool:
        """Whether each launch has to be seen, which rules out the fast path."""
        return self.logs_launches or self.recorder is not None

    def start_hook(self, function: Callable[..., Awaitable[None]], *arguments: object) -> None:
        assert self.nursery is not None
        self.hooks_started += 1
        self.nursery.start_soon(self._run_hook, function, arguments)

    @enable_ki_protection
    async def _run_hook(
        self, function: Callable[..., Awaitable[None]], arguments: tuple[object, ...]
    ) -> None:
        self.hook_tasks.add(task := trio.lowlevel.current_task())
        try:
            await function(*arguments)
        finally:
            self.hook_tasks.remove(task)
            self.hooks_started -= 1

    def check_not_in_hook(self) -> None:
        task: trio.lowlevel.Task | None = trio.lowlevel.current_task()
        while task is not None and self.hook_tasks:
            if task in self.hook_tasks:
                raise RuntimeError(
                    "a hook or handler cannot wait for this device's work, which may be waiting "
                    "for it: pass the job to another task, through a channel"
                )
            task = task.parent_nursery.parent_task if task.parent_nursery else None

    def unfinished(self) -> list[Work]:
        self.queues.reap()
        published = [work for queue in self.queues.all for work in queue.works if work._lane]
        return (
            published
            + self.switchboard.unsettled()
            + [job.work for lane in self.blocked for job in lane.backlog]
        )

    def call_soon(self, function: Callable[[], object]) -> None:
        """Any thread, or a finalizer. Does nothing once the event loop has gone."""
        if not self.forked:
            with contextlib.suppress(trio.RunFinishedError):
                self.token.run_sync_soon(function, idempotent=True)

    @enable_ki_protection
    async def offload(
        self,
        function: Callable[[], T],
        then: Callable[[T], object] = lambda _: None,
        *,
        wait: bool = False,
    ) -> T:
        """Runs `function` on a thread, then `then` here, even if the caller is cancelled.

        The device waits for both before it frees anything. With `wait`, so does a caller who is
        cancelled or interrupted.
        """
        latch = Latch()
        results: list[outcome.Outcome[T]] = []

        def finish() -> None:
            self.offloaded.remove(latch)
            if isinstance(results[0], outcome.Value):
                then(results[0].value)
            latch._release()

        def deliver(result: outcome.Outcome[T]) -> None:
            results.append(result)
            self.call_soon(finish)

        trio.lowlevel.start_thread_soon(function, deliver, name="hsastream worker")
        self.offloaded.add(latch)
        try:
            await latch._changed()
        finally:
            if wait:
                with trio.CancelScope(shield=True):
                    await latch._wait_finished()
        return results.pop().unwrap()
