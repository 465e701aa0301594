"""Copies and fills that are checked and packed once, for a stream or a graph."""

from typing import Any

from hsastream.args.refusals import Mismatch, check_device, describe, span_of
from hsastream.engine.engine import Engine
from hsastream.errors import ArgumentError
from hsastream.native._launch import Op, Span
from hsastream.transfers.copies import check_pair, within_device
from hsastream.transfers.fills import fill_op, pattern_for


def memory_of(engine: Engine, what: str, value: Any) -> Span:
    span: Span | None = span_of(engine, value)
    if span is None:
        raise ArgumentError(f"{what} takes buffers and tensors, not {describe(value)}")
    if span.tensor is not None:
        span = engine.adopt(span.tensor) or span  # which refuses the gaps that `strided` lets by
    try:
        check_device(engine, span)
    except Mismatch as mismatch:
        raise ArgumentError(f"{what}: {mismatch}") from None
    return span


def bound_copy(engine: Engine, *sides: Any) -> Op:
    target, source = check_pair(*(memory_of(engine, "bind_copy", side) for side in sides))
    assert isinstance(target, Span) and isinstance(source, Span)
    return within_device(target, source)


def bound_fill(engine: Engine, target: Any, value: Any) -> Op:
    span = memory_of(engine, "bind_fill", target)
    if span.read_only:
        raise ArgumentError("cannot fill a read-only buffer")
    return fill_op(span, pattern_for(value, span.dtype))
