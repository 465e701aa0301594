"""What several steps need of each other, and what they access when they are one Op."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hsastream.engine.history import LAUNCH, TRANSFER, WRITES, History
from hsastream.engine.resources import BYTE
from hsastream.engine.task import Task
from hsastream.graphs.placeholders import Hole
from hsastream.native import _launch
from hsastream.native._launch import Op, Segment, Span

Access = tuple[Span, int]

_ANYTHING = 2**63  # an address that no buffer has, which a step that might touch any writes


class Member(NamedTuple):
    """A step of a graph. Its Op has zeros in its holes."""

    op: Op
    holes: Sequence[Hole] = ()


def _may_touch_anything(member: Member) -> bool:
    """Eight bytes that are yet to be given may be the address of any buffer."""
    op = member.op
    if op.signature is None:
        return op.call is not None or not op.size
    return any(hole.size >= 8 for hole in member.holes) or op.signature.hides_addresses(op)


def dependencies(members: Sequence[Member]) -> list[tuple[int, ...]]:
    """For each step, the earlier ones that it must follow: its hazards, on its own stream."""
    memory = History([Segment(0, 2**64 - 1)])
    indices: dict[Task, int] = {}
    for index, member in enumerate(members):
        op = member.op
        ranges = [(span.address, span.nbytes, kind & WRITES) for span, kind in op.accesses]
        if op.signature is not None and op.signature.entry.hidden_state:
            ranges.append((_ANYTHING + id(op.subject.module), 1, WRITES))
        ranges.append((_ANYTHING, 1, _may_touch_anything(member) * WRITES))
        accesses = [
            (Span(None, None, memory, address, size, (), BYTE), LAUNCH | writes)
            for address, size, writes in ranges
        ]
        order = _launch.Order()
        order.task_type, order.backlog = Task, deque()
        order.hold(task := order.plan(Op(None, None, b"", accesses), None))
        indices[task] = index
    earlier = ({*(task.needs or ()), *(task.follows or ())} for task in indices)
    return [tuple(sorted(indices[task] for task in tasks)) for tasks in earlier]


class Ranges:
    """A set of addresses."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._bounds: list[int] = []  # a start, then its end, and so on
        for span in spans:
            self.add(span)

    def add(self, span: Span) -> None:
        if span.nbytes:
            bounds, start, end = self._bounds, span.address, span.address + span.nbytes
            first, last = bisect_left(bounds, start), bisect_right(bounds, end)
            bounds[first:last] = [start] * (1 - first % 2) + [end] * (1 - last % 2)

    def covers(self, span: Span) -> bool:
        after = bisect_right(self._bounds, span.address)
        return bool(after % 2) and span.address + span.nbytes <= self._bounds[after]

    def meets(self, span: Span) -> bool:
        after = bisect_right(self._bounds, span.address)
        return bool(after % 2) or after < bisect_left(self._bounds, span.address + span.nbytes)


def merge_accesses(steps: Iterable[list[Access]]) -> list[Access]:
    """Without repeats, or reads of what earlier steps have written: a replay renews those bytes."""
    found: dict[tuple[int, int, int], Access] = {}
    written, replaced = Ranges(), Ranges()  # by launches, and by copies and fills
    for accesses in steps:
        for span, given in sorted(accesses, key=lambda access: access[1] & WRITES):
            kind = given
            if replaced.covers(span) or (kind == LAUNCH and written.covers(span)):
                continue
            if kind == TRANSFER and written.covers(span):
                kind |= WRITES  # it still has to follow unordered launches
            found.setdefault((span.address, span.nbytes, kind), (span, kind))
            if given == LAUNCH | WRITES:
                written.add(span)
            elif given == TRANSFER | WRITES:
                replaced.add(span)
    return list(found.values())


def tensors_of(steps: Iterable[Op]) -> list[Any]:
    return list({id(each): each for step in steps for each in step.tensors or ()}.values())
