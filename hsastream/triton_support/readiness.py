"""Whether a launch's data is ready for an autotuner's trials, which run ahead of the launch."""

from collections.abc import Iterable, Sequence
from typing import Any

from hsastream.engine.counter import Counter, Watch
from hsastream.engine.history import accesses
from hsastream.engine.task import WAITING, Task
from hsastream.native._launch import Span
from hsastream.runtime.runtime import runtime_of


class Untried(Exception):
    """The data is not ready for trials. `config` compiles, and serves for this launch alone."""

    def __init__(self, config: Any) -> None:
        self.config = config


async def wait_for_data(spans: Sequence[Span], conditions: Sequence[object]) -> bool:
    """False at once if a signal holds the data back, as the caller may be the one to set it.

    `conditions` are the Tasks and Counters that the launch follows besides the work on `spans`.
    """
    # A plain buffer is written only by work that the trials follow anyway.
    if not any(span.on_host or span.unordered or span.tensor is not None for span in spans):
        conditions = ()
    tasks = [each for each in conditions if isinstance(each, Task)]
    counters = [each for each in conditions if isinstance(each, Counter)]
    for counter in counters:
        counter.refresh()
    on_memory = [task for span in spans for task, _ in accesses(span)]
    if any(counter.value for counter in counters) or _held_by_signal([*tasks, *on_memory]):
        return False
    for task in tasks:
        await runtime_of(task.order.engine).wait_resolved(task)
    return all(task.failure is None for task in tasks)


def _held_by_signal(tasks: Iterable[Task]) -> bool:
    unseen, seen = list(tasks), set()
    while unseen:
        task = unseen.pop()
        if isinstance(task, Watch) and not task.finished():
            return True
        if task.state == WAITING and task not in seen:
            seen.add(task)
            unseen += task.predecessors()
    return False
