"""Copies of which one side, or both, is another library's tensor."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hsastream.abi import dlpack
from hsastream.engine.history import TRANSFER, WRITES, accesses
from hsastream.engine.ops import Kind, has_moved, pin_tensors
from hsastream.engine.order import Order
from hsastream.engine.task import ON_HOST, WAITING, Task
from hsastream.errors import ArgumentError
from hsastream.interop.foreign import ForeignStreams, Streams
from hsastream.interop.tensors import DeviceTensors, is_tensor
from hsastream.native._launch import Op, Span, unwrap
from hsastream.runtime.runtime import Runtime
from hsastream.transfers import copies
from hsastream.transfers.chunked import HostCopy
from hsastream.transfers.staging import Array, get_now, host_view, move, put_now

Side = Span | Array
Copy = Callable[[Side, Side, copies.Check | None], Awaitable[Task]]


def _check_unmoved(span: Span) -> None:
    if has_moved(span):
        raise ArgumentError("copy: a tensor was given other memory while this waited its turn")


class _Side(NamedTuple):
    value: Any  # what the copy takes: a Span or an array, if all is well
    span: Span | None  # its bytes, unless it was given as an array
    is_view: bool = False  # whether it is a tensor that only an array can stand for


def _take(runtime: Runtime, given: Any) -> _Side:
    if not is_tensor(given):
        return _Side(given, span if type(span := unwrap(given)) is Span else None)
    span, array = runtime.part(DeviceTensors).for_copy(given)
    return _Side(span, span) if array is None else _Side(array, span, is_view=True)


async def _by_numpy(runtime: Runtime, order: Order, op: Op, target: Side, source: Side) -> Task:
    """For a strided tensor in the device's own memory. `op` is the fence that holds its place."""
    with HostCopy(runtime, order, await runtime.submit(order, op), op.accesses[0][0]) as copy:
        await copy.begin()
        into, out_of = (
            host_view(each, each.dtype, each.shape) if isinstance(each, Span) else each
            for each in (target, source)
        )
        if np.may_share_memory(into, out_of):
            source = out_of = out_of.copy()
        if isinstance(target, Span):
            await move(runtime, put_now, target, target.dtype, out_of)
        elif isinstance(source, Span):
            await move(runtime, get_now, source, source.dtype, target)
        else:
            np.copyto(target, source.reshape(target.shape))
    return copy.task


async def copy_tensors(runtime: Runtime, order: Order, copy: Copy, *given: Any) -> Task:
    """`given` is the target and the source, and `copy` takes buffers and arrays."""
    engine, foreign = runtime.engine, runtime.part(ForeignStreams)
    into, out_of = sides = [_take(runtime, each) for each in given]
    views = [side.span for side in sides if side.span and side.is_view]
    tensors = [s.span for s in sides if s.span and s.span.tensor is not None and not s.is_view]
    streams, moving = foreign.current(tensors), Streams()
    moving.shown = [span.library.stream() for span in views if span.library.in_transit(span.tensor)]
    await runtime.caller().checkpoint_if_cancelled()
    order.check_open()
    target, source = copies.check_pair(into.value, out_of.value)
    await foreign.wait_on_host(moving)
    ours = all(side.span.engine is engine for side in sides if side.span)
    if ours and isinstance(target, Span) and isinstance(source, Span):
        return await foreign.submit(order, copies.within_device(target, source), streams)

    kinds = zip(sides, (TRANSFER | WRITES, TRANSFER), strict=True)
    used = [(side.span, kind) for side, kind in kinds if side.span and side.span.engine is engine]
    whole = Op(engine, Kind.FENCE, "copy", b"", used)
    foreign.take_in(whole)
    pin_tensors(whole)
    if ours and views and engine.backend.dlpack_device[0] == dlpack.CPU:
        return await _by_numpy(runtime, order, whole, target, source)
    staged = bool(tensors) and source.nbytes <= copies.STAGED_BYTES
    if staged and isinstance(target, Span) and isinstance(source, np.ndarray):
        return await foreign.submit(order, await copies.stage(runtime, target, source), streams)
    foreign.follow(order, streams)
    check = partial(_check_unmoved, into.span) if into.span and into.is_view else None
    task = None
    try:
        task = await copy(target, source, check)
        if tensors:
            await foreign.see_out(task, streams)
    except BaseException as error:
        if task is not None and task.state == WAITING:
            order.withdraw(task, "a copy was cancelled before it could start")
        elif tensors:
            for running in [task] if task else _held_by_host(order, tensors):
                await foreign.outlast(running, running.serial - 1, streams, error)
        raise
    return task


def _held_by_host(order: Order, spans: list[Span]) -> list[Task]:
    """A copy in chunks that is given up holds its place until those that were sent arrive."""
    tasks = (task for span in spans for task, _ in accesses(span) if task.failure)
    return [task for task in tasks if task.order is order and task.state == ON_HOST]
