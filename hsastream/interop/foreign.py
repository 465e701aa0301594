"""Orders work on tensors with the streams of their libraries. It has its place from the call on.

Where the backend shares streams, a kernel that can start at once goes onto the library's own. Any
other work follows a mark in that stream, and runs in a ring. The library's stream then follows it,
or else the caller waits for it to end.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import outcome

from hsastream.abi import dlpack
from hsastream.backends.base import Priority
from hsastream.engine.counter import Counter
from hsastream.engine.history import OVERWRITE, WRITES, accesses
from hsastream.engine.ops import Kind, has_moved, mark_op, parts_of, pin_tensors
from hsastream.engine.order import Order
from hsastream.engine.task import FINISHED, QUEUED, WAITING, Task
from hsastream.errors import ArgumentError, WouldBlock
from hsastream.interop.cancelling import outlast, started_parts
from hsastream.interop.exports import Exports
from hsastream.interop.libraries import library_of
from hsastream.interop.tensors import DeviceTensors
from hsastream.native._launch import Allocation, Op, Span, bump_versions, release_tensors
from hsastream.runtime.loops import protected
from hsastream.runtime.runtime import Runtime

_PATIENCE_SECONDS = 0.05  # that an external call waits for room, before it joins the backlog


class Streams:
    """Those that some tensors' libraries had current, at one moment."""

    __slots__ = ("hidden", "imported", "shown")

    def __init__(self) -> None:
        self.shown: list[int] = []
        self.imported = False  # whether the work must follow the import stream
        self.hidden = False  # whether there is one that only the host can hold back


class _Accepted(NamedTuple):
    """Work that has its place in a stream. A graph may have a Task for each of its parts."""

    last: Task
    after: int  # the serial of the stream's Task before the first part
    retract: Callable[[], bool]  # takes it back, unless some of it has started

    def awaited(self) -> Task | None:
        """The last part that may still touch a tensor. One can fail while an earlier one runs."""
        if self.last.failure is None:
            return self.last
        return max(started_parts(self.last, self.after), key=attrgetter("serial"), default=None)


def _failed(span: Span) -> list[Task]:
    return [task for task, _ in accesses(span) if task.failure] if span.history.spoiled() else []


def _waits_for_the_host(order: Order, op: Op, needs: list[Task] | None) -> bool:
    earlier = (t for part in parts_of(op) for t in order.plan(part, needs).predecessors())
    return any(t.state != FINISHED and (t.state != QUEUED or t.settles_on_host) for t in earlier)


