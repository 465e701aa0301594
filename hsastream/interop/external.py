"""Calls of other libraries, as work in a stream's order."""

import contextvars
import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from hsastream.abi import dlpack
from hsastream.args.refusals import describe, span_of, used_buffers
from hsastream.engine.counter import Counter
from hsastream.engine.ops import Kind, mark_op
from hsastream.engine.order import Order, span_times
from hsastream.engine.task import ON_HOST, QUEUED, Failure, Task
from hsastream.errors import ArgumentError, Discarded
from hsastream.interop.exports import Exports, declared
from hsastream.interop.foreign import handed_over
from hsastream.interop.libraries import CurrentStreams, Modes, thread_modes
from hsastream.native._launch import Op, Span, unwrap
from hsastream.runtime.runtime import Runtime, hook_call

Function = Callable[[Any], object]


class Calls:
    """What a device's external calls share."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._exports = runtime, runtime.part(Exports)
        self.current = CurrentStreams(runtime.engine.backend.dlpack_device)
        self.idle_streams: list[int] = []  # the vendor's, for calls that the host waits for

    def make(self, function: Function, reads: Any, writes: Any) -> Op:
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
        op.call = Call(self, function, [span for span, _ in accesses])
        op.tensors = [each for each in (*read, *written) if type(unwrap(each)) is not Span] or None
        return op


class Call:
    """Submits an external call.

    If the driver already has all that comes before it, the function runs at once, between two empty
    packets on one stream. Otherwise it is a fence, and runs when all that has finished.
    """

    def __init__(self, calls: Calls, function: Function, spans: list[Span]) -> None:
        self._calls, self._runtime, self._spans = calls, calls.runtime, spans
        self.function = function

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
        self,
        order: Order,
        op: Op,
        needs: list[Task] | None,
        counter: Counter | None,
        stream: int | None,
    ) -> Task:
        if not self._runtime.engine.backend.shares_streams:
            return self._defer(order, op, needs, counter)
        edge = mark_op(op.engine, op.subject, op.accesses)
        edge.keeps = op
        first: Task = order.submit(edge, needs, None, stream, True)
        if first.state == QUEUED and first.failure is None and handed_over(first):
            return self._run_now(order, edge, first, counter, stream or first.queue.consumer.stream)
        return self._defer(order, op, None, counter)

    def _run_now(
        self, order: Order, edge: Op, first: Task, counter: Counter | None, native: int
    ) -> Task:
        engine, failure = self._runtime.engine, None
        try:
            self.run(native)
        except Exception as error:
            failure = engine.new_failure(error)
        except BaseException:
            failure = Failure.known(Discarded(f"{edge.subject} was interrupted"))
            raise
        finally:
            last: Task = order.submit(edge, None, counter, native, True)
            if failure is not None:
                order.fail(last, failure)
                engine.settle()
        if last.timed:
            last.when_finished(partial(span_times, first, last))
        return last

    def _defer(
        self, order: Order, op: Op, needs: list[Task] | None, counter: Counter | None
    ) -> Task:
        runtime, context, modes = self._runtime, contextvars.copy_context(), thread_modes()
        fence = Op(op.engine, Kind.FENCE, op.subject, b"", op.accesses)
        fence.keeps = op
        task: Task = order.submit(fence, needs, counter, None, True)

        started = ran = False

        def end() -> None:
            if task.failure is None and not ran:
                order.withdraw(task, f"the device closed during {op.subject}")
            runtime.engine.complete(task)

        async def take_turn() -> None:
            nonlocal ran
            hook_call.set(None)  # a hook may have queued this call, but does not wait for it
            try:
                times = await self._run_and_wait(context, modes)
                task.times, ran = times if task.timed else None, True
            except Exception as error:
                if task.failure is None:  # else the device has closed, or was lost
                    order.fail(task, runtime.engine.new_failure(error))

        def look() -> None:
            nonlocal started
            if task.state == ON_HOST and not started:
                started = True
                runtime.spawn(take_turn, end)

        task.listen(look)
        look()
        return task

    async def _run_and_wait(
        self, context: contextvars.Context, modes: Modes
    ) -> tuple[float, float]:
        runtime, idle = self._runtime, self._calls.idle_streams
        backend = runtime.engine.backend

        def timed(native: int | None) -> tuple[float, float]:
            start = time.monotonic()
            with modes():
                context.run(self.run, native)
            return start, time.monotonic()

        if backend.dlpack_device[0] == dlpack.CPU:
            return await runtime.run_blocking(partial(timed, None), lambda _: None)
        await runtime.run_blocking(backend.prepare_export, lambda _: None)
        while not idle:
            await runtime.run_blocking(backend.new_stream, idle.append)
        stream = idle.pop()
        try:
            start, _ = timed(stream)
        finally:  # even a call that fails may have queued work, which its buffers must outlast
            wait = partial(backend.wait_for_stream, stream)
            await runtime.run_blocking(wait, lambda _: idle.append(stream))
        return start, time.monotonic()
