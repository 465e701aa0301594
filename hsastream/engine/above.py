"""What the engine asks of the layers above it."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from hsastream.engine.task import Task
from hsastream.native._launch import Span


class Owner(Protocol):
    """Joins the engine to an event loop."""

    device: object  # what users know it by
    future_of: Callable[[Task], object]  # what users know work in flight by

    def wait(self, task: Task, future: object = None) -> Awaitable[None]:
        """Waits until the Task is resolved, and raises its failure."""


class Adopt(Protocol):
    def __call__(self, value: object, /) -> Span | None:
        """The memory of another library's tensor, or None for anything else."""


def no_tensors(value: object, /) -> None:
    return None


class Observer:
    """Sees each submission, for a trace, a log or a check."""

    def submitted(self, task: Task) -> None:
        pass

    def printed(self, task: Task, text: bytes) -> None:
        pass

    def explain(self, suspects: list[Task], reason: str) -> str:
        """A fault's reason, with what this knows of the launches that may be at fault."""
        return reason
