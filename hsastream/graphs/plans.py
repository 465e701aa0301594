"""Divides a graph's steps into the parts that are submitted."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from hsastream.backends.base import Replay
from hsastream.engine import queues
from hsastream.engine.engine import Engine
from hsastream.engine.history import WRITES
from hsastream.engine.ops import (
    Kind,
    has_moved,
    mark_op,
    parts_of,
    parts_op,
    pin_tensors,
    with_accesses,
)
from hsastream.engine.task import FINISHED, QUEUED, Task
from hsastream.errors import ArgumentError
from hsastream.graphs.placeholders import Values, frozen
from hsastream.graphs.replays import ReplayTemplate, one_by_one
from hsastream.graphs.templates import Template, TransferTemplate
from hsastream.log import logger
from hsastream.native._launch import Op, Span, unwrap

_LARGE_COPY = 256 << 10


class _WatchedCall:
    """An external call that knows whether this graph has made it yet."""

    def __init__(self, call: Any) -> None:
        self._call, self.run = call, call.run
        self._task: Task | None = None
        self._warm = False

    def run_on(self, *arguments: Any) -> None:
        """A graph's call waits to be submitted."""

    def warm(self) -> bool:
        if (task := self._task) is not None and task.state in (QUEUED, FINISHED):
            self._warm, self._task = task.failure is None, None
        return self._warm

    def __call__(self, *arguments: Any) -> Task:
        task: Task = self._call(*arguments)
        if not self.warm() and self._task is None:
            self._task = task
        return task


def _flatten(steps: Sequence[Template]) -> Iterator[Template]:
    """A copy between overlapping ranges is two steps, and each use of a captured call is one."""
    for step in steps:
        if step.op.kind == Kind.PARTS:
            yield from (Template(part, step.description) for part in step.op.parts)
        elif step.op.kind == Kind.CALL and step.op.call.capture:
            op = with_accesses(step.op, [])
            op.call = _WatchedCall(op.call)
            yield Template(op, step.description)
        else:
            yield step


