"""Orders our work with the streams of the libraries whose tensors it uses.

Where the backend can, such work runs on the library's own current stream, and the call returns once
the driver has it. So that stream orders it both ways. Elsewhere the host waits: for the stream
before the work, and then for the work.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from hsastream.abi import dlpack
from hsastream.backends.base import Priority
from hsastream.engine.counter import Counter
from hsastream.engine.history import TRANSFER, WRITES, accesses
from hsastream.engine.ops import Kind, mark_op, parts_of
from hsastream.engine.order import Order
from hsastream.engine.task import FINISHED, QUEUED, Task
from hsastream.errors import ArgumentError, WouldBlock
from hsastream.interop.exports import Exports
from hsastream.interop.tensors import Argument, Strided, Tensors, is_tensor
from hsastream.native._launch import Allocation, Op, Span, unwrap
from hsastream.runtime.loops import protected
from hsastream.runtime.runtime import Runtime

_GLANCE_SECONDS = 0.001
_PATIENCE_SECONDS = 0.05  # that an external call waits for room, before it joins the backlog


def handed_over(task: Task) -> bool:
    """Whether the driver has it, so that what its stream is given next comes after it."""
    if task.state != QUEUED:
        return task.state == FINISHED
    return not task.settles_on_host and bool(task.queue.consumer.hand_over(task.position))


class Streams:
    """Those that some tensors' libraries had current, at one moment."""

    __slots__ = ("hidden", "imported", "shown")

    def __init__(self) -> None:
        self.shown: list[int] = []
        self.imported = False  # whether the work must follow the import stream
        self.hidden = False  # whether there is one that only the host can hold back


