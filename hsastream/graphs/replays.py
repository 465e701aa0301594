"""Steps of a graph that are one Op."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import combinations

import numpy as np

from hsastream.abi.packet import PACKET_BYTES
from hsastream.backends.base import Replay, Step
from hsastream.engine.engine import Engine
from hsastream.engine.memory import BYTE
from hsastream.engine.ops import Access, Kind, parts_of
from hsastream.engine.resources import Code
from hsastream.graphs.joining import Ranges, dependencies, merge_accesses
from hsastream.graphs.placeholders import Hole, Values
from hsastream.graphs.templates import Template, take_pointers
from hsastream.native._launch import History, Op, Span, put_bytes

_WIDEST_WORD = 16


def one_by_one(steps: Sequence[Template], values: Values) -> list[Op]:
    """For a trace or a fault, which want to know each step."""
    return [part for step in steps for part in parts_of(step.bind(values))]


class ReplayTemplate(Template):
    """Each set of values is packed into one block of bytes, from which the steps take theirs."""

    def __init__(self, engine: Engine, steps: Sequence[Template]) -> None:
        self._engine, self._steps = engine, steps
        kernels = [step for step in steps if step.op.kind == Kind.KERNEL]
        self._subject = (kernels or steps)[-1].op.subject
        self._alignment = max(step.op.alignment for step in steps)
        self._keeps: list[object] = [steps]
        self._hides = any(step.op.hides and not step.op.listed for step in steps)
        self._slots: dict[tuple[str, Hashable], tuple[Hole, int]] = {}
        size = 0
        for hole in (hole for step in steps for hole in step.holes):
            if (hole.name, hole.rule) not in self._slots:
                self._slots[hole.name, hole.rule] = hole, size
                size += hole.size
        holes = [hole for hole, _ in self._slots.values()]
        self._pointers = [hole for hole in holes if hole.writes is not None]
        # Each stands for a buffer that is yet to be given, and that overlaps no other.
        stand_ins = {
            hole.name: Span(None, None, History(0, 1), 0, 1, (), BYTE) for hole in self._pointers
        }
        names = {span: name for name, span in stand_ins.items()}
        accesses = self._merge(stand_ins)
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
        super().__init__(self._op(bytes(size), {}, {}), "", (), holes)

    def _patches(self, step: Template) -> tuple[tuple[int, int, int], ...]:
        return tuple((h.offset, self._slots[h.name, h.rule][1], h.size) for h in step.placed)

    def _backend_steps(self) -> Iterator[Step]:
        for step, after in zip(self._steps, dependencies(self._steps), strict=True):
            op = step.op
            if op.kind == Kind.KERNEL:
                yield Step(op.signature.entry, op.image, after, self._patches(step))
            elif op.kind == Kind.CALL:
                yield Step(None, b"", after, call=op.call.run)
            else:
                yield Step(None, op.image, after, pattern=self._pin(op.image[PACKET_BYTES:]))

    def _pin(self, pattern: bytes) -> tuple[int, int]:
        """Puts a fill's pattern where the device can read it, repeated to a whole word."""
        if not pattern:
            return 0, 0
        while len(pattern) % _WIDEST_WORD:
            pattern *= 2
        self._keeps.append(span := self._engine.resources.allocate(len(pattern), "host"))
        put_bytes(span, pattern)
        return span.address, len(pattern)

    def _patcher(self) -> Callable[[bytes], bytes]:
        """Makes the steps' packets in a row, by picking bytes out of their images and a block."""
        image = b"".join(step.op.image for step in self._steps)
        picks, start = np.arange(len(image)), 0
        for step in self._steps:
            for offset, source, size in self._patches(step):
                picks[start + offset :][:size] = np.arange(size) + len(image) + source
            start += step.op.size
        return lambda block: np.frombuffer(image + block, BYTE).take(picks).tobytes()

    def _merge(self, spans: dict[str, Span]) -> list[Access]:
        return merge_accesses([*s.op.accesses, *s.given_accesses(spans)] for s in self._steps)

    def _accesses(self, spans: dict[str, Span]) -> list[Access]:
        """Those that were worked out for stand-ins hold for buffers that are as far apart."""
        if any(s.unordered or s.output or self._ranges.meets(s) for s in spans.values()) or any(
            one.history is other.history for one, other in combinations(spans.values(), 2)
        ):
            return self._merge(spans)
        return self._fixed + [(spans[name], kind) for name, kind in self._open if name in spans]

    def _op(self, block: bytes, spans: dict[str, Span], values: Values) -> Op:
        accesses = self._accesses(spans) if spans else self._fixed
        op = Op(self._engine, Kind.REPLAY, self._subject, self._image(block), accesses)
        op.alignment, op.keeps, op.hides = self._alignment, self._keeps, self._hides
        # Work in flight holds no Buffer, so that one which is dropped can be reused.
        op.steps = partial(one_by_one, self._steps, {**values, **spans})
        for span in spans.values():
            op.flags |= span.packet_flags
        return op

    def bind(self, values: Values) -> Op:
        if not self.holes:
            return self.op
        spans = take_pointers(self._engine, self._pointers, values)
        given = {**values, **spans}
        block = b"".join([hole.pack(given[hole.name]) for hole in self.holes])
        return self._op(block, spans, values)
