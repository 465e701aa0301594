"""Finds what a case writes and puts it back, as it may be the user's input or another case's."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from hsastream import ArgumentError, Bound, Buffer, Device, DeviceLost, External, OutOfMemory
from hsastream.engine.history import WRITES
from hsastream.engine.ops import parts_of
from hsastream.engine.resources import Code
from hsastream.interop.tensors import owning, strided
from hsastream.native._launch import Op, unwrap, wrap
from hsastream.runtime import loops

_PATIENCE_SECONDS = 2.0  # for a case that was cancelled to end, so that its outputs are put back


def _range(buffer: Buffer) -> tuple[int, int]:
    return unwrap(buffer).address, buffer.nbytes


def distinct(buffers: Iterable[Buffer]) -> list[Buffer]:
    return list({_range(buffer): buffer for buffer in buffers}.values())


def tensors_of(ops: Iterable[Op]) -> list[Any]:
    return [strided(span.tensor) for op in ops for span, _ in op.tensors or ()]


def as_buffer(launch: Bound | External, value: Any) -> Buffer:
    """A tensor's buffer keeps it alive, but is not ordered with its library's work."""
    if isinstance(value, Buffer):
        return value
    if (span := unwrap(launch).op.engine.adopt(value)) is None:
        raise ArgumentError(f"outputs are buffers or tensors, not {type(value).__name__}")
    return wrap(Buffer, owning(span), None)


def writes_of(launch: Bound | External) -> list[Buffer]:
    """Its buffers and tensors that it may write, in the order that it was given them."""
    return [as_buffer(launch, each) for each in launch.writes]


def given_writes(launches: Iterable[Bound | External], steps: Iterable[Op]) -> Iterator[Buffer]:
    """The memory that fills their placeholders, and that they may write."""
    ops = (part for launch in launches for part in parts_of(unwrap(launch).op))
    fixed = {span for op in ops for span, kind in op.accesses if kind & WRITES}
    for span, kind in (access for op in steps for access in op.accesses):
        if kind & WRITES and span not in fixed:
            yield wrap(Buffer, span if span.tensor is None else owning(span), None)


def variables_of(launches: Iterable[Bound | External]) -> Iterator[Buffer]:
    """The modules' variables that they may write. Those at address 0 only stand for an order."""
    for launch in launches:
        for span, kind in unwrap(launch).op.accesses:
            if kind & WRITES and span.address and isinstance(span.allocation.owner, Code):
                yield wrap(Buffer, span, None)


def _room_for(device: Device, buffer: Buffer) -> Buffer:
    try:
        return device.empty_like(buffer)
    except OutOfMemory:
        return device.empty_like(buffer, "host")


@contextlib.asynccontextmanager
async def restoring(
    device: Device, buffers: Iterable[Buffer], tensors: Sequence[Any]
) -> AsyncIterator[None]:
    """However the block ends, the buffers are then as they were before it.

    Some of them may stand for `tensors`, so it first waits for the work of those libraries.
    """
    saved = [(buffer, _room_for(device, buffer)) for buffer in buffers]
    async with device.open_stream("save") as stream:
        if tensors:
            await stream.launch(device.external(lambda _: None, reads=tensors))
        for buffer, copy in saved:
            await stream.copy(copy, buffer)
    restore = device.graph([device.bind_copy(buffer, copy) for buffer, copy in saved])
    # This one is never closed, as closing under cancellation would discard its backlog.
    stream = device.open_stream("restore")
    loop = loops.current()

    async def put_back() -> None:
        task = unwrap(stream.launch_nowait(restore))
        await loop.wait_finished(task, _PATIENCE_SECONDS, shield=True)

    try:
        yield
    except BaseException:
        with contextlib.suppress(DeviceLost, loop.cancelled):  # the block's own error says more
            await put_back()
        raise
    await put_back()
    await stream.wait_idle()