class ForeignStreams:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._tensors, self._exports = runtime.part(Tensors), runtime.part(Exports)
        self._backend = backend = runtime.engine.backend
        self._on_host = backend.dlpack_device[0] == dlpack.CPU
        self._markers: dict[int, Order] = {}  # by the stream that they run on

    def current(self, tensors: Iterable[Any], *, exported: bool = False) -> Streams:
        streams, last = Streams(), None
        for tensor in () if self._on_host else tensors:
            if type(tensor) is last:
                continue
            if type(tensor) is Strided:
                tensor = unwrap(tensor)
            library = self._tensors.library(tensor)
            if library.shows_stream:
                last = type(tensor)
                if (stream := library.stream()) not in streams.shown:
                    self._backend.check_stream(stream)
                    streams.shown.append(stream)
            elif not library.ready(tensor):
                if not exported:
                    self._tensors.export(tensor)
                streams.imported = True
                streams.hidden |= not library.immutable
        return streams

    def _to_follow(self, streams: Streams) -> list[int]:
        imports = self._backend.import_stream()
        return streams.shown + ([imports] if streams.imported and imports is not None else [])

    def _mark(self, stream: int, used: list[tuple[Span, int]]) -> Task:
        """A Task that finishes when another library's stream gets to where its end is now."""
        if (order := self._markers.get(stream)) is None:
            self._markers = {key: each for key, each in self._markers.items() if each.pending}
            order = self._markers[stream] = self._new_order()
        op = mark_op(order.engine, "wait for a tensor", used)
        task: Task = order.submit(op, None, None, stream, True)
        return task

    def _new_order(self) -> Order:
        """It may wait for long, so it must not hold up the device's own copies."""
        order = Order(self._runtime.engine, Priority.NORMAL)
        order.traceable = False
        return order

    async def wait_on_host(self, streams: Streams) -> None:
        for stream in self._to_follow(streams):
            wait = partial(self._backend.wait_for_stream, stream)
            await self._runtime.result(self._runtime.engine.foreign_threads.start(wait))

    def forget_raised(self, spans: Iterable[Span]) -> None:
        """A library writes its tensors without telling us, so a failure on one is raised once."""
        for span in spans:
            if type(span.allocation) is Argument and all(
                task.failure is None or task.failure.raised for task, _ in accesses(span)
            ):
                self._exports.forget_failures([span])

    def _obstacle(self, order: Order, op: Op, needs: list[Task] | None) -> Task | None:
        """What has to finish before the work is sure to go straight to the device."""
        shares = self._backend.shares_streams
        for part in parts_of(op):
            plan = order.plan(part, needs)
            for earlier in (plan.previous, *(plan.needs or ()), *(plan.follows or ())):
                if earlier is None:
                    continue
                if earlier.failure is not None and earlier.failure.raised:
                    if not earlier.finished():  # only then can its failure be forgotten
                        return earlier  # type: ignore[no-any-return]
                    self.forget_raised(span for span, _ in part.accesses)
                if earlier.state != FINISHED and not (
                    shares
                    and earlier.state == QUEUED
                    and not earlier.settles_on_host
                    and (earlier.queue is order.queue or earlier.queue.consumer.has_room())
                ):
                    return earlier  # type: ignore[no-any-return]
        return self._crowding(order)

    def _crowding(self, order: Order) -> Task | None:
        """Work to wait for, if the driver would not be given any more of this stream's."""
        if order.pending and order.queue and not order.queue.consumer.has_room():
            order.queues.reap()
            tasks: list[Task] = order.queue.tasks()
            if tasks and order.pending:
                return tasks[len(tasks) // 4]
        return order.room_maker() if order.full() else None

    def _start(
        self, order: Order, op: Op, needs: list[Task] | None, counter: Counter | None, on: Streams
    ) -> Task:
        """The caller has seen to it that there is room, or cannot wait for any."""
        task: Task = order.submit(op, needs, counter, on.shown[0] if on.shown else None, True)
        return task

    def _with_markers(self, needs: list[Task] | None, streams: Streams) -> list[Task]:
        others = self._to_follow(streams)[bool(streams.shown) :]
        return [*(needs or ()), *(self._mark(stream, []) for stream in others)]

    def _followed(self, task: Task, streams: Streams) -> bool:
        """Whether all that those libraries do from now on comes after the Task."""
        if task.state == FINISHED or not (streams.shown or streams.hidden or self._on_host):
            return True
        if streams.hidden or not self._backend.shares_streams or not handed_over(task):
            return False
        return len(streams.shown) == 1 or all(
            task.queue.consumer.hold_foreign_stream(stream, task.position)
            for stream in streams.shown[1:]
        )

    @protected
    async def submit(
        self,
        order: Order,
        op: Op,
        streams: Streams,
        needs: list[Task] | None = None,
        counter: Counter | None = None,
        *,
        shield: bool = False,
    ) -> Task:
        """As `Order.submit`, for an Op with `tensors`. Once it has submitted, it is shielded."""
        runtime = self._runtime
        order.check_open()
        on = streams
        if not self._backend.shares_streams:
            on = Streams()
            if not shield:
                runtime.check_not_in_hook()
                await self.wait_on_host(streams)
        elif streams.imported or len(streams.shown) > 1:
            needs = self._with_markers(needs, streams)
        while not shield and (obstacle := self._obstacle(order, op, needs)) is not None:
            runtime.check_not_in_hook()
            if order.failure is not None and not order.failure.raised:
                order.failure.throw()
            await runtime.wait_resolved(obstacle)
            if obstacle.failure is not None and not obstacle.finished():
                await runtime.wait_finished(obstacle)
            order.check_open()
        task = self._start(order, op, needs, counter, on)
        if not self._followed(task, streams):
            soon = self._backend.shares_streams and not streams.hidden
            await self._outlast(task, partial(self._followed, task, streams), soon=soon)
        if task.failure is not None:
            task.failure.throw()  # the library would go on to read what was not written
        return task

    async def _outlast(self, task: Task, safe: Callable[[], bool], *, soon: bool) -> None:
        """Holds a cancellation back until `safe`. With `soon`, that may be before the Task ends."""
        loop, cancelled = self._runtime.caller(), None
        try:
            while not safe():
                seconds = _GLANCE_SECONDS if soon and not task.settles_on_host else math.inf
                try:
                    await loop.wait_finished(task, seconds, shield=True)
                except loop.cancelled as error:
                    cancelled = error
            if cancelled is not None:
                raise cancelled
        finally:
            del cancelled  # its traceback refers to this frame

    async def submit_calls(
        self, order: Order, op: Op, needs: list[Task] | None, counter: Counter | None
    ) -> Task:
        """An external call that finds no room costs the device a pause, so it waits a little."""
        calls = any(part.kind == Kind.CALL for part in parts_of(op))
        if calls and not order.backlog and (crowding := self._crowding(order)) is not None:
            loop = self._runtime.caller()
            await loop.wait_finished(crowding, _PATIENCE_SECONDS)
        return await self._runtime.submit(order, op, needs, counter)

    def submit_nowait(
        self, order: Order, op: Op, needs: list[Task] | None, counter: Counter | None
    ) -> Task:
        order.check_open()
        streams = self.current(op.tensors or ())
        on_host = any(part.rpc or part.kind == Kind.CALL for part in parts_of(op))
        if not self._backend.shares_streams or streams.hidden or on_host:
            raise ArgumentError("this work on tensors may have to be waited for: `await` a launch")
        needs = self._with_markers(needs, streams)
        if self._obstacle(order, op, needs) is not None:
            raise WouldBlock("work on tensors has to wait for earlier work: `await` a launch")
        task = self._start(order, op, needs, counter, streams)
        while not self._followed(task, streams):
            self._runtime.step()
        if task.failure is not None:
            task.failure.throw()
        return task

    @protected
    async def import_tensor(self, tensor: Any) -> Span:
        """Notes the library's stream before it yields, while that is still the caller's."""
        runtime, tensors = self._runtime, self._tensors
        if not hasattr(tensor, "__dlpack__"):
            raise ArgumentError(f"expected a tensor with __dlpack__, not {type(tensor).__name__}")
        capsule = tensors.export(tensor)
        streams = self.current([tensor] if is_tensor(tensor) else [], exported=True)
        if dlpack.needs_import(capsule):
            await runtime.caller().run_in_thread(partial(dlpack.read, capsule))
        span = tensors.span(
            dlpack.read(capsule).contiguous(), tensors.library(tensor), capsule, Allocation
        )
        for task, _ in accesses(span):
            if task.failure is not None and task.failure.raised and task.state == QUEUED:
                await runtime.wait_finished(task)  # only then can its failure be forgotten
        self._exports.forget_failures([span])
        earlier = accesses(span)
        if not self._backend.shares_streams or any(task.failure for task, _ in earlier):
            await self.wait_on_host(streams)
        else:
            for stream in self._to_follow(streams):
                await self._stand_for_producer(stream, span, used=bool(earlier))
        await runtime.caller().checkpoint()
        return span

    async def _stand_for_producer(self, stream: int, span: Span, *, used: bool) -> None:
        """Records the library's pending work as a write, which our later work then follows."""
        writes = [(span, TRANSFER | WRITES)]
        marker = self._mark(stream, [] if used else writes)
        if used:  # the write waits for our earlier work, which the library's stream must not
            self._new_order().submit(mark_op(span.engine, "import", writes), [marker], None)
        await self._outlast(marker, partial(handed_over, marker), soon=True)
