"""Copies of which one side, or both, is another library's tensor."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np

from hsastream.abi import dlpack
from hsastream.engine.history import TRANSFER, WRITES
from hsastream.engine.ops import has_moved, mark_op, pin_tensors
from hsastream.engine.order import Order
from hsastream.engine.task import Task
from hsastream.errors import ArgumentError
from hsastream.interop.foreign import ForeignStreams, Streams
from hsastream.interop.tensors import DeviceTensors, is_tensor
from hsastream.native._launch import Span
from hsastream.runtime.runtime import Runtime
from hsastream.transfers import copies
from hsastream.transfers.chunked import host_copy
from hsastream.transfers.staging import Array

Side = Span | Array
Copy = Callable[[Side, Side, copies.Check | None], Awaitable[Task]]


def _check_unmoved(span: Span) -> None:
    if has_moved(span):
        raise ArgumentError("copy: a tensor was given other memory while this waited its turn")


async def _in_its_turn(
    runtime: Runtime, order: Order, span: Span, target: Array, source: Array, *, writes: bool
) -> Task:
    """Gathers or scatters a strided tensor of the device, which only NumPy can do."""
    with await host_copy(runtime, order, "copy", span, writes=writes) as copy:
        await copy.begin()
        np.copyto(target, source)
    return copy.task


async def copy_tensors(runtime: Runtime, order: Order, copy: Copy, *given: Any) -> Task:
    """`given` is the target and the source, and `copy` takes buffers and arrays."""
    engine, foreign = runtime.engine, runtime.part(ForeignStreams)
    taken = [
        runtime.part(DeviceTensors).for_copy(each) if is_tensor(each) else None for each in given
    ]
    sides = [
        each if not its else its[0] if its[1] is None else its[1]
        for each, its in zip(given, taken, strict=True)
    ]
    streams, moving = foreign.current(its[0] for its in taken if its and its[1] is None), Streams()
    for span, array in filter(None, taken):
        if array is not None and span.library.in_transit(span.tensor):
            moving.shown = [span.library.stream()]
    await runtime.caller().checkpoint_if_cancelled()
    order.check_open()
    target, source = copies.check_pair(*sides)
    await foreign.wait_on_host(moving)
    if (
        isinstance(target, Span)
        and isinstance(source, Span)
        and target.engine is source.engine is engine
    ):
        return await foreign.submit(order, copies.within_device(target, source), streams)

    # The host has a part in this copy, so no one Op is all of it.
    kinds = zip(taken, (TRANSFER | WRITES, TRANSFER), strict=True)
    whole = mark_op(engine, "copy", [(its[0], kind) for its, kind in kinds if its])
    foreign.take_in(whole)
    pin_tensors(whole)
    foreign.follow(order, streams)
    into, out_of = (its[0] if its and its[1] is not None else None for its in taken)
    hosted = engine.backend.dlpack_device[0] == dlpack.CPU
    if hosted and out_of is not None and isinstance(source, np.ndarray):
        await _in_its_turn(
            runtime, order, out_of, aside := np.empty_like(source), source, writes=False
        )
        source = aside
    if hosted and into is not None and isinstance(target, np.ndarray):
        await copy(aside := np.empty_like(target), source, None)
        return await _in_its_turn(runtime, order, into, target, aside, writes=True)
    task = await copy(target, source, partial(_check_unmoved, into) if into else None)
    if any(its and its[1] is None for its in taken):
        await foreign.see_out(task, streams)
    return task
