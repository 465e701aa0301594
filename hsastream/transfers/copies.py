"""The way that each kind of copy is carried out."""

import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from hsastream.engine.ops import parts_op
from hsastream.engine.order import Order
from hsastream.engine.resources import BYTE
from hsastream.engine.task import WAITING, Failure, Task
from hsastream.errors import ArgumentError, ClosedResourceError, Discarded, Error
from hsastream.native._launch import Op, Span, unwrap
from hsastream.runtime.runtime import Runtime, hook_call, runtime_of
from hsastream.transfers import staging
from hsastream.transfers.staging import Array, HostCopy, assign, copy_op, temporary

STAGED_BYTES = 64 << 20  # what a stream stages ahead of the device without slowing its caller
_SECONDS_A_BYTE = 0.3e-9  # about what staging costs


def check_pair(target: object, source: object) -> tuple[Span | Array, Span | Array]:
    sides: list[Span | Array] = []
    for side in (target, source):
        if type(span := unwrap(side)) is not Span and not isinstance(side, np.ndarray):
            raise ArgumentError(f"copy takes buffers and NumPy arrays, not {type(side).__name__}")
        sides.append(span or np.asarray(side))
    into, out_of = sides
    if into.dtype != out_of.dtype and into.dtype.newbyteorder("=") != out_of.dtype.newbyteorder(
        "="
    ):
        raise ArgumentError(
            f"cannot copy {out_of.dtype} into {into.dtype}: convert with astype, or use view"
        )
    flat = into.nbytes == out_of.nbytes and min(len(into.shape), len(out_of.shape)) <= 1
    if into.shape != out_of.shape and not flat:
        raise ArgumentError(f"cannot copy the shape {out_of.shape} into {into.shape}")
    if into.read_only if isinstance(into, Span) else not into.flags.writeable:
        raise ArgumentError("cannot copy into a read-only array")
    return into, out_of


async def _host_copy(
    runtime: Runtime, order: Order, label: str, span: Span, *, writes: bool
) -> HostCopy:
    task = await runtime.submit(order, HostCopy.op(label, span, writes=writes))
    return HostCopy(runtime, order, task, span)


async def within_device(runtime: Runtime, target: Span, source: Span) -> Op:
    if abs(target.address - source.address) >= source.nbytes:
        return copy_op(target, source)
    between = await temporary(runtime, source.nbytes, "device")
    return parts_op(target.engine, "copy", [copy_op(between, source), copy_op(target, between)])


async def _stage(runtime: Runtime, target: Span, source: Array, label: str | None = None) -> Op:
    staged = await temporary(runtime, source.nbytes)
    await staging.put(runtime, staged, target.dtype, source)
    return copy_op(target, staged, label)


async def write_now(runtime: Runtime, order: Order, target: Span, source: Array) -> Task:
    """Returns once a new buffer holds the array."""
    if source.nbytes <= staging.CHUNK_BYTES and not staging.host_reaches(target):
        task = await runtime.submit(order, await _stage(runtime, target, source, "upload"))
        await runtime.wait(task)
        return task
    await runtime.caller().checkpoint()
    with await _host_copy(runtime, order, "upload", target, writes=True) as copy:
        await copy.begin()
        await copy.write(source)
    return copy.task


async def read(runtime: Runtime, order: Order, target: Array, source: Span) -> Task:
    runtime.check_not_in_hook()
    if source.nbytes > staging.CHUNK_BYTES or staging.host_reaches(source):
        await runtime.caller().checkpoint()
        with await _host_copy(runtime, order, "download", source, writes=False) as copy:
            await copy.begin()
            await copy.read(target)
        if copy.task.failure is not None:
            copy.task.failure.throw()
        return copy.task
    staged = await temporary(runtime, source.nbytes)
    task = await runtime.submit(order, copy_op(staged, source))
    await runtime.wait(task)
    await staging.get(runtime, target, staged, source.dtype)
    return task


