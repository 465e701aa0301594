"""The kinds of Op, and ways to make one from another."""

from collections.abc import Sequence
from enum import IntEnum

from hsastream.abi.packet import EMPTY_PACKET
from hsastream.native._launch import Op, Span

Access = tuple[Span, int]


class Kind(IntEnum):
    """Those before FENCE have packets. Those after it are never Tasks themselves."""

    KERNEL = 0  # a launch, which has a `signature`
    TRANSFER = 1  # a copy or a fill
    REPLAY = 2  # steps of a graph, at one position or in a row
    MARK = 3  # runs nothing, but takes a position in a ring
    FENCE = 4  # the host finishes it, once its turn has come
    PARTS = 5  # its `parts` are submitted, one after another
    CALL = 6  # an external call, whose `call` submits it


def mark_op(engine: object, label: object, accesses: list[Access]) -> Op:
    return Op(engine, Kind.MARK, label, EMPTY_PACKET, accesses)


def parts_op(engine: object, label: object, ops: Sequence[Op]) -> Op:
    """One Op that means these in order."""
    if len(ops) < 2:
        return ops[0] if ops else mark_op(engine, label, [])
    op = Op(
        engine, Kind.PARTS, label, b"", [access for each in ops for access in each.tensors or ()]
    )
    op.parts = tuple(part for each in ops for part in parts_of(each))
    return op


def parts_of(op: Op) -> tuple[Op, ...]:
    return op.parts if op.kind == Kind.PARTS else (op,)


def pin_tensors(op: Op) -> None:
    """For work that runs later. `tensor.data = other` would otherwise free the memory under it."""
    for span, _ in op.tensors or ():
        if span.pinned is None or span.pinned is span.tensor:
            span.pinned = span.library.alias(span.tensor)


def has_moved(span: Span) -> bool:
    """Whether its tensor has been given other memory or another layout since the Span was made."""
    return not span.engine.adopt.still_knows(span) and span.library.moved(span.tensor, span)


def with_accesses(op: Op, more: list[Access], image: bytes = b"", listed: bool = False) -> Op:
    """With `listed`, the Op reaches no memory but what it then lists."""
    other = Op(op.engine, op.kind, op.subject, image or op.image, op.accesses + more)
    other.alignment, other.rpc, other.keeps = op.alignment, op.rpc, op
    other.call, other.flags, other.signature = op.call, op.flags, op.signature
    other.hides, other.listed = op.hides, op.listed or listed
    other.grid, other.block, other.shared = op.grid, op.block, op.shared
    if op.kind == Kind.PARTS:
        other.parts = tuple(with_accesses(part, more, b"", listed) for part in op.parts)
    if (steps := op.steps) is not None:
        other.steps = lambda: [with_accesses(step, more, b"", listed) for step in steps()]
    for span, _ in more:
        other.flags |= span.packet_flags
    return other
