"""What several steps need of each other, and what they access when they are one Op."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

from hsastream.engine.history import LAUNCH, TRANSFER, WRITES
from hsastream.engine.memory import BYTE
from hsastream.engine.ops import Access, Kind
from hsastream.engine.task import Task
from hsastream.graphs.templates import Template
from hsastream.native import _launch
from hsastream.native._launch import History, Op, Span

_ANYTHING = object()  # every step reads this, and one that might touch any memory writes it


def _may_touch_anything(step: Template) -> bool:
    """Eight bytes that are yet to be given may be the address of any buffer."""
    op = step.op
    if op.kind != Kind.KERNEL:
        return op.kind != Kind.TRANSFER or bool(step.names)
    return op.hides or any(hole.size >= 8 for hole in step.holes)


def dependencies(steps: Sequence[Template]) -> list[tuple[int, ...]]:
    """For each step, the earlier ones that it must follow: its hazards, on its own stream.

    The engine's own rule finds them, in blank histories that stand for the real ones.
    """
    blank: defaultdict[int, History] = defaultdict(lambda: History(0, 2**64 - 1))
    indices: dict[Task, int] = {}
    for index, step in enumerate(steps):
        op = step.op
        used: list[tuple[object, int, int, int]] = [
            (span.history, span.address, span.nbytes, kind & WRITES) for span, kind in op.accesses
        ]
        if op.kind == Kind.KERNEL and op.signature.entry.hidden_state:
            used.append((op.subject.module, 0, 1, WRITES))
        used.append((_ANYTHING, 0, 1, _may_touch_anything(step) * WRITES))
        accesses = [
            (Span(None, None, blank[id(memory)], start, size, (), BYTE), LAUNCH | writes)
            for memory, start, size, writes in used
        ]
        order = _launch.Order(op.engine)
        order.hold(task := order.plan(Op(None, Kind.FENCE, None, b"", accesses), None))
        indices[task] = index
    earlier = ({*(task.needs or ()), *(task.follows or ())} for task in indices)
    return [tuple(sorted(indices[task] for task in tasks)) for tasks in earlier]


class Ranges:
    """A set of bytes, each known by its history and its address."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        # By the identity of a history: a start, then its end, and so on.
        self._bounds: dict[int, list[int]] = {}
        for span in spans:
            self.add(span)

    def add(self, span: Span) -> None:
        if span.nbytes:
            bounds = self._bounds.setdefault(id(span.history), [])
            start, end = span.address, span.address + span.nbytes
            first, last = bisect_left(bounds, start), bisect_right(bounds, end)
            bounds[first:last] = [start] * (1 - first % 2) + [end] * (1 - last % 2)

    def covers(self, span: Span) -> bool:
        bounds = self._bounds.get(id(span.history), [])
        after = bisect_right(bounds, span.address)
        return bool(after % 2) and span.address + span.nbytes <= bounds[after]

    def meets(self, span: Span) -> bool:
        bounds = self._bounds.get(id(span.history), [])
        after = bisect_right(bounds, span.address)
        return bool(after % 2) or after < bisect_left(bounds, span.address + span.nbytes)


def merge_accesses(steps: Iterable[list[Access]]) -> list[Access]:
    """Without repeats, or reads of what earlier steps have written: a replay renews those bytes."""
    found: dict[tuple[int, ...], Access] = {}
    written, replaced = Ranges(), Ranges()  # by launches, and by copies and fills
    for accesses in steps:
        for span, given in sorted(accesses, key=lambda access: access[1] & WRITES):
            kind = given
            if replaced.covers(span) or (kind == LAUNCH and written.covers(span)):
                if span.tensor is not None:  # its library still has to be ordered with
                    found.setdefault((id(span.tensor), kind), (span.derive(0, 0, (), BYTE), kind))
                continue
            if kind == TRANSFER and written.covers(span):
                kind |= WRITES  # it still has to follow unordered launches
            place = id(span.history), span.address, span.nbytes
            found.setdefault((*place, id(span.tensor), kind), (span, kind))
            if given == LAUNCH | WRITES:
                written.add(span)
            elif given == TRANSFER | WRITES:
                replaced.add(span)
    return list(found.values())
