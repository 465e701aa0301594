"""A stream's RPC hook: where its kernels' printf goes, and who answers their `hs_call`."""

import inspect
import operator
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from hsastream.engine.rpc import Session
from hsastream.engine.task import Failure
from hsastream.errors import ArgumentError, Discarded
from hsastream.rpc.requests import CALL_FAILED, Call, Print
from hsastream.runtime.loops import as_failure, is_cancellation
from hsastream.runtime.loops.base import Spawned
from hsastream.runtime.runtime import HookCall, Runtime, hook_call

_MOST_UNHEARD, _MOST_UNHEARD_BYTES = 4096, 1 << 20  # beyond either, the kernel waits for the hook
_SECONDS_A_TURN = 0.001


# It takes the text, the stream, the kernel, and whether the text is for standard error.
Printer = Callable[[str, Any, Any, bool], object]
Handler = Callable[..., int | Awaitable[int | None] | None]


def _word(result: Any, opcode: int) -> int:
    if result is None:
        return 0
    if not hasattr(result, "__index__") or not -(2**63) <= operator.index(result) < 2**64:
        raise ArgumentError(
            f"the handler of opcode {opcode} must return a 64-bit integer or None, not {result!r}"
        )
    return operator.index(result)


class _Caller:
    """The task that calls a hook, or that answers one `hs_call`."""

    def __init__(self, runtime: Runtime, run: Callable[..., Any], done: Callable[..., Any]) -> None:
        self._runtime, self._done = runtime, done
        self.answer = CALL_FAILED
        self.answered = False
        self.task: Spawned = runtime.spawn(partial(run, self), self._end)
        runtime.hook_tasks += 1

    def _end(self) -> None:
        self._runtime.hook_tasks -= 1
        self._done(self)

    def enter(self) -> HookCall:
        hook_call.set(call := HookCall(self._runtime, self._runtime.loop.current_task()))
        return call

    def report(self, error: BaseException, session: Session) -> None:
        """Fails the launch with a hook's exception, and raises any part that cancels this task."""
        cancellation, rest = None, BaseExceptionGroup("", [error])
        if self.task.cancel_called:
            cancellation, rest = rest.split(self._runtime.loop.cancelled)  # type: ignore[assignment]
        if rest is not None:
            session.fail(as_failure(rest.exceptions[0], "a hook or handler"))
        if cancellation is not None:
            raise cancellation.exceptions[0] from None


