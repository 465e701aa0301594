"""A fixed sequence of launches, replayed for one call and one future."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import final

from hsastream.api.kernel import Bound, Prepared
from hsastream.api.public import Public
from hsastream.args.refusals import describe
from hsastream.backends.base import Step
from hsastream.engine import queues
from hsastream.engine.engine import Engine
from hsastream.engine.history import LAUNCH, WRITES, History
from hsastream.engine.resources import BYTE, Code
from hsastream.engine.task import Task
from hsastream.errors import ArgumentError
from hsastream.native import _launch
from hsastream.native._launch import Op, Segment, Span, unwrap, wrap

_ANYTHING = 2**63  # an address that no buffer has, which a launch that might touch any writes


def dependencies(steps: Sequence[Op]) -> list[tuple[int, ...]]:
    """For each launch, the earlier ones that it must follow: its hazards, on its own stream."""
    memory = History([Segment(0, 2**64 - 1)])
    indices: dict[Task, int] = {}
    for index, op in enumerate(steps):
        ranges = [(span.address, span.nbytes, kind & WRITES) for span, kind in op.accesses]
        if op.signature.entry.hidden_state:
            ranges.append((_ANYTHING + id(op.subject.module), 1, WRITES))
        ranges.append((_ANYTHING, 1, op.signature.hides_addresses(op) * WRITES))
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


def _accesses(steps: Sequence[Op]) -> list[tuple[Span, int]]:
    """Without repeats, or reads of what earlier steps have written: a replay renews those bytes."""
    found: dict[tuple[int, int, int], tuple[Span, int]] = {}
    written: list[int] = []  # the bounds of those ranges: a start, then its end, and so on
    for op in steps:
        for span, kind in sorted(op.accesses, key=lambda access: access[1] & WRITES):
            start, end = span.address, span.address + span.nbytes
            after = bisect_right(written, start)
            if kind != LAUNCH or not (after % 2 and end <= written[after]):
                found.setdefault((start, end, kind), (span, kind))
            if kind == LAUNCH | WRITES and span.nbytes:
                first, last = bisect_left(written, start), bisect_right(written, end)
                written[first:last] = [start] * (1 - first % 2) + [end] * (1 - last % 2)
    return list(found.values())


def _join(steps: Sequence[Op], image: bytes) -> Op:
    op = Op(steps[0].device, steps[-1].subject, image, _accesses(steps))
    op.steps = tuple(steps)
    op.alignment = max(step.alignment for step in steps)
    return op


def _fitting(steps: Sequence[Op]) -> Iterator[list[Op]]:
    """Runs that take at most a quarter of a ring and of its slab, so that each finds room."""
    run: list[Op] = []
    size, alignment = 0, max(step.alignment for step in steps)
    for step in steps:
        size += step.size + alignment
        if run and (len(run) == queues.RING_CAPACITY // 4 or size > queues.SLAB_BYTES // 4):
            yield run
            run, size = [], step.size + alignment
        run.append(step)
    yield run


def _parts(engine: Engine, steps: Sequence[Op]) -> Iterator[Op]:
    """A kernel that uses RPC is launched by itself, as its output is tied to its launch."""
    for uses_rpc, group in groupby(steps, lambda step: bool(step.rpc)):
        run = list(group)
        if uses_rpc or len(run) == 1:
            yield from run
        elif engine.backend.replays:
            entries, images = (op.signature.entry for op in run), (op.image for op in run)
            replay = engine.backend.replay(list(map(Step, entries, images, dependencies(run))))
            op = _join(run, replay.packet)
            op.keeps = engine.resources.keep(Code(replay))
            yield op
        else:
            for piece in _fitting(run):
                yield _join(piece, b"".join(step.image for step in piece))


@final
class Graph(Public[Prepared]):
    """Bound launches that `Stream.launch` takes in one call, made by `Device.graph`.

    A replay means the same as those launches made one by one. A graph keeps their buffers alive,
    and ``len(graph)`` counts them.
    """

    __slots__ = ()

    @property
    def launches(self) -> tuple[Bound, ...]:
        """Its launches, in order."""
        return self._inner.contents

    @property
    def dependencies(self) -> list[tuple[int, ...]]:
        """For each launch, the indices of the earlier ones that it must follow."""
        return dependencies([unwrap(bound).op for bound in self.launches])

    def __len__(self) -> int:
        return len(self.launches)

    def __repr__(self) -> str:
        return self._inner.description


def make_graph(device: object, engine: Engine, launches: Iterable[Bound]) -> Graph:
    if not isinstance(launches, Iterable):
        raise ArgumentError(f"graph takes a list of bound launches, not {describe(launches)}")
    launches = tuple(launches)
    for bound in launches:
        if not isinstance(bound, Bound):
            raise ArgumentError(f"graph takes what kernel.bind returns, not {describe(bound)}")
        if unwrap(bound).op.device is not engine.scheduler:
            raise ArgumentError(f"{bound!r} was loaded on another device than {device!r}")
    steps = [unwrap(bound).op for bound in launches]
    parts = tuple(_parts(engine, steps))
    if len(parts) == 1:
        op = parts[0]
    else:
        op = Op(engine.scheduler, steps[-1].subject if steps else "an empty graph", b"", [])
        op.parts, op.steps = parts or None, tuple(steps) or None
    return wrap(Graph, Prepared(op, f"<Graph of {len(steps)} launches>", launches), device)
