"""Divides a graph's steps into the parts that are submitted, and fills in their placeholders."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import cached_property, partial
from itertools import combinations, groupby
from typing import Any

import numpy as np

from hsastream.abi.packet import PACKET_BYTES
from hsastream.api.kernel import Prepared, Unbound, launch_access, packet_flags
from hsastream.backends.base import Replay, Step
from hsastream.engine import queues
from hsastream.engine.engine import Engine
from hsastream.engine.resources import BYTE, Code
from hsastream.errors import ArgumentError
from hsastream.graphs.joining import (
    Access,
    Member,
    Ranges,
    dependencies,
    merge_accesses,
    tensors_of,
)
from hsastream.graphs.placeholders import Hole, Values
from hsastream.native._launch import Op, Span, unwrap
from hsastream.transfers import staging

_STAND_INS = 2**62  # addresses that no buffer has, for those that are yet to be given
_WIDEST_WORD = 16


class _Steps:
    """An Op's `steps`, made only if a trace or a fault asks for them."""

    def __init__(self, make: Callable[[], list[Op]]) -> None:
        self._make = make

    @cached_property
    def _ops(self) -> tuple[Op, ...]:
        return tuple(self._make())

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._ops)

    def __getitem__(self, index: Any) -> Any:
        return self._ops[index]


def _ops(steps: Sequence[Prepared], values: Values) -> list[Op]:
    ops = (step.make(values) if isinstance(step, Unbound) else step.op for step in steps)
    return [part for op in ops for part in op.parts or (op,)]


def _steps(steps: Sequence[Prepared], values: Values) -> Any:
    return _Steps(partial(_ops, steps, values)) if values else tuple(_ops(steps, values)) or None


def member_of(step: Prepared) -> Member:
    return Member(step.op, step.holes if isinstance(step, Unbound) else ())


def _placed(member: Member) -> Sequence[Hole]:
    """A launch with an empty grid has no arguments, though its values are checked."""
    return member.holes if member.op.size > PACKET_BYTES else ()


class _Run:
    """Steps that are one Op. Each set of values is packed into one block of bytes."""

    def __init__(self, engine: Engine, steps: Sequence[Prepared]) -> None:
        self._engine, self._steps = engine, steps
        self._members = members = [member_of(step) for step in steps]
        kernels = [member for member in members if member.op.signature is not None]
        self._subject = (kernels or members)[-1].op.subject
        self._alignment = max(member.op.alignment for member in members)
        self._tensors = tensors_of(member.op for member in members)
        self._keeps: list[object] = [members]
        holes = [hole for member in members for hole in member.holes]
        self._slots: dict[tuple[str, Hashable], tuple[Hole, int]] = {}
        self._size = 0
        for hole in holes:
            if (hole.name, hole.rule) not in self._slots:
                self._slots[hole.name, hole.rule] = hole, self._size
                self._size += hole.size
        pointers = dict.fromkeys(hole.name for hole in holes if hole.writes is not None)
        self._stand_ins = {
            name: Span(None, None, None, _STAND_INS + 2 * index, 1, (), BYTE)
            for index, name in enumerate(pointers)
        }
        names = {span: name for name, span in self._stand_ins.items()}
        accesses = self._merge(self._stand_ins)
        self._fixed = [access for access in accesses if access[0] not in names]
        self._open = [(names[span], kind) for span, kind in accesses if span in names]
        self._ranges = Ranges(span for span, _ in self._fixed)
        self.replay: Replay | None = None
        self._image: Callable[[bytes], bytes]
        if engine.backend.replays:
            self.replay = engine.backend.replay(list(self._backend_steps()))
            self._keeps.append(engine.resources.keep(Code(self.replay)))
            self._image = self.replay.image
        else:
            self._image = self._patcher()

    def _patches(self, member: Member) -> tuple[tuple[int, int, int], ...]:
        slots = self._slots
        return tuple((h.offset, slots[h.name, h.rule][1], h.size) for h in _placed(member))

    def _backend_steps(self) -> Iterator[Step]:
        for member, after in zip(self._members, dependencies(self._members), strict=True):
            op = member.op
            if op.signature is not None:
                yield Step(op.signature.entry, op.image, after, self._patches(member))
            elif op.call is not None:
                yield Step(None, b"", after, call=op.call.run)
            else:
                yield Step(None, op.image, after, pattern=self._pin(op.image[PACKET_BYTES:]))

    def _pin(self, pattern: bytes) -> tuple[int, int]:
        """Puts a fill's pattern where the device can read it, repeated to a whole word."""
        if not pattern:
            return 0, 0
        while len(pattern) % _WIDEST_WORD:
            pattern *= 2
        allocation, address = self._engine.resources.allocate(len(pattern), "host")
        span = Span(self._engine.scheduler, allocation, None, address, len(pattern), (), BYTE)
        staging.host_view(span, BYTE, (len(pattern),))[:] = np.frombuffer(pattern, BYTE)
        self._keeps.append(span)
        return address, len(pattern)

    def _patcher(self) -> Callable[[bytes], bytes]:
        """Makes the steps' packets in a row, by picking bytes out of their images and a block."""
        image = b"".join(member.op.image for member in self._members)
        picks, start = np.arange(len(image)), 0
        for member in self._members:
            for offset, source, size in self._patches(member):
                picks[start + offset :][:size] = np.arange(size) + len(image) + source
            start += member.op.size
        return lambda block: np.frombuffer(image + block, BYTE).take(picks).tobytes()

    def _merge(self, spans: dict[str, Span]) -> list[Access]:
        def given(member: Member) -> Iterator[Access]:
            for hole in _placed(member):
                if hole.writes is not None and (span := spans.get(hole.name)):
                    yield span, launch_access(span, writes=hole.writes)

        return merge_accesses([*each.op.accesses, *given(each)] for each in self._members)

    def _accesses(self, spans: dict[str, Span]) -> list[Access]:
        """Those that were worked out for stand-ins hold for buffers that are as far apart."""
        if any(span.unordered or self._ranges.meets(span) for span in spans.values()) or any(
            one.history is other.history for one, other in combinations(spans.values(), 2)
        ):
            return self._merge(spans)
        return self._fixed + [(spans[name], kind) for name, kind in self._open if name in spans]

    def _pack(self, values: Values) -> bytes:
        block = b""
        for hole, _ in self._slots.values():
            value = values[hole.name]
            try:
                packed = b"" if value is None and hole.writes is not None else hole.convert(value)
            except ArgumentError as error:
                raise ArgumentError(f"{hole.name}=: {error}") from None
            block += packed.ljust(hole.size, b"\0")
        return block

    def make(self, values: Values) -> Op:
        scheduler, tensors = self._engine.scheduler, self._tensors
        buffers, spans = dict(values), {}
        for name in self._stand_ins:
            value = values[name]
            if type(unwrap(value)) is not Span and (adopted := scheduler.adopt(value)) is not None:
                buffers[name], tensors = adopted, [*tensors, value]
            if type(span := unwrap(buffers[name])) is Span:
                spans[name] = span
        image = self._image(self._pack(buffers))
        op = Op(scheduler, self._subject, image, self._accesses(spans) if spans else self._fixed)
        op.alignment, op.keeps, op.tensors = self._alignment, self._keeps, tensors or None
        op.steps = _steps(self._steps, values)
        for span in spans.values():
            op.flags |= packet_flags(span)
        return op