class StreamHooks:
    """Messages reach the hook one at a time and in order. Each call gets a task of its own."""

    def __init__(
        self, runtime: Runtime, on_print: Printer | None, handlers: Mapping[int, Handler] | None
    ) -> None:
        if handlers is not None and not isinstance(handlers, Mapping):
            raise ArgumentError(f"handlers must map opcodes to functions, not be {handlers!r}")
        for opcode, handler in (handlers or {}).items():
            if not isinstance(opcode, int) or not 0 <= opcode < 2**32 or not callable(handler):
                raise ArgumentError(
                    f"handlers maps 32-bit opcodes to functions, not {opcode!r} to {handler!r}"
                )
        self._runtime, self._on_print, self._handlers = runtime, on_print, dict(handlers or {})
        self._context = copy_context()  # hooks see the variables of whoever opened the stream
        self._inbox: deque[tuple[Session, Print]] = deque()
        self._inbox_bytes = 0
        self._delivery: _Caller | None = None
        self._calls: dict[_Caller, Session] = {}
        self._stopped = False
        self._unwritable: Failure | None = None

    def behind(self) -> bool:
        return len(self._inbox) >= _MOST_UNHEARD or self._inbox_bytes >= _MOST_UNHEARD_BYTES

    def print(self, session: Session, request: Print) -> None:
        if self._on_print is None:
            self._write(session, request)
            return
        session.undelivered += 1
        self._inbox.append((session, request))
        self._inbox_bytes += len(request.text)
        if self._delivery is None:
            self._start_delivery()

    def _start_delivery(self) -> None:
        self._delivery = self._context.run(
            _Caller, self._runtime, self._deliver, self._end_delivery
        )

    def _next(self) -> tuple[Session, Print]:
        was_behind = self.behind()
        session, request = self._inbox.popleft()
        self._inbox_bytes -= len(request.text)
        if was_behind and not self.behind():
            self._runtime.engine.calls.wake()
        return session, request

    async def _deliver(self, caller: _Caller) -> None:
        deadline = time.perf_counter() + _SECONDS_A_TURN
        while self._inbox and (hook := self._on_print) is not None:
            session, request = self._next()
            text, call = request.text.decode(errors="replace"), caller.enter()
            try:
                result = hook(text, session.task.order.stream, session.kernel, request.stderr)
                if result is not None and inspect.isawaitable(result):
                    await result
            except BaseException as error:
                caller.report(error, session)
                if is_cancellation(error):  # its sender may be waiting, so a new task goes on
                    return
            finally:
                call.running = False
                session.delivered()
            if time.perf_counter() > deadline:
                await self._runtime.loop.checkpoint()
                deadline = time.perf_counter() + _SECONDS_A_TURN

    def _end_delivery(self, caller: _Caller) -> None:
        self._delivery = None
        if caller.task.cancel_called:
            self._flush()
        elif self._inbox:  # asyncio tells us a moment after the task has ended
            self._start_delivery()

    def _flush(self) -> None:
        """Output is never dropped: without a hook to take it, it is written out."""
        while self._inbox:
            session, request = self._next()
            self._write(session, request)
            session.delivered()

    def call(self, session: Session, request: Call) -> None:
        handler = self._handlers.get(request.opcode)
        refused = self._stopped or session.refused
        if handler is not None and not refused:
            handle = partial(self._handle, session, request, handler)
            done = partial(self._end_call, request)
            self._calls[self._context.run(_Caller, self._runtime, handle, done)] = session
            return
        if refused:
            self._abandon(session)
        else:
            session.abort(
                f"hs_call({request.opcode}) has no handler: give open_stream one in handlers="
            )
        request.answer(CALL_FAILED % 2**64)

    async def _handle(
        self, session: Session, request: Call, handler: Handler, caller: _Caller
    ) -> None:
        call = caller.enter()
        try:
            result = handler(*request.words)
            if inspect.isawaitable(result):
                result = await result
            caller.answer = _word(result, request.opcode)
            self._answer(request, caller)
        except BaseException as error:
            caller.report(error, session)
        finally:
            call.running = False

    def _answer(self, request: Call, caller: _Caller) -> None:
        if not caller.answered and self._runtime.engine.calls.wake_fd >= 0:
            caller.answered = True
            request.answer(caller.answer % 2**64)

    def _end_call(self, request: Call, caller: _Caller) -> None:
        session = self._calls.pop(caller)
        if not caller.answered:  # its own error, if it raised one, takes precedence
            self._abandon(session)
        self._answer(request, caller)

    def _abandon(self, session: Session) -> None:
        stream = session.task.order.stream
        what = f"a launch on {stream!r} was cancelled" if session.refused else f"{stream!r} closed"
        error = Discarded(f"{what} while its kernel was calling a handler")
        session.fail(Failure.known(error))

    def kernel_ended(self, session: Session) -> None:
        for caller, asker in self._calls.items():
            if asker is session and not caller.answered:
                caller.task.cancel()

    def refuse(self, session: Session) -> None:
        session.refused = True
        self.kernel_ended(session)

    def stop(self) -> None:
        self._stopped, self._on_print = True, None
        self._handlers, self._context = {}, Context()  # a stored error may keep the stream
        for caller, session in self._calls.items():
            if not caller.answered:
                self._abandon(session)
                caller.task.cancel()
        if self._delivery is not None:
            self._delivery.task.cancel()
            self._flush()

    def _write(self, session: Session, request: Print) -> None:
        file = sys.stderr if request.stderr else sys.stdout
        try:
            # In the context of whoever opened the device, Jupyter would show it under that cell.
            Context().run(file.write, request.text.decode(errors="replace"))
        except Exception as error:  # one error stands for all the launches that it spoils
            pending = self._unwritable if self._unwritable and not self._unwritable.raised else None
            self._unwritable = session.fail(pending or error)
