"""A stream's RPC hook: where its kernels' printf goes, and who answers their `hs_call`."""

from __future__ import annotations

import inspect
import operator
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import trio
from trio.lowlevel import enable_ki_protection

from hsastream.errors import ArgumentError, Discarded
from hsastream.rpc.requests import CALL_FAILED, Call, Print
from hsastream.scheduler import faults
from hsastream.scheduler.talk import Conversation
from hsastream.scheduler.work import Failure, Work

if TYPE_CHECKING:
    from hsastream.kernel import Kernel
    from hsastream.stream import Stream

_MOST_UNHEARD, _MOST_UNHEARD_BYTES = 4096, 1 << 20  # beyond either, the kernel waits for the hook
_SECONDS_A_TURN = 0.001


class Message(NamedTuple):
    """One printf call of one work-item."""

    text: str
    stream: Stream
    kernel: Kernel
    stderr: bool


PrintHook = Callable[[Message], object]
Handler = Callable[..., int | Awaitable[int | None] | None]


def _word(result: Any, opcode: int) -> int:
    if result is None:
        return 0
    if not hasattr(result, "__index__") or not -(2**63) <= operator.index(result) < 2**64:
        raise ArgumentError(
            f"the handler of opcode {opcode} must return a 64-bit integer or None, not {result!r}"
        )
    return operator.index(result)


class Hooks:
    """Messages reach the hook one at a time and in order. Each call gets a task of its own."""

    def __init__(
        self, stream: Stream, on_print: PrintHook | None, handlers: Mapping[int, Handler] | None
    ) -> None:
        if on_print is not None and not callable(on_print):
            raise ArgumentError(f"on_print must be a function of one message, not {on_print!r}")
        if not isinstance(handlers, Mapping | None):
            raise ArgumentError(f"handlers must map opcodes to functions, not be {handlers!r}")
        for opcode, handler in (handlers or {}).items():
            if not isinstance(opcode, int) or not 0 <= opcode < 2**32 or not callable(handler):
                raise ArgumentError(
                    f"handlers maps 32-bit opcodes to functions, not {opcode!r} to {handler!r}"
                )
        self._stream, self._scheduler = stream, stream._scheduler
        self.on_print, self._handlers = on_print, dict(handlers or {})
        self._inbox: deque[tuple[Conversation, Print]] = deque()
        self._inbox_bytes = 0
        self._delivery: trio.CancelScope | None = None
        self._calls: dict[trio.CancelScope, Conversation] = {}
        self._stopped = False
        self._unwritable: Failure | None = None

    def behind(self) -> bool:
        return len(self._inbox) >= _MOST_UNHEARD or self._inbox_bytes >= _MOST_UNHEARD_BYTES

    def print(self, conversation: Conversation, request: Print) -> None:
        if self.on_print is None:
            self._write(conversation, request)
            return
        conversation.unheard += 1
        self._inbox.append((conversation, request))
        self._inbox_bytes += len(request.text)
        if self._delivery is None:
            self._delivery = trio.CancelScope()
            self._scheduler.start_hook(self._deliver, self._delivery, self.on_print)

    def _next(self) -> tuple[Conversation, Print]:
        was_behind = self.behind()
        conversation, request = self._inbox.popleft()
        self._inbox_bytes -= len(request.text)
        if was_behind and not self.behind():
            self._scheduler.poke()
        return conversation, request

    @enable_ki_protection
    async def _deliver(self, scope: trio.CancelScope, hook: PrintHook) -> None:
        try:
            with scope:
                while self._inbox:
                    await self._deliver_for_a_turn(hook)
                    await trio.lowlevel.checkpoint()
        finally:
            self._delivery = None
            self._flush()

    async def _deliver_for_a_turn(self, hook: PrintHook) -> None:
        deadline = time.perf_counter() + _SECONDS_A_TURN
        while self._inbox and time.perf_counter() < deadline:
            conversation, request = self._next()
            text = request.text.decode(errors="replace")
            try:
                result = hook(Message(text, self._stream, conversation.work.kernel, request.stderr))
                if (
                    result is not None
                    and inspect.isawaitable(result)
                    and not isinstance(result, Work)
                ):
                    await result
            except trio.Cancelled:
                raise
            except BaseException as error:
                conversation.fail(error)
            finally:
                conversation.heard()

    def _flush(self) -> None:
        """Output is never dropped: without a hook to take it, it is written out."""
        while self._inbox:
            conversation, request = self._next()
            self._write(conversation, request)
            conversation.heard()

    def call(self, conversation: Conversation, request: Call) -> None:
        handler = self._handlers.get(request.opcode)
        if handler is not None and not self._stopped:
            self._calls[scope := trio.CancelScope()] = conversation
            self._scheduler.start_hook(self._handle, scope, conversation, request, handler)
            return
        if self._stopped:
            self._abandon(conversation)
        else:
            reason = f"hs_call({request.opcode}) has no handler: give open_stream one in handlers="
            conversation.fail(faults.blame([conversation.work], reason))
        request.answer(CALL_FAILED % 2**64)

    @enable_ki_protection
    async def _handle(
        self, scope: trio.CancelScope, conversation: Conversation, request: Call, handler: Handler
    ) -> None:
        answer = CALL_FAILED
        try:
            with scope:
                if not scope.cancel_called:
                    result = handler(*request.words)
                    if inspect.isawaitable(result):
                        result = await result
                    answer = _word(result, request.opcode)
        except trio.Cancelled:
            raise
        except BaseException as error:
            conversation.fail(error)
        finally:
            del self._calls[scope]
            if self._scheduler.wake_fd >= 0:
                request.answer(answer % 2**64)

    def _abandon(self, conversation: Conversation) -> None:
        error = Discarded(f"{self._stream!r} closed while its kernel was calling a handler")
        conversation.fail(Failure.known(error))

    def hang_up(self, conversation: Conversation) -> None:
        for scope, caller in self._calls.items():
            if caller is conversation:
                scope.cancel()

    def stop(self) -> None:
        """Calls no hook from now on, and cancels those that are running."""
        self._stopped, self.on_print = True, None
        for scope, conversation in self._calls.items():
            self._abandon(conversation)
            scope.cancel()
        if self._delivery is not None:
            self._delivery.cancel()
            self._flush()

    def _write(self, conversation: Conversation, request: Print) -> None:
        file = sys.stderr if request.stderr else sys.stdout
        try:
            file.write(request.text.decode(errors="replace"))
        except Exception as error:  # one error stands for all the launches that it spoils
            pending = self._unwritable if self._unwritable and not self._unwritable.raised else None
            self._unwritable = conversation.fail(pending or error)
