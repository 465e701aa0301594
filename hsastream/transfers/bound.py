"""Copies and fills that are checked and packed once, for a stream or a graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hsastream.api.buffer import Buffer
from hsastream.api.kernel import Bound, Prepared, Unbound
from hsastream.args.refusals import Mismatch, check_device, describe
from hsastream.engine.engine import Engine
from hsastream.engine.resources import BYTE, new_span
from hsastream.errors import ArgumentError
from hsastream.graphs.placeholders import Placeholder, names_in
from hsastream.native._launch import Op, Span, unwrap, wrap
from hsastream.transfers.copies import check_pair
from hsastream.transfers.fills import fill_op, pattern_for
from hsastream.transfers.staging import copy_op


def _buffer(engine: Engine, what: str, value: Any) -> Buffer:
    buffer: Buffer | None = value if type(value) is Buffer else engine.scheduler.adopt(value)
    if buffer is None:
        raise ArgumentError(f"{what} takes buffers and tensors, not {describe(value)}")
    try:
        check_device(engine.scheduler, buffer)
    except Mismatch as mismatch:
        raise ArgumentError(f"{what}: {mismatch}") from None
    return buffer


def _tensors(*sides: Any) -> list[Any] | None:
    return [side for side in sides if type(side) is not Buffer] or None


def _copy(engine: Engine, sides: tuple[Any, ...]) -> Op:
    target, source = check_pair(*(_buffer(engine, "bind_copy", side) for side in sides))
    assert isinstance(target, Span) and isinstance(source, Span)
    if abs(target.address - source.address) >= (size := source.nbytes):
        op = copy_op(target, source)
    else:
        allocation, address = engine.resources.allocate(size, "device")
        between = new_span(engine.scheduler, allocation, address, size, (size,), BYTE)
        op = Op(engine.scheduler, "copy", b"", [])
        op.parts = copy_op(between, source), copy_op(target, between)
    for each in (op, *(op.parts or ())):
        each.tensors = _tensors(*sides)
    return op


def _fill(engine: Engine, args: tuple[Any, ...]) -> Op:
    target, value = args
    span = unwrap(_buffer(engine, "bind_fill", target))
    if span.read_only:
        raise ArgumentError("cannot fill a read-only buffer")
    op = fill_op(span, pattern_for(value, span.dtype))
    op.tensors = _tensors(target)
    return op


def _bind(
    device: Any, name: str, make: Callable[[Engine, tuple[Any, ...]], Op], args: tuple[Any, ...]
) -> Bound:
    engine, description = unwrap(device).engine, f"<Bound {name}>"
    engine.scheduler.check_open()
    if not names_in(args):
        return wrap(Bound, Prepared(make(engine, args), description, args), None)
    for side in args if make is _copy else args[:1]:
        if type(side) is not Placeholder:
            _buffer(engine, f"bind_{name}", side)
    nothing = Op(engine.scheduler, name, b"", [])
    return wrap(Bound, Unbound(nothing, description, args, partial(make, engine)), None)


def bind_copy(device: object, target: Any, source: Any) -> Bound:
    return _bind(device, "copy", _copy, (target, source))


def bind_fill(device: object, buffer: Any, value: Any) -> Bound:
    return _bind(device, "fill", _fill, (buffer, value))
