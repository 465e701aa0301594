"""Calls of other libraries, as work in a stream's order."""

import contextlib
import contextvars
import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import outcome

from hsastream.abi import dlpack
from hsastream.args.refusals import describe, span_of, used_buffers
from hsastream.engine.counter import Counter
from hsastream.engine.ops import Kind, mark_op
from hsastream.engine.order import Order, span_times
from hsastream.engine.task import ON_HOST, QUEUED, Failure, Task
from hsastream.engine.workers import Job
from hsastream.errors import ArgumentError, Discarded
from hsastream.interop.exports import Exports, declared
from hsastream.interop.foreign import ForeignStreams
from hsastream.interop.libraries import CurrentStreams, thread_modes
from hsastream.native._launch import Op, Span, unwrap
from hsastream.runtime.loops import as_failure, is_cancellation
from hsastream.runtime.runtime import Runtime

T = TypeVar("T")
Function = Callable[[Any], object]


class Calls:
    """What a device's external calls share."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._exports = runtime, runtime.part(Exports)
        self.foreign = runtime.part(ForeignStreams)
        self.current = CurrentStreams(runtime.engine.backend.dlpack_device)
        self.idle_streams: list[int] = []  # the vendor's, for calls that the host waits for

    def make(self, function: Function, reads: Any, writes: Any, *, capture: bool) -> Op:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise ArgumentError(
                f"external takes a plain function of the stream's handle, not {describe(function)}"
            )
        engine = self.runtime.engine
        read = used_buffers(engine, reads, "reads=")
        written = used_buffers(engine, writes, "writes=")
        accesses = []
        for values, writing in ((read, False), (written, True)):
            for value in values:
                span: Span = span_of(engine, value)
                if writing and span.read_only:
                    raise ArgumentError(f"writes=: {describe(value)} is read-only")
                accesses.append((span, span.launch_access(writing)))
        for value in (*read, *written):
            if type(unwrap(value)) is Span:  # the function may export it, from any thread
                self._exports.lend(unwrap(value))
        name = getattr(function, "__name__", type(function).__name__)
        op = Op(engine, Kind.CALL, f"external {name}", b"", accesses)
        op.call = Call(self, function, [span for span, _ in accesses], bool(capture))
        return op


class Call:
    """Submits an external call.

    If the driver already has all that comes before it, the function runs at once, between two empty
    packets on one stream. Otherwise it is a fence, and runs when all that has finished.
    """

    def __init__(self, calls: Calls, function: Function, spans: list[Span], capture: bool) -> None:
        self._calls, self._runtime, self._spans = calls, calls.runtime, spans
        self.function, self.capture = function, capture

    def run(self, native: int | None) -> None:
        token = declared.set(running := [self._spans])
        try:
            current = self._calls.current
            result = self.function(None) if native is None else current.run(self.function, native)
            if result is not None and inspect.iscoroutine(result):
                result.close()
                raise TypeError("an external call's function returned a coroutine, which never ran")
        finally:
            running.clear()
            declared.reset(token)

    def __call__(
        self, order: Order, op: Op, needs: list[Task] | None, counter: Counter | None
    ) -> Task:
        if not self._runtime.engine.backend.shares_streams:
            return self._defer(order, op, needs, counter)
        # Straight after the stream's own last work, it needs nothing of the backend's thread.
        if (last := order.last) is not None and last.state == QUEUED and last is last.queue.last:
            stream = last.queue.consumer.stream
            if (task := self.run_on(order, op, stream, needs, counter)) is not None:
                return task
        first: Task = order.submit(edge := self._edge(op), needs, None, True)
        ready = first.state == QUEUED and first.failure is None and not first.settles_on_host
        if ready and first.queue.consumer.hand_over(first.position):
            return self._run_now(order, edge, first, counter, first.queue.consumer.stream)
        return self._defer(order, op, None, counter)

    def run_on(
        self, order: Order, op: Op, stream: int, needs: list[Task] | None, counter: Counter | None
    ) -> Task | None:
        """None, with nothing done, unless that stream can be made to follow all before it."""
        first = order.submit_on(edge := self._edge(op), stream, needs)
        return first and self._run_now(order, edge, first, counter, stream)

    def _edge(self, op: Op) -> Op:
        edge = mark_op(op.engine, op.subject, op.accesses)
        edge.keeps, edge.call = op, self
        return edge

    def _run_now(
        self, order: Order, edge: Op, first: Task, counter: Counter | None, native: int
    ) -> Task:
        engine, failure = self._runtime.engine, None
        try:
            self.run(native)
        except BaseException as error:
            if not isinstance(error, Exception) and not is_cancellation(error):
                failure = Failure.known(Discarded(f"{edge.subject} was interrupted"))
                raise
            failure = engine.new_failure(as_failure(error, edge.subject))
        finally:
            last: Task = order.submit_on(edge, native, None, counter) or order.submit(
                edge, self._calls.foreign.mark_on_host(native), counter, True
            )
            if failure is not None:
                order.fail(last, failure)
                engine.settle()
        if last.timed:
            last.when_finished(partial(span_times, first, last))
        return last

    def _defer(
        self, order: Order, op: Op, needs: list[Task] | None, counter: Counter | None
    ) -> Task:
        fence = Op(op.engine, Kind.FENCE, op.subject, b"", op.accesses)
        fence.keeps = op
        task: Task = order.submit(fence, needs, counter, True)
        turn = _Turn(self._calls, self.run, task, op.subject)
        task.listen(turn.look)
        turn.look()
        return task


class _Turn:
    """Makes a call when its fence's turn comes, and finishes the fence when its work has ended.

    Jobs move it on. A task of the event loop could be cancelled from elsewhere, part way through.
    """

    def __init__(
        self, calls: Calls, run: Callable[[int | None], None], task: Task, name: object
    ) -> None:
        self._run, self._task, self._name = run, task, name
        self._loop, self._engine = calls.runtime.loop, calls.runtime.engine
        self._idle_streams = calls.idle_streams
        self._context, self._modes = contextvars.copy_context(), thread_modes()
        self._begun = False
        self._job: Job[Any] | None = None
        self._times = (0.0, 0.0)
        self._failure: Failure | None = None

    def look(self) -> None:
        if self._task.state != ON_HOST or self._job is not None:
            return
        if self._task.failure is not None:  # the device has closed, or was lost
            self._engine.complete(self._task)
        elif not self._begun:
            self._begun = True
            if self._engine.backend.dlpack_device[0] == dlpack.CPU:
                self._after(self._engine.foreign_threads.start(self._call_on_host), self._end)
            else:
                self._after(self._engine.driver_threads.start(self._take_stream), self._call_soon)

    def _after(self, job: Job[T], then: Callable[[T], object]) -> None:
        def finished() -> None:
            if self._job is not job:
                return
            self._job = None
            if isinstance(job.result, outcome.Error):
                self._fail(job.result.error)
                self._end(self._times[1])
            else:
                then(job.unwrap())

        self._job = job
        job.when_finished(finished)

    def _call(self, native: int | None) -> None:
        self._times = (time.monotonic(),) * 2
        with self._modes():
            self._context.run(self._run, native)

    def _call_on_host(self) -> float:
        """Blocking."""
        self._call(None)
        return time.monotonic()

    def _take_stream(self) -> int:
        """Blocking."""
        self._engine.backend.prepare_export()
        with contextlib.suppress(IndexError):
            return self._idle_streams.pop()
        return self._engine.backend.new_stream()

    def _call_soon(self, stream: int) -> None:
        """The function may use the device, so it cannot run in the middle of the engine's step."""
        self._loop.call_soon(partial(self._call_on_stream, stream))
        self.look()

    def _call_on_stream(self, stream: int) -> None:
        if self._task.failure is not None:
            return
        try:
            self._call(stream)
        except BaseException as error:
            self._fail(error)
        # Even a call that fails may have queued work, which its buffers must outlast.
        wait = partial(self._wait_for_stream, stream)
        self._after(self._engine.foreign_threads.start(wait, essential=True), self._end)

    def _wait_for_stream(self, stream: int) -> float:
        """Blocking."""
        if (wait := self._engine.backend.mark_stream(stream)) is not None:
            wait()
        self._idle_streams.append(stream)
        return time.monotonic()

    def _fail(self, error: BaseException) -> None:
        if self._failure is None and self._task.failure is None:
            self._failure = self._engine.new_failure(as_failure(error, self._name))

    def _end(self, when: float) -> None:
        task = self._task
        if self._failure is not None:
            task.order.fail(task, self._failure)
        elif task.timed:
            task.times = (self._times[0], when)
        self._engine.complete(task)
