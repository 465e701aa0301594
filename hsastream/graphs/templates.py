"""Work that is checked and packed once, and submitted many times."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from hsastream.abi.packet import EMPTY_PACKET, PACKET_BYTES
from hsastream.args.refusals import span_of, used_buffers
from hsastream.engine.engine import Engine
from hsastream.engine.ops import Access, Kind, has_moved, pin_tensors, with_accesses
from hsastream.errors import ArgumentError
from hsastream.graphs.placeholders import Hole, Placeholder, Values, names_in
from hsastream.native._launch import Op, Span, unwrap


class Template:
    """`bind` gives its Op for a value of each of its placeholders, which `names` lists.

    `op` is the work as far as it is known: a launch's has zeros in its `holes`.
    """

    advice = "put it in a graph, and launch"
    remake: Callable[[], Op]  # gives its `op` anew, from the same values

    def __init__(
        self, op: Op, description: str, contents: tuple[Any, ...] = (), holes: Sequence[Hole] = ()
    ) -> None:
        pin_tensors(op)
        op.hides |= any(hole.hides for hole in holes)
        self.op, self.description, self.holes = op, description, holes
        self.contents = contents  # the arguments that were bound, or the graph's launches
        self.names = tuple(dict.fromkeys(hole.name for hole in holes))

    @property
    def placed(self) -> Sequence[Hole]:
        """A launch with an empty grid has no arguments, though its values are checked."""
        return self.holes if self.op.size > PACKET_BYTES else ()

    def bind(self, values: Values) -> Op:
        if not self.holes:
            return self.op
        spans = take_pointers(self.op.engine, self.holes, values)
        image, given = bytearray(self.op.image), {**values, **spans}
        accesses, hides = self.given_accesses(spans), False
        for hole in self.holes:
            if hole.pack_struct is None:
                packed = hole.pack(given[hole.name])
            else:
                struct = hole.fill_struct(values[hole.name])
                packed = struct.data
                if self.placed:
                    accesses, hides = accesses + struct.accesses, hides or struct.hides
            if self.placed:
                image[hole.offset : hole.offset + hole.size] = packed
        op = with_accesses(self.op, accesses, bytes(image))
        op.hides |= hides
        return op

    def given_accesses(self, spans: dict[str, Span]) -> list[Access]:
        return [
            (span, span.launch_access(hole.writes))
            for hole in self.placed
            if hole.writes is not None and (span := spans.get(hole.name))
        ]

    def prepare(self, args: tuple[Any, ...], grid: Any, block: Any, shared: Any, uses: Any) -> Op:
        """As a kernel's table does, so that a stream takes either."""
        if self.names:
            self._refuse_unbound()
        if args or grid is not None or block is not None or shared != 0:
            raise ArgumentError(f"{self.description} already has its arguments and geometry")
        op = self.follow_tensors() if self.op.borrows else self.op
        if uses is None:
            return op
        used = used_buffers(op.engine, uses)
        if op.image == EMPTY_PACKET:
            return op  # it runs nothing, so it writes nothing
        spans = [span_of(op.engine, each) for each in used]
        more = [(span, span.launch_access(not span.read_only)) for span in spans]
        return with_accesses(op, more, listed=True)

    def follow_tensors(self) -> Op:
        """Binds it again if a tensor has been given other memory. A refusal changes nothing."""
        if any(has_moved(span) for span, _ in self.op.tensors or ()):
            op = self.remake()
            _check_none_shrank(self.op, op)
            op.hides |= self.op.hides
            pin_tensors(op)
            self.op = op
        return self.op

    def _refuse_unbound(self) -> NoReturn:
        keywords = ", ".join(f"{name}=..." for name in self.names)
        raise ArgumentError(
            f"{self.description} has unbound placeholders: {self.advice} graph.bind({keywords})"
        )


def _check_none_shrank(before: Op, after: Op) -> None:
    """The grid and the counts are still those for the old size."""
    sizes: defaultdict[int, int] = defaultdict(int)
    for span, _ in after.tensors or ():
        sizes[id(span.tensor)] = max(sizes[id(span.tensor)], span.nbytes)
    for span, _ in before.tensors or ():
        if sizes[id(span.tensor)] < span.nbytes:
            raise ArgumentError(
                f"{before.subject}: a tensor of {span.pinned.dtype} has shrunk since it was bound, "
                f"to {sizes[id(span.tensor)]} bytes of {span.tensor.dtype}: bind it again"
            )


class TransferTemplate(Template):
    """A copy or a fill that takes its size from a placeholder, so that its `op` is empty."""

    def __init__(
        self, engine: Engine, name: str, make: Callable[..., Op], args: tuple[Any, ...]
    ) -> None:
        super().__init__(Op(engine, Kind.TRANSFER, name, b"", []), f"<Bound {name}>", args)
        self.names, self._make = names_in(args), make
        # The caller may go on to change a fill's value.
        self._args = [each if _is_fixed(engine, each) else copy.deepcopy(each) for each in args]

    def bind(self, values: Values) -> Op:
        args = (values[unwrap(arg)] if type(arg) is Placeholder else arg for arg in self._args)
        try:
            return self._make(self.op.engine, *args)
        except ArgumentError as error:
            raise ArgumentError(f"{'=, '.join(self.names)}=: {error}") from None


def _is_fixed(engine: Engine, value: object) -> bool:
    return type(value) is Placeholder or span_of(engine, value) is not None


def take_pointers(engine: Engine, holes: Iterable[Hole], values: Values) -> dict[str, Span]:
    """The memory that fills each pointer's hole, by name."""
    spans = {}
    for name in dict.fromkeys(hole.name for hole in holes if hole.writes is not None):
        value = values[name]
        if type(span := unwrap(value)) is not Span:
            try:
                span = engine.adopt(value)
            except ArgumentError as error:
                raise ArgumentError(f"{name}=: {error}") from None
        if span is not None:
            spans[name] = span
    return spans