def _fitting(steps: Sequence[Prepared]) -> Iterator[list[Prepared]]:
    """Runs that take at most a quarter of a ring and of its slab, so that each finds room."""
    run: list[Prepared] = []
    size, alignment = 0, max(step.op.alignment for step in steps)
    for step in steps:
        size += step.op.size + alignment
        if run and (len(run) == queues.RING_CAPACITY // 4 or size > queues.SLAB_BYTES // 4):
            yield run
            run, size = [], step.op.size + alignment
        run.append(step)
    yield run


def _stands_alone(step: Prepared, captured: Collection[object]) -> bool:
    """RPC is tied to its own launch, and a copy or a fill takes its size from its placeholder."""
    op = step.op
    return op.call not in captured if op.call is not None else bool(op.rpc) or not op.size


class Plan:
    """One way to submit a graph. The external calls that are not `captured` are called."""

    def __init__(
        self, engine: Engine, steps: Sequence[Prepared], captured: Collection[object] = ()
    ) -> None:
        self._engine, self._steps = engine, steps
        self._parts: list[Op | Callable[[Values], Op]] = []
        self.capturing: list[Replay] = []  # those that hold external calls
        self.refused: set[object] = set()  # the calls that could not be captured
        for alone, group in groupby(steps, lambda step: _stands_alone(step, captured)):
            run = list(group)
            if alone or (len(run) == 1 and run[0].op.call is None):
                self._parts += [each.make if isinstance(each, Unbound) else each.op for each in run]
            else:
                for piece in [run] if engine.backend.replays else _fitting(run):
                    self._join(piece)

    def _join(self, steps: list[Prepared]) -> None:
        run = _Run(self._engine, steps)
        fixed = not any(isinstance(step, Unbound) for step in steps)
        self._parts.append(run.make({}) if fixed else run.make)
        if run.replay is not None and any(step.op.call is not None for step in steps):
            self.capturing.append(run.replay)
            self.refused.update(steps[index].op.call for index in run.replay.refused)

    def make(self, values: Values) -> Op:
        ops = [part if isinstance(part, Op) else part(values) for part in self._parts]
        if len(ops) == 1:
            return ops[0]
        op = Op(self._engine.scheduler, ops[-1].subject if ops else "an empty graph", b"", [])
        op.parts = tuple(part for each in ops for part in each.parts or (each,)) or None
        op.steps = _steps(self._steps, values)
        if any(each.tensors is not None for each in ops):  # an external call's list may be empty
            op.tensors = tensors_of(ops)
        return op