class Writer:
    """A stream's copies out of arrays. None waits for the stream, which may wait for the caller."""

    def __init__(self, runtime: Runtime, order: Order) -> None:
        self._runtime, self._order = runtime, order
        self._staged: deque[tuple[Task, int]] = deque()
        self._staged_bytes = 0

    async def write(self, target: Span, source: Array) -> Task:
        runtime, order, size = self._runtime, self._order, source.nbytes
        await self._slow_down(size)
        if size <= STAGED_BYTES:
            task = await runtime.submit(order, await _stage(runtime, target, source))
        elif await self._falls_idle(target):
            with await _host_copy(runtime, order, "upload", target, writes=True) as copy:
                await copy.begin()
                await copy.write(source)
            return copy.task
        else:
            snapshot = np.empty(source.shape, source.dtype)
            await assign(runtime, snapshot, source)
            copy = await _host_copy(runtime, order, "upload", target, writes=True)
            _in_background(runtime, [copy], partial(copy.write, snapshot))
            task = copy.task
        self._staged.append((task, size))
        self._staged_bytes += size
        return task

    async def _falls_idle(self, target: Span) -> bool:
        """Waits for no longer than it would take to set the array aside."""

        def pending() -> list[Task]:
            tasks = [self._order.last, *(task for task, _ in target.history.accesses(target))]
            return [task for task in tasks if task is not None and not task.finished()]

        self._runtime.engine.queues.reap()
        if tasks := pending():
            await self._runtime.caller().wait_finished(tasks[0], target.nbytes * _SECONDS_A_BYTE)
        return not pending()

    async def _slow_down(self, size: int) -> None:
        """The further ahead the caller is, the longer this waits; but never for ever."""
        self._forget_finished()
        if self._staged and self._staged_bytes + size > STAGED_BYTES:
            patience = size * _SECONDS_A_BYTE * self._staged_bytes / STAGED_BYTES
            await self._runtime.caller().wait_finished(self._staged[0][0], patience)
            self._forget_finished()

    def _forget_finished(self) -> None:
        while self._staged and self._staged[0][0].finished():
            self._staged_bytes -= self._staged.popleft()[1]


async def between_devices(runtime: Runtime, order: Order, target: Span, source: Span) -> Task:
    """The caller waits for neither device. Each has a fence, and the host relays the bytes."""
    inward = target.engine is order.engine
    far = source if inward else target
    other = runtime_of(far.engine)
    other.caller()
    other.engine.check_open()
    labels = ("copy to another device", "copy from another device")
    near_copy = await _host_copy(
        runtime, order, labels[inward], target if inward else source, writes=inward
    )
    with contextlib.ExitStack() as undo:
        undo.push(near_copy)
        far_order = Order(other.engine)
        far_copy = await _host_copy(other, far_order, labels[not inward], far, writes=not inward)
        undo.pop_all()
    into, out_of = (near_copy, far_copy) if inward else (far_copy, near_copy)
    _in_background(runtime, [into, out_of], partial(_relay, into, out_of, source.nbytes))
    return near_copy.task


async def _relay(into: HostCopy, out_of: HostCopy, size: int) -> None:
    between = np.empty(min(size, 4 * staging.CHUNK_BYTES), BYTE)
    for start in range(0, size, max(len(between), 1)):
        chunk = between[: size - start]
        await out_of.read(chunk, start, BYTE)
        await into.write(chunk, start, BYTE)


def _in_background(
    runtime: Runtime, copies: list[HostCopy], transfer: Callable[[], Awaitable[None]]
) -> None:
    """Runs `transfer` once it is the turn of all these copies. They fail together."""
    tasks, decided = [copy.task for copy in copies], runtime.engine.fence()
    failure: Failure | None = Failure.known(Discarded("a device closed during a copy"))

    def first_failure() -> Failure | None:
        return next((task.failure for task in tasks if task.failure is not None), None)

    def look() -> None:
        # After a failure of one, the turn of another may never come.
        if first_failure() or all(task.state != WAITING for task in tasks):
            runtime.engine.complete(decided)

    async def run() -> None:
        nonlocal failure
        hook_call.set(None)  # a hook may have queued this copy, but does not wait for it
        for task in tasks:
            task.listen(look)
        look()
        await runtime.wait_finished(decided)
        try:
            if not first_failure():
                for copy in copies:
                    await copy.begin()
                await transfer()
            failure = None
        except ClosedResourceError:
            pass  # the program closed the device itself, so the copy is merely discarded
        except Error as error:
            failure = first_failure() or runtime.engine.new_failure(error)

    def done() -> None:
        if (cause := first_failure() or failure) is not None:
            for task in tasks:
                task.order.fail(task, cause)
        for copy in copies:
            copy.__exit__(None, None, None)

    runtime.spawn(run, done)
