"""Streams: work that runs in the order it was queued."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, final

import numpy as np

from hsastream.api.buffer import Buffer
from hsastream.api.external import External
from hsastream.api.future import Future
from hsastream.api.graph import Graph
from hsastream.api.kernel import Bound, Kernel
from hsastream.api.message import PrintHook, printer
from hsastream.api.signal import Signal
from hsastream.api.triton_kernel import TritonKernel
from hsastream.args.geometry import Grid, Size
from hsastream.args.refusals import as_listed, as_tuple, describe
from hsastream.args.structs import leaves
from hsastream.backends.base import Priority
from hsastream.engine.counter import Counter
from hsastream.engine.history import OVERWRITE, TRANSFER
from hsastream.engine.ops import Access, Kind
from hsastream.engine.order import Order
from hsastream.engine.reuse import Rehearsal, place
from hsastream.engine.task import FINISHED, WAITING, Task
from hsastream.errors import ArgumentError, WouldBlock
from hsastream.interop.copying import copy_tensors
from hsastream.interop.foreign import ForeignStreams
from hsastream.interop.tensors import is_tensor
from hsastream.log import debugging, logger
from hsastream.native._launch import Op, Span, any_tentative, unwrap, wrap
from hsastream.public import Public
from hsastream.runtime.hooks import Handler, StreamHooks
from hsastream.runtime.loops import TRIO, protected
from hsastream.runtime.runtime import Runtime
from hsastream.transfers import copies
from hsastream.transfers.fills import fill_op, pattern_for
from hsastream.transfers.relay import between_devices
from hsastream.transfers.staging import Array
from hsastream.triton_support.launch import Call, Unplanned

if TYPE_CHECKING:
    from hsastream.api.device import Device

_PARTS = int(Kind.PARTS)  # an enum is slow to look up

check_trio = TRIO.checkpoint_if_cancelled

Launchable = Kernel | TritonKernel | Bound | Graph | External
After = Iterable[Future | Signal] | Future | Signal


@final
@dataclass(frozen=True)
class StreamStatistics:
    """What `Stream.statistics` returns.

    Attributes:
      in_flight: Work that has been handed to the device, and has not finished.
      backlog: Work that has been accepted, and is waiting on the host.
    """

    in_flight: int
    backlog: int


class StreamOrder(Order):
    """What few streams need is made on first use."""

    runtime: Runtime
    name: str
    logged = False
    _stream: Callable[[], Stream | None] = staticmethod(lambda: None)

    @cached_property
    def hooks(self) -> StreamHooks:  # type: ignore[override]
        return StreamHooks(self.runtime, None, None)

    @cached_property
    def foreign(self) -> ForeignStreams:
        return self.runtime.part(ForeignStreams)

    @cached_property
    def writer(self) -> copies.Writer:
        return copies.Writer(self.runtime, self)

    @property
    def stream(self) -> Stream:
        """Held weakly, as a cycle would leave every closed stream to the collector."""
        if (stream := self._stream()) is None:
            self._stream = weakref.ref(stream := wrap(Stream, self, self.runtime.device))
        return stream

    def rehearsal(self, kernel: Launchable | Call, *options: Any) -> Rehearsal:
        def rehearse(args: tuple[Any, ...]) -> Iterable[Access]:
            inner: Any = unwrap(kernel)
            if not isinstance(kernel, Call):
                op = inner.prepare(args, *options)
            else:  # a hook must run once for each launch
                op = None if kernel.source.hooked else kernel.prepare(self.engine, args, *options)
            return op.accesses if type(op) is Op else ()

        if type(kernel) is not Call:
            _check_launchable(kernel)
        self.check_open()
        return rehearse

    async def place(self, values: tuple[Any, ...], rehearse: Rehearsal) -> None:
        """As `reuse.place`, and the pool grows without blocking the loop."""
        await self.runtime.caller().checkpoint_if_cancelled()
        unplaced = place(values, rehearse, self)
        # While this waited, another task could change a tensor's current stream.
        if not any(map(is_tensor, leaves(values))):
            for tentative in unplaced:
                await self.runtime.find_block(tentative)

    def copy(
        self, target: Span | Array, source: Span | Array, check: copies.Check | None = None
    ) -> Awaitable[Task]:
        runtime, engine = self.runtime, self.engine
        if not isinstance(target, Span):
            if isinstance(source, Span) and source.engine is engine:
                return copies.read(runtime, self, target, source, check)
        elif not isinstance(source, Span):
            if target.engine is engine:
                return self.writer.write(target, source)
        elif target.engine is source.engine is engine:
            return runtime.submit(self, copies.within_device(target, source))
        elif engine in (target.engine, source.engine):
            return between_devices(runtime, self, target, source)
        raise ArgumentError("one side of a copy must be a Buffer on the stream's own device")


def _copy_accesses(sides: tuple[Any, ...]) -> list[Access]:
    kinds = zip(sides, (OVERWRITE, TRANSFER), strict=False)
    return [(side, kind) for side, kind in kinds if type(side) is Span]


def _conditions(after: After | None, signal: Signal | None) -> tuple[list[Task], Counter | None]:
    if signal is not None and type(signal) is not Signal:
        raise ArgumentError(f"signal= takes a device.signal(...), not {describe(signal)}")
    needs = []
    for condition in as_tuple(after):
        if type(condition) is Future:
            needs.append(unwrap(condition))
        elif type(condition) is Signal:
            needs.append(unwrap(condition).watch())
        else:
            raise ArgumentError(f"after= takes futures and signals, not {describe(condition)}")
    return needs, unwrap(signal)


@final
class Stream(Public[StreamOrder]):
    """Work that runs in the order it was queued, made by `Device.open_stream`.

    Use it in ``async with``. Leaving the block normally waits for its work, and raises a failure
    that nobody awaited. Under cancellation or an exception it returns at once: the next few
    launches that can start still run, and the rest are discarded.

    Work on different streams runs side by side, unless it touches the same bytes and some of it
    writes them. Then it runs in the order it was queued.
    """

    __slots__ = ()

    @property
    def name(self) -> str:
        """Its name in errors, logs and traces."""
        return self._inner.name

    @property
    def device(self) -> Device:
        """The `Device` that it runs on."""
        device: Device = self._owner
        return device

    @protected
    async def launch(
        self,
        kernel: Launchable,
        /,
        *args: Any,
        grid: Grid | None = None,
        block: Size | None = None,
        shared: int = 0,
        after: After | None = None,
        signal: Signal | None = None,
        uses: Iterable[Any] | None = None,
        **named: Any,
    ) -> Future:
        """Queues a launch, and returns its future.

        It waits only when the stream is 1,024 launches ahead, and never for what the launch depends
        on. If it is cancelled or raises, nothing was queued. It always checks for cancellation, but
        lets other tasks run only every 64th call, as that costs several launches.

        Work on another library's tensors follows that library's current stream, whose later work
        follows it. If it cannot start at once, and always on ``cpu`` and ``hsa``, this waits until
        it has finished, and raises its failure. A cancellation takes such work back unless it has
        started, in which case it waits for the work, but no longer than the device's ``grace``.
        It then stops the work, or else raises `StillRunning`.

        Args:
          kernel: A `Kernel` or a `TritonKernel`; or a `Bound`, a `Graph` or an `External`, which
            takes no arguments or geometry.
          args: A `Buffer`, a tensor or None for each pointer, and a value that fits for each other
            parameter. A struct takes a tuple of its fields, which may be any of those.
          grid: A count of groups or a tuple of counts; or `cover`, `exactly` or `teams`. A count
            needs `block`, unless the kernel fixes that. An empty grid runs nothing.
          block: The work-items in a group. With `cover` or `exactly` it defaults to the kernel's
            required size, else to 256, 16 by 16 or 8 by 8 by 4, cut to the kernel's maximum.
          shared: Bytes of dynamic shared memory.
          after: Futures that must have succeeded first, and signals that must have been 0.
          signal: A signal to take 1 off when the launch completes.
          uses: Buffers that the kernel reaches through a table or a struct. They count as written.
            Without it, a launch that may hide addresses uses all whose `Buffer.address` was read.
          named: For a `TritonKernel`, any other arguments by name, and options such as
            ``num_warps``.

        Raises:
          ArgumentError: if an argument does not fit its parameter, or is on another device.
          GeometryError: if the grid, the block or the shared memory does not fit.
          ClosedResourceError: if the stream or its device is closed.
          DeviceLost: if the device has been lost.

        Example::

            future = await stream.launch(module["saxpy"], 2.0, x, y, n, grid=hs.cover(n))
            await future
        """
        order = self._inner
        runtime, plain = order.runtime, after is None and signal is None
        if runtime.trio_alone:
            try:
                await check_trio()
            except RuntimeError:
                runtime.caller()  # explains a call from the wrong thread or loop
                raise
        if uses is not None:
            uses = as_tuple(uses)  # held until it is queued, so that their memory is not reused
        op: Any = None
        if type(kernel) is TritonKernel:
            call, args = unwrap(kernel).call(args, named)
            if any_tentative(args):
                await order.place(args, order.rehearsal(call, grid, block, shared, uses))
            op = call.prepare(order.engine, args, grid, block, shared, uses)
            if type(op) is Unplanned:
                after = as_listed(after)
                op = await op.call.prepare_on(self, op.args, grid, block, shared, uses, after)
            op = runtime.pacer.offer(order, op) if plain else op
        elif named:
            raise _unexpected(named)
        elif plain:
            op = runtime.pacer.launch(order, kernel, args, grid, block, shared, uses)
        if op is None:
            if any_tentative(args):
                await order.place(args, order.rehearsal(kernel, grid, block, shared, uses))
            try:
                inner: Any = unwrap(kernel)
                op = inner.prepare(args, grid, block, shared, uses)
            except AttributeError:
                _check_launchable(kernel)
                raise
            op = runtime.pacer.offer(order, op) if plain else op
        if type(op) is Future:
            return op
        streams = order.foreign.current_for(op) if op.borrows else None
        if not runtime.pacer.spend():
            runtime.caller()
            if (pause := runtime.pace()) is not None:
                await pause
        needs = counter = None
        if after is not None or signal is not None:
            needs, counter = _conditions(after, signal)
        if streams is not None:
            task = await order.foreign.submit(order, op, streams, needs, counter)
            return wrap(Future, task, op.subject)
        if op.kind >= _PARTS:
            task = await order.foreign.submit_calls(order, op, needs, counter)
            return wrap(Future, task, op.subject)
        try:
            return wrap(Future, order.submit(op, needs, counter), op.subject)
        except WouldBlock:
            pass
        return wrap(Future, await order.runtime.submit(order, op, needs, counter), op.subject)

    @protected
    def launch_nowait(
        self,
        kernel: Launchable,
        /,
        *args: Any,
        grid: Grid | None = None,
        block: Size | None = None,
        shared: int = 0,
        after: After | None = None,
        signal: Signal | None = None,
        uses: Iterable[Any] | None = None,
        **named: Any,
    ) -> Future:
        """The same as `launch`, for code that cannot await.

        Raises:
          WouldBlock: if the stream is 1,024 launches ahead, a Triton kernel has yet to be compiled,
            or work on tensors cannot be given to the device yet. Nothing was queued.
          ArgumentError: also for work on tensors that `launch` would have to see to its end.
        """
        inner: Any = unwrap(kernel)
        order, call = self._inner, None
        if type(kernel) is TritonKernel:
            call, args = inner.call(args, named)
        elif named:
            raise _unexpected(named)
        if any_tentative(args):
            uses = as_listed(uses)
            place(args, order.rehearsal(call or kernel, grid, block, shared, uses), order)
        if call is not None:
            op = call.prepare(order.engine, args, grid, block, shared, uses)
            if type(op) is Unplanned:
                raise WouldBlock(f"{kernel!r} has yet to be compiled: `await` a launch first")
        else:
            _check_launchable(kernel)
            op = inner.prepare(args, grid, block, shared, uses)
        needs, counter = _conditions(after, signal)
        if op.borrows:
            return wrap(Future, order.foreign.submit_nowait(order, op, needs, counter), op.subject)
        return wrap(Future, order.submit(op, needs, counter), op.subject)

    async def run(self, kernel: Launchable, /, *args: Any, **options: Any) -> Future:
        """`launch`, and then wait. It takes the same arguments, and returns the finished future."""
        future = await self.launch(kernel, *args, **options)
        await future
        return future

    @protected
    async def copy(self, target: Any, source: Any, /) -> Future:
        """Queues a copy, and returns its future.

        One side must be a buffer of this device. The other may be on another device, or be a NumPy
        array with any strides. An array is never touched once this has returned or been cancelled:
        a copy out of one sets its bytes aside, and a copy into one returns when it has finished.

        A tensor on this device counts as a buffer, and is ordered as in `launch`. Any other on the
        host counts as an array.

        Between two buffers of this device, or out of an array of up to 64 KiB, it lets other tasks
        run as rarely as `launch` does.

        Args:
          target: What is written.
          source: What is read. The dtypes must be equal, and so must the shapes unless one is flat.

        Raises:
          ArgumentError: if the two sides do not match, or the target is read-only.
        """
        order = self._inner
        runtime = order.runtime
        ours = type(target) is Buffer and type(source) is np.ndarray
        if not ours and (is_tensor(target) or is_tensor(source)):
            return wrap(
                Future, await copy_tensors(runtime, order, order.copy, target, source), "copy"
            )
        if (pause := runtime.pace()) is not None:
            await pause
        if not order.open:
            order.check_open()
        if (op := runtime.pool.small_upload(target, source, copies.SMALL_BYTES)) is not None:
            task = await runtime.submit(order, op) if order.pending else order.submit(op)
            return wrap(Future, task, "copy")
        sides = copies.check_pair(target, source)
        if any_tentative(sides):
            await order.place(sides, _copy_accesses)
        return wrap(Future, await order.copy(*sides), "copy")

    @protected
    async def fill(self, buffer: Any, value: Any, /) -> Future:
        """Queues the setting of every item, and returns its future. It yields as `launch` does.

        Args:
          buffer: A buffer or a tensor of this device, whose items may have up to 4 KiB.
          value: A value that fits the dtype, with no change but rounding.

        Raises:
          ArgumentError: if the value does not fit, or the buffer is read-only.
        """
        order, span = self._inner, unwrap(buffer)
        streams = None
        if type(span) is not Span and is_tensor(buffer):
            span = order.engine.adopt(buffer)
            streams = order.foreign.current([span] if span else [])
        if (pause := order.runtime.pace()) is not None:
            await pause
        if type(span) is not Span or span.engine is not order.engine or span.read_only:
            raise ArgumentError(f"fill takes a writable Buffer of its own device, not {buffer!r}")
        pattern = pattern_for(value, span.dtype)
        if span.tentative:
            await order.place((span,), _copy_accesses)
        op = fill_op(span, pattern)
        if streams is not None:
            return wrap(Future, await order.foreign.submit(order, op, streams), "fill")
        return wrap(Future, await order.runtime.submit(order, op), "fill")

    @protected
    async def wait_idle(self) -> None:
        """Waits for all that has been queued so far.

        Raises:
          Exception: a failure among it that has not been raised yet, or a fault on this stream.
        """
        order, runtime = self._inner, self._inner.runtime
        runtime.check_not_in_hook()
        await self._drain()
        if order.failure is not None and (not order.failure.raised or order.broken):
            order.failure.throw()

    async def _drain(self) -> None:
        runtime, last = self._inner.runtime, self._inner.last
        if last is None:
            await runtime.caller().checkpoint()
        else:
            await runtime.wait(last, raises=False)
            if not last.finished():
                await runtime.wait_finished(last)

    @protected
    def statistics(self) -> StreamStatistics:
        """How much of its work has yet to finish."""
        order = self._inner
        order.engine.check_caller()
        states = [task.state for task in order.engine.unfinished() if task.order is order]
        return StreamStatistics(len(states) - states.count(WAITING), states.count(WAITING))

    async def __aenter__(self) -> Stream:
        self._inner.runtime.caller()
        self._inner.check_open()
        return self

    @protected
    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        order, waited = self._inner, False
        try:
            if kind is None:
                order.runtime.check_not_in_hook()
                order.close(discard=False)
                if order.last is not None and order.last.state != FINISHED:
                    await self._drain()
                elif (pause := order.runtime.pace()) is not None:
                    await pause
                waited = True
        finally:
            if not waited or order.failure is not None:  # whose error must not keep the hooks
                order.close(discard=True)
            if order.failure is not None:
                order.failure.forget()  # it is raised below, unless we leave for another reason
            if order.logged:
                logger().debug("stream_closed", stream=order.name, waited=waited)
        if waited and order.failure is not None and not order.failure.raised:
            order.failure.throw()

    def __repr__(self) -> str:
        return f"<Stream {self._inner.name}>"


def _unexpected(named: Mapping[str, Any]) -> TypeError:
    return TypeError(
        f"launch got an unexpected keyword argument {next(iter(named))!r}: "
        "only a Triton kernel takes its arguments by name"
    )


def _check_launchable(value: object) -> None:
    """Made only once a launch has failed, as it costs a twentieth of one."""
    if not isinstance(value, Launchable):
        expected = 'a kernel, as from module["k"] after `module = await device.compile(...)`'
        raise ArgumentError(f"expected {expected}, not {describe(value)}") from None


def open_stream(
    runtime: Runtime,
    name: str,
    on_print: PrintHook | None,
    handlers: Mapping[int, Handler] | None,
    timing: bool,
    priority: Priority,
) -> Stream:
    order = StreamOrder(runtime.engine, priority)
    order.runtime, order.name, order.timed = runtime, name, bool(timing)
    if on_print is not None or handlers is not None:
        order.hooked = on_print is not None
        order.hooks = StreamHooks(
            runtime, None if on_print is None else printer(on_print), handlers
        )
    if debugging():
        order.logged = True
        logger().debug("stream_opened", stream=name)
    return order.stream
