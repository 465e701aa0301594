"""Kernels, and launches of them that are checked and packed."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, final

from hsastream.abi.info import KernelInfo
from hsastream.abi.packet import EMPTY_PACKET, HOST_MEMORY, MAY_WAIT, PACKET_BYTES
from hsastream.api.buffer import Buffer
from hsastream.api.public import Public
from hsastream.args.geometry import Grid, Size
from hsastream.args.refusals import as_tuple, used_buffers
from hsastream.args.signature import Signature
from hsastream.engine.history import LAUNCH, UNORDERED, WRITES
from hsastream.errors import ArgumentError
from hsastream.graphs.placeholders import Hole, Values, find_holes, names_in, substitute
from hsastream.interop.tensors import alias
from hsastream.native._launch import Op, Span, unwrap, wrap

NOTHING = ()  # the default of `after` and `uses`; comparing by identity suits any argument


class Prepared:
    """An Op that is made once and submitted many times: a bound launch's, or a graph's."""

    def __init__(self, op: Op, description: str, contents: tuple[Any, ...]) -> None:
        if op.tensors:  # `tensor.data = other` would otherwise free the memory under it
            op.tensors = list(map(alias, op.tensors))
        self.op = op
        self.description = description
        self.contents = contents  # the arguments that were bound, or the graph's launches

    def prepare(self, args: tuple[Any, ...], grid: Any, block: Any, shared: Any, uses: Any) -> Op:
        if args or grid is not None or block is not None or shared != 0:
            raise ArgumentError(f"{self.description} already has its arguments and geometry")
        if uses is NOTHING:
            return self.op
        used = used_buffers(self.op.device, uses)
        if (
            not self.op.parts
            and self.op.call is None
            and self.op.size <= PACKET_BYTES
            and self.op.image in (b"", EMPTY_PACKET)
        ):
            return self.op  # it runs nothing, so it writes nothing
        spans = [span_of(self.op.device, each) for each in used]
        more = [(span, launch_access(span, writes=not span.read_only)) for span in spans]
        return with_accesses(self.op, more, [each for each in used if type(each) is not Buffer])


class Unbound(Prepared):
    """Work that has placeholders. `make` gives its Op for some values.

    A kernel's `op` has zeros in its `holes`. That of a copy or a fill is empty.
    """

    def __init__(
        self,
        op: Op,
        description: str,
        args: tuple[Any, ...],
        make: Callable[[tuple[Any, ...]], Op],
        holes: Sequence[Hole] = (),
    ) -> None:
        super().__init__(op, description, args)
        self.names, self.holes, self._args, self._make = names_in(args), holes, args, make

    def make(self, values: Values) -> Op:
        try:
            return self._make(substitute(self._args, values))
        except ArgumentError as error:
            raise ArgumentError(f"{'=, '.join(self.names)}=: {error}") from None

    def prepare(self, args: tuple[Any, ...], grid: Any, block: Any, shared: Any, uses: Any) -> Op:
        refuse_unbound(self.description, self.names, "put it in a graph, and launch")


def refuse_unbound(description: str, names: Iterable[str], advice: str) -> NoReturn:
    keywords = ", ".join(f"{name}=..." for name in names)
    raise ArgumentError(f"{description} has unbound placeholders: {advice} graph.bind({keywords})")


def span_of(scheduler: Any, value: Any) -> Any:
    """The Span of a buffer or a tensor, or else None."""
    return unwrap(value if type(value) is Buffer else scheduler.adopt(value))


def launch_access(span: Span, *, writes: bool) -> int:
    return (UNORDERED if span.unordered else LAUNCH) | writes * WRITES


def packet_flags(span: Span) -> int:
    return HOST_MEMORY | MAY_WAIT if span.on_host else MAY_WAIT * span.unordered


def with_accesses(
    op: Op, more: list[tuple[Span, int]], tensors: list[Any], image: bytes = b""
) -> Op:
    other = Op(op.device, op.subject, image or op.image, op.accesses + more)
    other.alignment, other.rpc, other.keeps = op.alignment, op.rpc, op
    other.call, other.flags, other.fence = op.call, op.flags, op.fence
    other.tensors = [*(op.tensors or ()), *tensors] if tensors else op.tensors
    other.signature, other.grid, other.block, other.shared = (
        op.signature,
        op.grid,
        op.block,
        op.shared,
    )
    other.parts = op.parts and tuple(with_accesses(part, more, tensors) for part in op.parts)
    other.steps = op.steps
    for span, _ in more:
        other.flags |= packet_flags(span)
    if op.steps and op.device.observers:
        other.steps = tuple(with_accesses(step, more, tensors) for step in op.steps)
    return other


@final
class Kernel(Public[Signature]):
    """One of a module's kernels. Launch it on a stream, or `bind` it."""

    __slots__ = ()

    @property
    def name(self) -> str:
        """Its name in the source, with any namespace and template arguments."""
        return self._inner.name

    @property
    def module(self) -> Any:
        """The `Module` that it belongs to, and keeps loaded."""
        return self._owner

    @property
    def info(self) -> KernelInfo:
        """What the compiler recorded: the layout of its arguments, and what it uses."""
        return self._inner.entry.info

    def bind(
        self,
        *args: Any,
        grid: Grid | None = None,
        block: Size | None = None,
        shared: int = 0,
        uses: Iterable[Buffer] = NOTHING,
    ) -> "Bound":
        """Checks and packs a launch once, for `Stream.launch` or `Device.graph` to take.

        The arguments are those of `Stream.launch`. For a graph, any of `args` may be a
        `placeholder`.

        Raises:
          ArgumentError: if an argument does not fit its parameter.
          GeometryError: if the grid, the block or the shared memory does not fit.
        """
        self._inner.device.check_open(allow_lost=True)
        signature, used, description = self._inner, as_tuple(uses), f"<Bound {self.name}>"

        def make(args: tuple[Any, ...]) -> Op:
            return signature.prepare(args, grid, block, shared, used)

        if not names_in(args):
            return wrap(Bound, Prepared(make(args), description, (*args, *used)), self)
        zeroed, holes = find_holes(signature, args)
        unbound = Unbound(make(zeroed), description, args, make, holes)
        unbound.contents += used
        return wrap(Bound, unbound, self)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"


@final
class Bound(Public[Prepared]):
    """Work that is checked and packed, and keeps its buffers alive.

    It is made by `Kernel.bind`, `Device.bind_copy` or `Device.bind_fill`.
    """

    __slots__ = ()

    @property
    def kernel(self) -> Kernel | None:
        """The kernel that it launches, or None for a copy or a fill."""
        kernel: Kernel | None = self._owner
        return kernel

    @property
    def writes(self) -> tuple[Buffer, ...]:
        """The buffers, of its arguments and its ``uses``, that it may write."""
        ops = self._inner.op.parts or (self._inner.op,)
        written = {span for op in ops for span, kind in op.accesses if kind & WRITES}
        buffers = (each for each in self._inner.contents if isinstance(each, Buffer))
        return tuple(dict.fromkeys(each for each in buffers if unwrap(each) in written))

    def __repr__(self) -> str:
        return self._inner.description
