"""The kinds of access to memory, as in `native/launch/launch.h`, whose `History` records them."""

from hsastream.engine.task import Task
from hsastream.native._launch import Span

WRITES, LAUNCH, UNORDERED, TRANSFER = 1, 0, 2, 4  # add WRITES to any of the other three
OVERWRITE = TRANSFER | WRITES  # it reads nothing, and writes every byte


def accesses(span: Span) -> list[tuple[Task, int]]:
    """The work on these bytes that has not finished, or that failed to write them."""
    found: list[tuple[Task, int]] = span.history.accesses(span.address, span.nbytes)
    return found
