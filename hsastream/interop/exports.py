"""Memory shared with other libraries through DLPack, and its order with our own work."""

import time
import weakref
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from hsastream.abi import dlpack
from hsastream.backends.base import Backend
from hsastream.engine.history import WRITES, accesses
from hsastream.engine.memory import free_later, keeper
from hsastream.engine.resources import Code
from hsastream.engine.task import QUEUED, Task
from hsastream.errors import ArgumentError, DeviceLost
from hsastream.interop.forks import bequeath
from hsastream.interop.libraries import Place, lasting_stream, may_be_jax
from hsastream.native._launch import Allocation, History, Inbox, Span
from hsastream.runtime.loops import start_thread
from hsastream.runtime.runtime import Runtime
from hsastream.transfers.staging import host_view

_PAUSE_SECONDS = 0.01  # for a capture to end
_PER_THREAD_STREAM = 2

# Dropped exports, by a stream that may have been destroyed since. They outlive their device.
_parked: defaultdict[tuple[Place, int], list[Allocation]] = defaultdict(list)

# What an external call said that it reads and writes. The list is emptied when its function
# returns, as tasks that the function has started inherit this.
declared: ContextVar[list[list[Span]] | None] = ContextVar("declared", default=None)


def raise_if_spoiled(task: Task, kind: int) -> None:
    """A failed write is raised to every reader. A failed read spoils nothing, so is raised once."""
    if task.failure is not None and (kind & WRITES or not task.failure.raised):
        task.failure.throw()


