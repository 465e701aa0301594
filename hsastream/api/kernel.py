"""Kernels, and launches of them that are checked and packed."""

from collections.abc import Iterable
from typing import Any, final

from hsastream.abi.info import KernelInfo
from hsastream.abi.packet import EMPTY_PACKET, HOST_MEMORY, MAY_WAIT, PACKET_BYTES
from hsastream.api.buffer import Buffer
from hsastream.api.public import Public
from hsastream.args.geometry import Grid, Size
from hsastream.args.refusals import as_tuple, used_buffers
from hsastream.args.signature import Signature
from hsastream.engine.history import LAUNCH, UNORDERED, WRITES
from hsastream.errors import ArgumentError
from hsastream.native._launch import Op, Span, unwrap, wrap

NOTHING = ()  # the default of `after` and `uses`; comparing by identity suits any argument


class Prepared:
    """An Op that is made once and submitted many times: a bound launch's, or a graph's."""

    def __init__(self, op: Op, description: str, contents: tuple[Any, ...]) -> None:
        self.op = op
        self.description = description
        self.contents = contents  # the buffers that were bound, or the graph's launches

    def prepare(self, args: tuple[Any, ...], grid: Any, block: Any, shared: Any, uses: Any) -> Op:
        if args or grid is not None or block is not None or shared != 0:
            raise ArgumentError(f"{self.description} already has its arguments and geometry")
        if uses is NOTHING:
            return self.op
        spans: list[Span] = list(map(unwrap, used_buffers(self.op.device, uses)))
        if (
            not self.op.parts
            and self.op.size <= PACKET_BYTES
            and self.op.image in (b"", EMPTY_PACKET)
        ):
            return self.op  # it runs nothing, so it writes nothing
        kinds = [(UNORDERED if s.unordered else LAUNCH) | (not s.read_only) * WRITES for s in spans]
        return _with_accesses(self.op, list(zip(spans, kinds, strict=True)))


def _with_accesses(op: Op, more: list[tuple[Span, int]]) -> Op:
    other = Op(op.device, op.subject, op.image, op.accesses + more)
    other.alignment, other.rpc, other.keeps = op.alignment, op.rpc, op
    other.signature, other.grid, other.block, other.shared = (
        op.signature,
        op.grid,
        op.block,
        op.shared,
    )
    other.parts = op.parts and tuple(_with_accesses(part, more) for part in op.parts)
    other.steps = op.steps
    for span, _ in more:
        other.flags |= HOST_MEMORY | MAY_WAIT if span.on_host else MAY_WAIT * span.unordered
    if op.steps and op.device.observers:
        other.steps = tuple(_with_accesses(step, more) for step in op.steps)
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

        The arguments are those of `Stream.launch`.

        Raises:
          ArgumentError: if an argument does not fit its parameter.
          GeometryError: if the grid, the block or the shared memory does not fit.
        """
        self._inner.device.check_open(allow_lost=True)
        used = as_tuple(uses)
        op = self._inner.prepare(args, grid, block, shared, used)
        buffers = tuple(value for value in (*args, *used) if isinstance(value, Buffer))
        return wrap(Bound, Prepared(op, f"<Bound {self.name}>", buffers), self)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"


@final
class Bound(Public[Prepared]):
    """A launch that is checked and packed, made by `Kernel.bind`. It keeps its buffers alive."""

    __slots__ = ()

    @property
    def kernel(self) -> Kernel:
        """The kernel that it launches."""
        kernel: Kernel = self._owner
        return kernel

    @property
    def writes(self) -> tuple[Buffer, ...]:
        """The buffers, of its arguments and its ``uses``, that it may write."""
        written = {span for span, kind in self._inner.op.accesses if kind & WRITES}
        return tuple(
            dict.fromkeys(each for each in self._inner.contents if unwrap(each) in written)
        )

    def __repr__(self) -> str:
        return self._inner.description
