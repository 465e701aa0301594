"""Watches the bytes beside a slice, which belong to its buffer and so cannot be guards.

They are copied before a launch and after it. Those that other work may have written meanwhile are
left out, so the watch adds no order between streams.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from hsastream.debug.guards import Guards, Reading
from hsastream.engine.engine import Engine
from hsastream.engine.history import WRITES
from hsastream.engine.ops import Kind
from hsastream.engine.task import WAITING, Task
from hsastream.native._launch import Op, Span


def _written(op: Op) -> list[Span]:
    return [span for span, kind in op.accesses if kind & WRITES or span.unordered]


def _overlap(margin: Span, spans: Iterable[Span]) -> Iterator[slice]:
    for span in spans:
        start = span.address - margin.address
        if span.allocation is margin.allocation and -span.nbytes < start < margin.nbytes:
            yield slice(max(start, 0), start + span.nbytes)


class Margins:
    """Those of one launch, from when its turn comes. Each has the slice that it lies beside."""

    def __init__(
        self, engine: Engine, guards: Guards, task: Task, margins: list[tuple[Span, Span]]
    ) -> None:
        self._guards, self._task, self._margins = guards, task, margins
        self._others: dict[Task, tuple[bool, list[Span]]] = {}
        for other in (*engine.unfinished(), *engine.queues.in_flight()):
            self.note(other)
        self.before = self.read()

    def note(self, other: Task) -> None:
        """Takes any work that may run before the second reading ends."""
        if other is not self._task and not other.finished():
            held = other.op.kind in (Kind.KERNEL, Kind.TRANSFER)  # it writes nothing while it waits
            self._others[other] = held, _written(other.op)

    def read(self) -> Reading:
        return self._guards.copy([margin for margin, _ in self._margins])

    def _disturbed(self) -> list[Span]:
        others = self._others.items()
        ran = (spans for task, (held, spans) in others if not held or task.state != WAITING)
        return [span for spans in ran for span in spans]

    def unsure(self) -> list[Span]:
        """The slices beside which something else may have written."""
        disturbed = self._disturbed()
        return [
            span
            for margin, span in self._margins
            if margin.allocation.exported or any(_overlap(margin, disturbed))
        ]

    def overruns(self, after: Reading) -> Iterator[tuple[Span, int, int]]:
        """Each slice that was overrun, the first address that changed, and how many bytes did."""
        excused = [*_written(self._task.op), *self._disturbed()]
        readings = self._guards.contents(self.before), self._guards.contents(after)
        blamed: dict[int, tuple[int, Span, int]] = {}  # two slices can share a margin's bytes
        for (margin, span), old, new in zip(self._margins, *readings, strict=False):
            changed = old != new
            for part in _overlap(margin, excused):
                changed[part] = False
            if len(places := np.flatnonzero(changed)) and not margin.allocation.exported:
                first = margin.address + int(places[0])
                distance = max(span.address - first, first - span.address - span.nbytes)
                if first not in blamed or distance < blamed[first][0]:
                    blamed[first] = distance, span, len(places)
        return ((span, first, count) for first, (_, span, count) in blamed.items())