class Exports:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._backend = runtime, runtime.engine.backend
        # Two imports may overlap, so all share one history, by address.
        self.foreign = History(0, 2**64 - 1)
        # Our own memory may come back as an import, and is then found among these.
        self._lent_starts: list[int] = []
        self._lent: dict[int, weakref.ref[Allocation]] = {}
        self._borrowers: dict[weakref.ref[Allocation], int] = {}
        self._returned: Inbox[weakref.ref[Allocation]] = Inbox(-1)
        self._consumers = weakref.WeakKeyDictionary[Allocation, tuple[Allocation, set[int]]]()
        self.on_lend: Callable[[], object] = lambda: None

    def lend(self, span: Span) -> None:
        """Keeps the memory valid for another library, even after the device has closed."""
        allocation, history = span.allocation, span.history
        if allocation.exported:
            return
        self._runtime.engine.check_open()
        allocation.exported = True
        self._runtime.pool.lent.add(allocation)
        self.on_lend()
        if span.on_host and history is not self.foreign and not self._backend.unified_memory:
            bequeath(allocation, history.start, history.end)
        if isinstance(allocation.owner, Code):
            allocation.owner.exported = True
        if history is not self.foreign and history.start not in self._forget_returned():
            insort(self._lent_starts, start := history.start)
            allocation.history = history
            self._lent[start] = lent = weakref.ref(allocation, self._returned.put)
            self._borrowers[lent] = start

    def _forget_returned(self) -> dict[int, weakref.ref[Allocation]]:
        while self._returned.items:
            start = self._borrowers.pop(self._returned.items.pop())
            del self._lent[start], self._lent_starts[bisect_left(self._lent_starts, start)]
        return self._lent

    def history_of(self, address: int, size: int) -> History:
        lent = self._forget_returned()
        if index := bisect_right(self._lent_starts, address):
            allocation = lent[self._lent_starts[index - 1]]()
            if allocation is not None and address + size <= allocation.history.end:
                history: History = allocation.history
                return history
        return self.foreign

    def forget_failures(self, spans: Iterable[Span]) -> None:
        """Another library writes its memory without telling us, and hands it to new tensors."""
        for span in spans:
            if span.history is self.foreign:
                self.foreign.forget_failures(span.address, span.nbytes)

    def place(self, span: Span) -> tuple[int, int]:
        return (dlpack.CPU, 0) if span.on_host else self._backend.dlpack_device

    def export(self, span: Span, stream: int | None, version: tuple[int, int] | None) -> Any:
        view = host_view(span, span.dtype, span.shape)
        view.flags.writeable = not span.read_only
        capsule = dlpack.write(view, self.place(span), version)
        if running := declared.get():
            _check_declared(span, running[0])
            return capsule  # it is the call's turn, and the memory was lent beforehand
        self._runtime.engine.check_open()
        self._runtime.engine.queues.reap()
        on_device = self.place(span)[0] != dlpack.CPU
        # Work that runs outside the vendor's streams can leave its writes in a cache that only
        # `prepare_export` empties. No wait of the consumer's would make up for that.
        theirs = stream == dlpack.NO_ORDERING and (self._backend.shares_streams or not on_device)
        for task, kind in accesses(span):
            ordered = theirs or (on_device and _order_on_device(task, stream))
            if not ordered and task.failure is None:
                self.block_until_finished(task)
            raise_if_spoiled(task, kind)
            if not ordered:
                self.block_until_finished(task)
        if on_device:
            self._backend.prepare_export()
        self.lend(span)
        if on_device and stream != dlpack.NO_ORDERING:
            self._keep_for(span.allocation, stream or dlpack.default_stream(self.place(span)))
        return capsule

    def _keep_for(self, allocation: Allocation, stream: int) -> None:
        """A library drops a tensor while its kernels still use it, and trusts its stream's order.

        So the memory stays out of the pool until that stream has caught up with the last drop.
        A stream that could be destroyed unseen is asked only when another export names it, much as
        its library's allocator waits for it to be used again. A wait for the whole device would
        spoil any capture.
        """
        place = self._backend.dlpack_device
        if stream == _PER_THREAD_STREAM:  # the default stream waits for that of every thread
            stream = dlpack.default_stream(place)
        if (handle := lasting_stream(stream, place)) is None and may_be_jax(stream, place):
            return
        if parked := _parked.get((place, stream)):
            _release(self._backend, stream, parked)
        if allocation not in self._consumers:
            self._runtime.pool.lent.add(held := keeper(allocation))
            self._consumers[allocation] = held, set()
        held, streams = self._consumers[allocation]
        if stream in streams:
            return
        streams.add(stream)
        if handle is None:
            weakref.finalize(allocation, _parked[place, stream].append, held).atexit = False
        else:
            free_later(allocation, _outlast, self._backend, stream, handle, held)

    def block_until_finished(self, task: Task) -> None:
        engine = self._runtime.engine

        def needs_a_hook() -> bool:
            running = (queue.task_at(0) for queue in engine.queues.all)
            sessions = (each.session for each in (task, *running) if each is not None)
            return bool(self._runtime.hook_tasks and any(sessions))

        if not task.finished() and not engine.block_until_finished(task, needs_a_hook):
            raise BufferError(
                "the buffer's pending work is waiting for a signal, a hook or another task, "
                "and an export cannot: `await buffer.wait_idle()` first"
            )


def _outlast(backend: Backend, stream: int, *_held: object) -> None:
    """Blocking."""
    with suppress(DeviceLost):
        while True:
            try:
                wait = backend.mark_stream(stream)
                return wait() if wait else None
            except ArgumentError:  # it is being captured
                time.sleep(_PAUSE_SECONDS)


def _release(backend: Backend, stream: int, parked: list[Allocation]) -> None:
    """Lets go of them when the stream, whose handle is valid just now, has caught up."""
    held = []
    with suppress(IndexError):  # other threads add to it, and take from it
        while True:
            held.append(parked.pop())
    try:
        if (wait := backend.mark_stream(stream)) is not None:
            start_thread(wait, lambda _: held.clear())
    except (ArgumentError, DeviceLost, RuntimeError):  # a capture, a fault, or no thread to be had
        parked += held


def _check_declared(span: Span, spans: list[Span]) -> None:
    end = span.address + span.nbytes
    if not any(
        each.address <= span.address and end <= each.address + each.nbytes for each in spans
    ):
        raise BufferError("an external call can use only the buffers in its reads= and writes=")


def _order_on_device(task: Task, stream: int | None) -> bool:
    if task.state != QUEUED or task.settles_on_host:
        return False
    task.want()
    return bool(task.queue.consumer.hold_foreign_stream(stream, task.position))
