"""The general path of a launch: anything that the generated fast path declines."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from hsastream import launch_log
from hsastream.backends.base import Talk
from hsastream.buffer import Buffer
from hsastream.errors import ArgumentError
from hsastream.future import Future
from hsastream.geometry import Grid, Size
from hsastream.graph import Batch, Graph
from hsastream.hooks import Hooks
from hsastream.kernel import Bound, Kernel, used_buffers
from hsastream.parameters import describe, is_collection
from hsastream.scheduler.lane import Lane
from hsastream.scheduler.queue import Queue
from hsastream.scheduler.talk import Conversation
from hsastream.scheduler.work import Work
from hsastream.signal import Signal

Launchable = Kernel | Bound | Graph
After = Iterable[Future | Signal] | Future | Signal


class Submission:
    """Making one makes every check. `submit` then cannot fail."""

    __slots__ = ("_after", "_hooks", "_lane", "_signal", "_target", "_used")

    def __init__(
        self,
        lane: Lane,
        hooks: Hooks,
        target: Launchable,
        args: tuple[Any, ...],
        geometry: tuple[Grid | None, Size | None, int],
        after: After | None,
        signal: Signal | None,
        uses: Iterable[Buffer] | None,
    ) -> None:
        lane.check_open()
        if not isinstance(target, (Kernel, Bound, Graph)):
            raise ArgumentError(f'expected a kernel, as from module["k"], not {describe(target)}')
        if target._scheduler is not lane.scheduler:
            raise ArgumentError(f"{target!r} is on another device than {lane.stream!r}")
        if isinstance(target, Kernel):
            target = Bound(target, args, *geometry)
        elif args or geometry != (None, None, 0):
            raise ArgumentError(f"{target!r} already has its arguments and geometry")
        if signal is not None and not isinstance(signal, Signal):
            raise ArgumentError(f"signal= takes a device.signal(...), not {describe(signal)}")
        self._lane, self._hooks, self._signal = lane, hooks, signal
        self._target: Bound | Graph = target
        self._after = [] if after is None else _conditions(after)
        self._used = used_buffers(lane.stream.device, uses)

    def submit(self) -> Future:
        needs = [wait._watch() if isinstance(wait, Signal) else wait for wait in self._after]
        if isinstance(self._target, Graph):
            future = self._submit_graph(self._target, needs)
        else:
            future = self._submit_part(self._target, needs, self._lane.timed())
        if self._signal is not None:
            self._signal._count(future)
        return future

    def _submit_graph(self, graph: Graph, needs: Sequence[Work]) -> Future:
        lane, timed = self._lane, self._lane.timed()
        parts: Sequence[Bound | Batch] = graph._timed_parts if timed else graph._parts
        if observed := lane.scheduler.observed():
            parts = graph.launches
        if not parts:
            lane.submit(empty := Future(), None, needs=needs)
            empty._times = (0.0, 0.0) if timed else None
            return empty
        first = last = self._submit_part(parts[0], needs, timed)
        for index in range(1, len(parts)):
            last = self._submit_part(
                parts[index], (), timed and (observed or index == len(parts) - 1)
            )
        if last is not first:
            last._began = first if timed else None
        return last

    def _submit_part(self, part: Bound | Batch, needs: Sequence[Work], timed: bool) -> Future:
        lane, future = self._lane, Future()
        future.kernel = part.kernel
        write, follows = partial(part._write, timed=timed), []
        if isinstance(part, Batch):
            future._kernels, future._one_packet = part.kernels, part.whole
        elif lane.scheduler.logs_launches:
            launch_log.record(part, lane.stream.name)
        if isinstance(part, Bound) and (talk := part._plan.talk):
            write = partial(self._write_talking, part, future, timed)
            if Talk.ALONE in talk:
                module = part.kernel.module
                follows, module._last_alone = [module._last_alone], future
        writes = part._writes + self._used
        lane.submit(
            future, write, writes, reads=part._reads, writes=writes, needs=needs, follows=follows
        )
        if timed:
            future._record_times()
        return future

    def _write_talking(self, bound: Bound, future: Future, timed: bool, queue: Queue) -> int:
        plan = bound._plan.connected(bound.kernel._entry, queue)
        if position := bound._write(queue, timed, plan):
            # What can fail on the host, or must be heard first, holds back what comes after it.
            hold = plan.talk != Talk.PRINTS or self._hooks.on_print is not None
            conversation = Conversation(future, self._hooks, hold=hold)
            self._lane.scheduler.switchboard.begin(queue, position, conversation)
        return position


def _conditions(after: After) -> list[Future | Signal]:
    conditions: list[Any] = list(after) if is_collection(after) else [after]
    for condition in conditions:
        if not isinstance(condition, (Future, Signal)):
            raise ArgumentError(f"after= takes futures and signals, not {describe(condition)}")
    return conditions
