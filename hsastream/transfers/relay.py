"""Copies that go on with no caller: between two devices, or out of an array that was set aside."""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from hsastream.engine.memory import BYTE
from hsastream.engine.order import Order
from hsastream.engine.task import WAITING, Failure, Task
from hsastream.errors import ClosedResourceError, Discarded
from hsastream.native._launch import Span
from hsastream.runtime.runtime import Runtime, hook_call, runtime_of
from hsastream.transfers import peers
from hsastream.transfers.chunked import CHUNK_BYTES, HostCopy, host_copy


async def between_devices(runtime: Runtime, order: Order, target: Span, source: Span) -> Task:
    """The caller waits for neither device. Each has a fence, held until the bytes have moved."""
    await runtime.caller().checkpoint()
    inward = target.engine is order.engine
    far = source if inward else target
    other = runtime_of(far.engine)
    other.caller()
    other.engine.check_open()
    labels = ("copy to another device", "copy from another device")
    near_copy = await host_copy(
        runtime, order, labels[inward], target if inward else source, writes=inward
    )
    with contextlib.ExitStack() as undo:
        undo.push(near_copy)
        far_order = Order(other.engine)
        far_copy = await host_copy(other, far_order, labels[not inward], far, writes=not inward)
        undo.pop_all()
    into, out_of = (near_copy, far_copy) if inward else (far_copy, near_copy)
    in_background(runtime, [into, out_of], partial(_carry, into, out_of))
    return near_copy.task


async def _carry(into: HostCopy, out_of: HostCopy) -> None:
    """In pieces, so that a device which closes or is lost ends it, and other copies get a turn."""
    whole, most = out_of.span.nbytes, 4 * CHUNK_BYTES
    direct = await peers.connect(into.span, out_of.span)
    between = np.empty(0 if direct else min(whole, most), BYTE)
    for start in range(0, whole, most):
        size = min(most, whole - start)
        if direct:
            await into.pull(out_of.span, start, size)
        else:
            await out_of.read(between[:size], start, BYTE)
            await into.write(between[:size], start, BYTE)


def in_background(
    runtime: Runtime, copies: list[HostCopy], transfer: Callable[[], Awaitable[None]]
) -> None:
    """Runs `transfer` once it is the turn of all these copies. They fail together."""
    _Background(runtime, copies, transfer).start()


class _Background:
    def __init__(
        self, runtime: Runtime, copies: list[HostCopy], transfer: Callable[[], Awaitable[None]]
    ) -> None:
        self._runtime, self._copies, self._transfer = runtime, copies, transfer
        self._tasks, self._decided = [copy.task for copy in copies], runtime.engine.fence()
        self._failure: Failure | None = Failure.known(Discarded("a device closed during a copy"))
        self._ended = False

    def start(self) -> None:
        self._spawned = self._runtime.spawn(self._run, self._done)

    def _first_failure(self) -> Failure | None:
        return next((task.failure for task in self._tasks if task.failure is not None), None)

    def _look(self) -> None:
        # After a failure of one, the turn of another may never come.
        if self._first_failure() or all(task.state != WAITING for task in self._tasks):
            self._runtime.engine.complete(self._decided)

    async def _run(self) -> None:
        hook_call.set(None)  # a hook may have queued this copy, but does not wait for it
        for task in self._tasks:
            task.listen(self._look)
        self._look()
        try:
            await self._runtime.wait_finished(self._decided)
            if not self._first_failure():
                for copy in self._copies:
                    await copy.begin()
                await self._transfer()
            self._failure = None
        except ClosedResourceError:
            pass  # the program closed the device itself, so the copy is merely discarded
        except Exception as error:
            self._failure = self._first_failure() or self._runtime.engine.new_failure(error)
        self._ended = True

    def _done(self) -> None:
        if not (self._ended or self._spawned.cancel_called):
            self.start()  # it was cancelled from elsewhere, but its fences still hold both sides
            return
        if (cause := self._first_failure() or self._failure) is not None:
            for task in self._tasks:
                task.order.fail(task, cause)
        for copy in self._copies:
            copy.__exit__(None, None, None)
