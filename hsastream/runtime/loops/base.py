"""What the public classes need of an event loop."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar

from hsastream.engine.task import Task

T = TypeVar("T")


class Spawned(Protocol):
    @property
    def cancel_called(self) -> bool:
        """Whether we cancelled it. On asyncio, others can too, once it has begun."""

    def cancel(self) -> None: ...


class Spawn(Protocol):
    def __call__(
        self, function: Callable[[], Awaitable[object]], done: Callable[[], object]
    ) -> Spawned:
        """Starts a task. `done` is called as it ends, even if cancelled before it began."""


class Loop(ABC):
    """A *shielded* wait runs to its end, however it is cancelled.

    trio then delivers the cancellation at the next checkpoint. On asyncio the wait itself raises
    it, so a caller that has more to do must catch it, and raise it afterwards.
    """

    cancelled: type[BaseException]

    @abstractmethod
    def checkpoint(self) -> Awaitable[None]:
        """Lets other tasks run, and checks for cancellation."""

    @abstractmethod
    def checkpoint_if_cancelled(self) -> Awaitable[None]: ...

    @abstractmethod
    def call_soon(self, function: Callable[[], object]) -> None:
        """Calls it from the event loop, where nothing can cancel it. It must not raise."""

    @abstractmethod
    def sleep(self, seconds: float) -> Awaitable[None]: ...

    @abstractmethod
    async def run_all(self, functions: Iterable[Callable[[], Awaitable[object]]]) -> None:
        """Runs each in a task of its own, in a nursery or a task group."""

    @abstractmethod
    async def run_for(self, seconds: float, function: Callable[[], Awaitable[object]]) -> bool:
        """Whether it returned within the time, after which it is cancelled."""

    @abstractmethod
    async def park(self, task: Task) -> None:
        """Sleeps until the Task next changes. It may also wake for no reason."""

    @abstractmethod
    async def wait_finished(self, task: Task, seconds: float, *, shield: bool = False) -> None:
        """Waits for the Task, but no longer than this."""

    @abstractmethod
    async def run_in_thread(self, function: Callable[[], T], *, shield: bool = False) -> T:
        """Unless it is shielded, a cancelled caller leaves the thread to finish by itself."""

    @abstractmethod
    def serve(self, fd: int, step: Callable[[], object]) -> AbstractAsyncContextManager[Spawn]:
        """Calls `step` whenever the descriptor is readable, however cancelled the block may be.

        Leaving the block cancels the tasks that were spawned, and waits for them.
        """

    @abstractmethod
    def current_task(self) -> object: ...

    @abstractmethod
    def may_hold_up(self, task: object) -> bool:
        """Whether that task, whose context the current one has inherited, may be waiting for it."""
