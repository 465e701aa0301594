"""What all of a device's streams share: its condition, its failures, and what is due to be done."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any, Protocol

from hsastream.backends.base import Backend
from hsastream.engine.task import FINISHED, ON_HOST, Failure, Listener, Task
from hsastream.errors import ClosedResourceError, DeviceLost
from hsastream.native._launch import Inbox


class Observer(Protocol):
    """Sees each submission, for a trace or a log."""

    def submitted(self, task: Task) -> None: ...

    def printed(self, task: Task, text: bytes) -> None: ...


class Scheduler:
    """It also stands for the device: each Span and Op names the scheduler that it belongs to."""

    def __init__(
        self, backend: Backend, wake_fd: int, thread: int, future_of: Callable[[Task], object]
    ) -> None:
        self.backend = backend
        self.thread = thread  # the event loop's
        self.future_of = future_of
        self.owner: Any = None  # what joins it to an event loop, for the layer above to find
        # Gives a buffer on another library's tensor, and None for anything else.
        self.adopt: Callable[[object], Any] = lambda _: None
        # Gives a fault's reason with all that is known of the launches that may be at fault.
        self.explain: Callable[[list[Task], str], str] = lambda _, reason: reason
        self.calls: Inbox[Listener] = Inbox(wake_fd)  # from other threads
        self.lost: str | None = None
        self.closed = False
        self.forked = False
        self.observers: list[Observer] = []
        self.traced = False  # whether an observer needs the device's timestamps
        self.due: list[Task] = []  # whose listeners have something to hear
        self.ready: dict[Listener, None] = {}  # streams whose backlog may be able to move
        self.on_host: dict[Task, None] = {}  # work that the device must outlast, outside any ring
        self.backlogged: dict[Any, None] = {}  # the orders that have a backlog
        self.counters: weakref.WeakSet[Any] = weakref.WeakSet()  # to fail if the device goes
        self.settling = False
        self._unraised: dict[Failure, None] = {}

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
        failure.ledger = self._unraised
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