class ForeignStreams:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._engine = runtime, runtime.engine
        self._tensors, self._exports = runtime.part(DeviceTensors), runtime.part(Exports)
        self._backend = backend = runtime.engine.backend
        self._on_host = backend.dlpack_device[0] == dlpack.CPU

    def current(self, spans: Iterable[Span]) -> Streams:
        """To be asked before anything yields, and another task can make its own streams current."""
        streams, last = Streams(), None
        for span in () if self._on_host else spans:
            if (library := span.library) is last or span.tensor is None:
                continue
            if library.shows_stream:
                last = library
                if (stream := library.stream()) not in streams.shown:
                    streams.shown.append(stream)
            elif not library.ready(span.tensor):
                self._tensors.export(span.tensor)
                streams.imported = True
                streams.hidden |= not library.immutable
        return streams

    def current_for(self, op: Op) -> Streams:
        return self.current([span for span, _ in op.tensors or ()])

    def mark_on_host(self, stream: int) -> list[Task]:
        """What finishes when another library's stream gets to where its end is now, if anything."""
        if (wait := self._backend.mark_stream(stream)) is None:
            return []
        engine = self._engine
        fence, job = engine.fence(), engine.foreign_threads.start(wait, essential=True)

        def finished() -> None:
            if isinstance(job.result, outcome.Error) and fence.failure is None:
                fence.fail(engine.new_failure(job.result.error))
            engine.complete(fence)

        job.when_finished(finished)
        return [fence]

    def _new_order(self) -> Order:
        """It may wait for long, so it must not hold up the device's own copies."""
        order = Order(self._engine, Priority.NORMAL)
        order.traceable = False
        return order

    def _mark_on(self, order: Order, stream: int) -> Task | None:
        if not self._backend.shares_streams:
            return None
        return order.submit_on(mark_op(self._engine, "wait for a tensor", []), stream)

    def _marks(self, order: Order | None, streams: Streams) -> list[Task]:
        """What work has to follow. An Order that can follows the current streams by itself."""
        others = [s for s in streams.shown if order is None or not self._mark_on(order, s)]
        if streams.imported and (imports := self._backend.import_stream()) is not None:
            others.append(imports)
        marks = []
        for stream in others:
            mark = self._mark_on(self._new_order(), stream)
            marks += [mark] if mark else self.mark_on_host(stream)
        return marks

    async def wait_on_host(self, streams: Streams) -> None:
        for mark in self._marks(None, streams):
            await self._runtime.wait(mark)

    def take_in(self, op: Op) -> None:
        """The last step before work on tensors is queued."""
        for span, _ in op.tensors or ():
            if op.kind != Kind.CALL and has_moved(span):
                raise ArgumentError(f"{op.subject}: a tensor was given other memory meanwhile")
            # A library writes its tensors without telling us, so a failure on one is raised once.
            if (failed := _failed(span)) and all(t.failure and t.failure.raised for t in failed):
                self._exports.forget_failures([span])
        bump_versions(op)

    async def _outlast_raised(self, span: Span) -> None:
        """A failure can be forgotten only once its work has ended."""
        for task in _failed(span):
            if task.failure is not None and task.failure.raised and task.state != WAITING:
                await self._runtime.wait_finished(task)

    def follow(self, order: Order, streams: Streams) -> None:
        """Has all that the Order is given from now on follow those streams."""
        if marks := self._marks(order, streams):
            order.submit(mark_op(self._engine, "wait for a tensor", []), marks, None, True)

    def _at_once(
        self,
        order: Order,
        op: Op,
        streams: Streams,
        needs: list[Task] | None,
        count: Counter | None,
    ) -> Task | None:
        """On the library's own stream, if that can be."""
        if not self._backend.shares_streams or len(streams.shown) != 1 or streams.imported:
            return None
        if op.kind == Kind.CALL:
            return op.call.run_on(order, op, streams.shown[0], needs, count)  # type: ignore[no-any-return]
        hides = op.hides and not op.listed and order.queues.exposed
        if op.kind != Kind.KERNEL or op.rpc or hides or self._engine.observers:
            return None
        return order.submit_on(op, streams.shown[0], needs, count)

    def _in_turn(
        self,
        order: Order,
        op: Op,
        streams: Streams,
        needs: list[Task] | None,
        count: Counter | None,
    ) -> _Accepted:
        conditions = [*(needs or ()), *self._marks(order, streams)]
        replaced = [
            task
            for part in parts_of(op)
            for span, kind in part.accesses
            if kind & WRITES and span.history is not None
            for task, earlier in accesses(span)
            if earlier & WRITES
        ]
        before, after = order.accepted, order.last.serial if order.last else 0
        last: Task = order.submit(op, conditions, count, True)
        parts = order.accepted - before
        waiting = [task for task in islice(reversed(order.backlog), parts) if task.state == WAITING]
        for task in waiting:
            task.alone = True  # so that its tensors are checked just before it runs

        def retract() -> bool:
            if len(waiting) < parts or any(t.state != WAITING or t.failure for t in waiting):
                return False
            for task in waiting:
                order.retract(task, list(replaced))  # it stands for them in their histories
            if count is not None:
                count.forget(last)
            self._engine.settle()
            return True

        return _Accepted(last, after, retract)

    def _followed(self, task: Task, streams: Streams) -> bool:
        """Whether all that those libraries do from now on comes after the Task."""
        if task.state == FINISHED or not (streams.shown or streams.hidden or self._on_host):
            return True
        if streams.hidden or task.state != QUEUED or task.settles_on_host:
            return False
        hold = task.queue.consumer.hold_foreign_stream
        return self._backend.shares_streams and all(hold(s, task.position) for s in streams.shown)

    async def see_out(self, task: Task, streams: Streams) -> None:
        """Returns when those libraries may go on. It raises a failure that is known by then."""
        if not self._followed(task, streams):
            await self._runtime.wait_resolved(task)
        if task.failure is not None:
            task.failure.throw()  # the library would go on to read what was not written

    async def outlast(self, last: Task, after: int, streams: Streams, cause: BaseException) -> None:
        """A caller that has been cancelled may use its tensors next, as after any other return."""
        await outlast(self._runtime, last, after, partial(self._followed, last, streams), cause)

    def _crowding(self, order: Order, op: Op) -> Task | None:
        """Work to wait for, if the driver should not be given any more of this stream's."""
        if not order.pending or order.backlog or not self._backend.shares_streams:
            return None
        if order.pending < order.queues.borrowing_limit and (
            op.kind == Kind.KERNEL or order.queue.consumer.has_room()
        ):
            return None
        order.queues.reap()
        return order.room_maker() if order.pending else None

    @protected
    async def submit(
        self,
        order: Order,
        op: Op,
        streams: Streams,
        needs: list[Task] | None = None,
        count: Counter | None = None,
    ) -> Task:
        """As `Runtime.submit`, for an Op that `borrows`."""
        runtime = self._runtime
        order.check_open()
        if not self._backend.shares_streams:
            runtime.check_not_in_hook()
        if (crowding := self._crowding(order, op)) is not None:
            await runtime.wait_resolved(crowding)
        for span, _ in op.tensors or ():
            await self._outlast_raised(span)
        # A caller that waits for its own work cannot run ahead.
        while not (streams.shown or streams.hidden or self._on_host) and order.full():
            runtime.check_not_in_hook()
            await runtime.caller().park(order.room_maker())
        self.take_in(op)
        if (task := self._at_once(order, op, streams, needs, count)) is not None:
            if task.state == WAITING or task.failure is not None:
                await self.see_out(task, streams)
            release_tensors(op)
            return task
        accepted = self._in_turn(order, op, streams, needs, count)
        task = accepted.last
        if task.failure is None and self._followed(task, streams):
            (release_tensors if streams.shown else pin_tensors)(op)
            return task
        pin_tensors(op)
        try:
            while (part := accepted.awaited()) and not self._followed(part, streams):
                await (runtime.wait_finished if part.failure else runtime.wait_resolved)(part)
        except BaseException as error:
            if not accepted.retract() and (started := accepted.awaited()):
                await self.outlast(started, accepted.after, streams, error)
            raise
        if task.failure is not None:
            task.failure.throw()
        return task

    async def submit_calls(
        self, order: Order, op: Op, needs: list[Task] | None, count: Counter | None
    ) -> Task:
        """An external call that finds no room costs the device a pause, so it waits a little."""
        calls = any(part.kind == Kind.CALL for part in parts_of(op))
        if calls and (crowding := self._crowding(order, op)) is not None:
            await self._runtime.caller().wait_finished(crowding, _PATIENCE_SECONDS)
        return await self._runtime.submit(order, op, needs, count)

    def submit_nowait(
        self, order: Order, op: Op, needs: list[Task] | None, count: Counter | None
    ) -> Task:
        order.check_open()
        streams = self.current_for(op)
        on_host = any(part.rpc or part.kind == Kind.CALL for part in parts_of(op))
        if not self._backend.shares_streams or streams.hidden or on_host:
            raise ArgumentError("this work on tensors may have to be waited for: `await` a launch")
        busy = WouldBlock("work on tensors has to wait for earlier work: `await` a launch")
        if order.full() or self._crowding(order, op) or _waits_for_the_host(order, op, needs):
            raise busy
        self.take_in(op)
        if (task := self._at_once(order, op, streams, needs, count)) is None:
            task, _, retract = self._in_turn(order, op, streams, needs, count)
            if streams.shown and retract():
                raise busy
            while task.failure is None and not self._followed(task, streams):
                self._runtime.step()
            if task.failure is not None:
                task.failure.throw()
        (release_tensors if streams.shown else pin_tensors)(op)
        return task

    @protected
    async def import_tensor(self, tensor: Any) -> Span:
        """Notes the library's stream before it yields, while that is still the caller's."""
        runtime, tensors = self._runtime, self._tensors
        if not hasattr(tensor, "__dlpack__"):
            raise ArgumentError(f"expected a tensor with __dlpack__, not {type(tensor).__name__}")
        capsule, streams = tensors.export(tensor), Streams()
        library = library_of(tensor, self._backend.dlpack_device)
        if not self._on_host:
            streams.shown = [library.stream()] if library.shows_stream else []
            streams.imported = not library.shows_stream and not library.ready(tensor)
        marks = self._marks(None, streams)
        if dlpack.needs_import(capsule):
            await runtime.caller().run_in_thread(lambda: dlpack.read(capsule))
        span = tensors.span(tensor, dlpack.read(capsule).contiguous(), capsule, Allocation)
        await self._outlast_raised(span)
        self._exports.forget_failures([span])
        if _failed(span) or any(mark.order is None for mark in marks):
            for mark in marks:
                await runtime.wait(mark)
        elif marks:  # the library's pending work counts as a write
            self._new_order().submit(mark_op(self._engine, "import", [(span, OVERWRITE)]), marks)
        await runtime.caller().checkpoint()
        return span