def _fitting(steps: Sequence[Template]) -> Iterator[list[Template]]:
    """Runs that take at most a quarter of a ring and of its slab, so that each finds room."""
    run: list[Template] = []
    size, alignment = 0, max(step.op.alignment for step in steps)
    for step in steps:
        size += step.op.size + alignment
        if run and (len(run) == queues.RING_CAPACITY // 4 or size > queues.SLAB_BYTES // 4):
            yield run
            run, size = [], step.op.size + alignment
        run.append(step)
    yield run


def _stands_alone(step: Template, captured: Collection[object]) -> bool:
    """RPC is tied to its own launch, and a copy or a fill takes its size from its placeholder."""
    if step.op.kind == Kind.CALL:
        return step.op.call not in captured
    if any(hole.pack_struct for hole in step.holes):  # each value has buffers of its own
        return True
    return bool(step.op.rpc) or isinstance(step, TransferTemplate) or _crosses_the_bus(step.op)


def _crosses_the_bus(op: Op) -> bool:
    """In a backend's own graph a copy is a kernel, which is slower than a copy engine if large."""
    if op.kind != Kind.TRANSFER or not op.engine.backend.replays:
        return False
    spans = [span for span, _ in op.accesses]
    return spans[0].nbytes >= _LARGE_COPY and spans[0].on_host != spans[-1].on_host


class GraphTemplate(Template):
    """A graph. Its `parts` are replaced once, when its external calls have been captured."""

    advice = "launch"

    def __init__(self, engine: Engine, launches: tuple[Any, ...]) -> None:
        description = f"<Graph of {len(launches)} launches>"
        super().__init__(mark_op(engine, "an empty graph", []), description, launches)
        self.engine = engine
        self._join()

    def _join(self) -> None:
        launches = [unwrap(launch) for launch in self.contents]
        for launch in launches:
            launch.follow_tensors()
        self._steps = steps = list(_flatten(launches))
        self._tensors = [span for step in steps for span, _ in step.op.tensors or ()]
        self.names = tuple(dict.fromkeys(name for step in steps for name in step.names))
        self.parts = self._divide(())[0]
        calls = {step.op.call for step in steps if isinstance(step.op.call, _WatchedCall)}
        self.uncaptured = calls if self.engine.backend.replays else set()

    def follow_tensors(self) -> Op:
        if any(map(has_moved, self._tensors)):
            self._join()
        return self.op

    def _divide(
        self, captured: Collection[object]
    ) -> tuple[list[Template], dict[ReplayTemplate, list[Template]]]:
        """The parts, and the steps of those that hold calls. Any other calls are made each time."""
        parts: list[Template] = []
        capturing = {}
        for alone, group in groupby(self._steps, lambda step: _stands_alone(step, captured)):
            run = list(group)
            if alone or (len(run) == 1 and run[0].op.kind != Kind.CALL):
                parts += run
                continue
            for steps in [run] if self.op.engine.backend.replays else _fitting(run):
                parts.append(part := ReplayTemplate(self.op.engine, steps))
                if any(step.op.kind == Kind.CALL for step in steps):
                    capturing[part] = steps
        return parts, capturing

    def capture_when_warm(self) -> None:
        """A library sets itself up in its first call, in ways that cannot be captured."""
        self.engine.check_caller()
        if self.engine.closed or not all(call.warm() for call in self.uncaptured):
            return
        calls, self.uncaptured = self.uncaptured, set()
        while calls:
            parts, capturing = self._divide(calls)
            replays = {part.replay: steps for part, steps in capturing.items() if part.replay}
            refused = {steps[at].op.call for each, steps in replays.items() for at in each.refused}
            if not refused:
                self.engine.driver_threads.start(
                    partial(self._build, self._steps, parts, list(replays))
                )
                return
            calls -= refused

    def _build(self, steps: list[Template], parts: list[Template], replays: list[Replay]) -> None:
        """Blocking. Meanwhile, and for good if the driver refuses, each replay makes the calls."""
        if all(replay.build() for replay in replays) and steps is self._steps:
            self.parts = parts

    def bind(self, values: Values) -> Op:
        ops = [part.bind(values) for part in self.parts]
        op = parts_op(self.engine, ops[-1].subject if ops else self.op.subject, ops)
        if len(ops) > 1:
            op.steps = partial(one_by_one, self._steps, values)
        return op


class FilledTemplate(Template):
    """A graph that has a value for each of its placeholders."""

    names = ()
    _warned = False

    def __init__(self, graph: GraphTemplate, values: dict[str, Any]) -> None:
        self.description, self.contents = graph.description, graph.contents
        values = {name: frozen(value) for name, value in values.items()}
        self._graph, self._values, self._parts = graph, values, graph.parts
        self.op = graph.bind(values)
        pin_tensors(self.op)

    def remake(self) -> Op:
        self._graph.follow_tensors()
        self._parts = self._graph.parts
        return self._graph.bind(self._values)

    def follow_tensors(self) -> Op:
        try:
            return super().follow_tensors()
        except ArgumentError:
            if (op := self._on_old_memory()) is None:
                raise
            return op

    def _on_old_memory(self) -> Op | None:
        """For one launch, if the values that it writes have another dtype, and it writes no more.

        What it computes from their old bytes then reaches nothing that is still in use.
        """
        parts = parts_of(self.op)
        if any(part.hides or part.rpc or part.kind == Kind.CALL for part in parts):
            return None
        written = [span for part in parts for span, kind in part.accesses if kind & WRITES]
        moved = [span for span, _ in self.op.tensors or () if has_moved(span)]
        old = {id(span.tensor): span.pinned for span in moved if _was_converted(span)}
        names = [name for name, value in self._values.items() if id(value) in old]
        given = {id(self._values[name]) for name in names}
        if not given == _tensors_of(written) == _tensors_of(moved):
            return None
        op = self._graph.bind(self._values | {name: old[id(self._values[name])] for name in names})
        if not self._warned:
            self._warned = True
            logger().warning(
                "tensor_left_behind",
                placeholders=", ".join(names),
                reason="its dtype has changed, so the graph writes its old memory: bind it again",
            )
        return op

    def prepare(self, args: tuple[Any, ...], grid: Any, block: Any, shared: Any, uses: Any) -> Op:
        graph = self._graph
        if graph.uncaptured:
            graph.capture_when_warm()
        if (parts := graph.parts) is not self._parts:
            self.op, self._parts = graph.bind(self._values), parts
            pin_tensors(self.op)
        return super().prepare(args, grid, block, shared, uses)


def _tensors_of(spans: list[Span]) -> set[int]:
    return {id(span.tensor) for span in spans}


def _was_converted(span: Span) -> bool:
    """As by `module.half()`, while the memory that was bound is still there."""
    return span.tensor.dtype != span.pinned.dtype and not span.library.moved(span.pinned, span)
