"""A sequence of launches, copies, fills and external calls, replayed for one call and future."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, final

from hsastream.api.external import External
from hsastream.api.kernel import Bound, Prepared, Unbound, refuse_unbound, with_accesses
from hsastream.api.public import Public
from hsastream.args.refusals import describe
from hsastream.engine.engine import Engine
from hsastream.engine.task import FINISHED, QUEUED, Task
from hsastream.errors import ArgumentError
from hsastream.graphs.joining import dependencies
from hsastream.graphs.placeholders import Values
from hsastream.graphs.plans import Plan, member_of
from hsastream.native._launch import Op, unwrap, wrap


class _WatchedCall:
    """An external call that knows whether this graph has made it yet."""

    def __init__(self, call: Any) -> None:
        self._call, self.run = call, call.run
        self._task: Task | None = None
        self._warm = False

    def warm(self) -> bool:
        if (task := self._task) is not None and task.state in (QUEUED, FINISHED):
            self._warm, self._task = task.failure is None, None
        return self._warm

    def __call__(self, *arguments: Any) -> Task:
        task: Task = self._call(*arguments)
        if not self.warm() and self._task is None:
            self._task = task
        return task


class Recording:
    """What a graph shares with all that `Graph.bind` makes of it."""

    def __init__(self, engine: Engine, launches: tuple[Bound | External, ...]) -> None:
        self.engine, self.launches = engine, launches
        self.description = f"<Graph of {len(launches)} launches>"
        self._steps = steps = list(_flatten([unwrap(launch) for launch in launches]))
        unbound = (step for step in steps if isinstance(step, Unbound))
        self.names = dict.fromkeys(name for step in unbound for name in step.names).keys()
        self.plan = Plan(engine, steps)
        calls = {step.op.call for step in steps if step.op.call is not None}
        self.uncaptured = calls if engine.backend.replays else set()

    def capture_when_warm(self) -> None:
        """A library sets itself up in its first call, in ways that cannot be captured."""
        scheduler = self.engine.scheduler
        scheduler.check_caller()
        if scheduler.closed or not all(call.warm() for call in self.uncaptured):
            return
        calls, self.uncaptured = self.uncaptured, set()
        while calls:
            plan = Plan(self.engine, self._steps, calls)
            if not plan.refused:
                self.engine.driver_threads.start(partial(self._build, plan))
                return
            calls -= plan.refused

    def _build(self, plan: Plan) -> None:
        """Blocking. Meanwhile, and for good if the driver refuses, each replay makes the calls."""
        if all(replay.build() for replay in plan.capturing):
            self.plan = plan


def _flatten(steps: Sequence[Prepared]) -> Iterable[Prepared]:
    """A copy between overlapping ranges is two steps. Each use of a call is a step of its own."""
    for step in steps:
        if step.op.parts:
            yield from (Prepared(part, step.description, ()) for part in step.op.parts)
        elif step.op.call is not None:
            op = with_accesses(step.op, [], [])
            op.call = _WatchedCall(op.call)
            yield Prepared(op, step.description, ())
        else:
            yield step


class Replayable(Prepared):
    """A recording, with a value for each of its placeholders or else with none."""

    def __init__(self, recording: Recording, values: Values) -> None:
        self.recording, self.values, self._plan = recording, values, recording.plan
        self.description, self.contents = recording.description, recording.launches
        if values or not recording.names:
            self.op = self._plan.make(values)

    def prepare(self, args: tuple[Any, ...], grid: Any, block: Any, shared: Any, uses: Any) -> Op:
        recording = self.recording
        if recording.names and not self.values:
            refuse_unbound(self.description, recording.names, "launch")
        if recording.uncaptured:
            recording.capture_when_warm()
        if (plan := recording.plan) is not self._plan:
            self.op, self._plan = plan.make(self.values), plan
        return super().prepare(args, grid, block, shared, uses)


@final
class Graph(Public[Replayable]):
    """Bound launches and external calls that `Stream.launch` takes at once: see `Device.graph`.

    A replay means the same as those launches made one by one. A graph keeps their buffers alive,
    and ``len(graph)`` counts them.
    """

    __slots__ = ()

    @property
    def launches(self) -> tuple[Bound | External, ...]:
        """Its launches, in order, as they were given."""
        return self._inner.contents

    @property
    def placeholders(self) -> tuple[str, ...]:
        """The names that `bind` has yet to be given."""
        return () if self._inner.values else tuple(self._inner.recording.names)

    @property
    def dependencies(self) -> list[tuple[int, ...]]:
        """For each launch, the indices of the earlier ones that it must follow."""
        return dependencies([member_of(unwrap(launch)) for launch in self.launches])

    def bind(self, /, **values: Any) -> "Graph":
        """The same graph with a value for each placeholder, for `Stream.launch` to take.

        Each value is checked as an argument of every launch that uses it. This graph stays as it
        is, so replays with different values may be in flight together.

        Raises:
          ArgumentError: if a name is missing or unknown, or a value does not fit.

        Example::

            await stream.launch(graph.bind(position=7, out=logits))
        """
        recording = self._inner.recording
        if values.keys() != recording.names or self._inner.values:
            wanted = ", ".join(self.placeholders) or "no values"
            raise ArgumentError(f"{self!r} takes {wanted}, but got {', '.join(values) or 'none'}")
        recording.engine.scheduler.check_open(allow_lost=True)
        return wrap(Graph, Replayable(recording, values), self._owner)

    def __len__(self) -> int:
        return len(self.launches)

    def __repr__(self) -> str:
        return self._inner.description


def make_graph(device: object, engine: Engine, launches: Iterable[Bound | External]) -> Graph:
    if not isinstance(launches, Iterable):
        raise ArgumentError(f"graph takes a list of bound launches, not {describe(launches)}")
    launches = tuple(launches)
    for launch in launches:
        if not isinstance(launch, Bound | External):
            raise ArgumentError(
                "graph takes what kernel.bind, bind_copy, bind_fill and external return, "
                f"not {describe(launch)}"
            )
        if unwrap(launch).op.device is not engine.scheduler:
            raise ArgumentError(f"{launch!r} was loaded on another device than {device!r}")
    return wrap(Graph, Replayable(Recording(engine, launches), {}), device)
