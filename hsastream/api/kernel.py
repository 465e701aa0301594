"""Kernels, and launches of them that are checked and packed."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, final

from hsastream.abi.info import KernelInfo
from hsastream.api.buffer import Buffer
from hsastream.args.geometry import Grid, Size
from hsastream.args.refusals import as_listed
from hsastream.args.signature import Signature
from hsastream.args.structs import leaves
from hsastream.engine.history import WRITES
from hsastream.engine.ops import parts_of
from hsastream.engine.reuse import place
from hsastream.graphs.placeholders import find_holes, frozen
from hsastream.graphs.templates import Template
from hsastream.native._launch import any_tentative, unwrap, wrap
from hsastream.public import Public

if TYPE_CHECKING:
    from hsastream.api.module import Module


def _inside(value: Any) -> Any:
    return value if (inner := unwrap(value)) is None else inner


@final
class Kernel(Public[Signature]):
    """One of a module's kernels. Launch it on a stream, or `bind` it."""

    __slots__ = ()

    @property
    def name(self) -> str:
        """Its name in the source, with any namespace and template arguments."""
        return self._inner.name

    @property
    def module(self) -> Module:
        """The `Module` that it belongs to, and keeps loaded."""
        module: Module = self._owner
        return module

    @property
    def info(self) -> KernelInfo:
        """What the compiler recorded: the layout of its arguments, and what it uses."""
        return self._inner.entry.info

    def resident_groups(self, block: Size | None = None, shared: int = 0) -> int:
        """How many of its groups the device can run at once: the largest cooperative grid.

        Raises:
          GeometryError: if the block or the shared memory does not fit.
        """
        return self._inner.resident_groups(block, shared)

    def bind(
        self,
        *args: Any,
        grid: Grid | None = None,
        block: Size | None = None,
        shared: int = 0,
        uses: Iterable[Buffer] | None = None,
    ) -> Bound:
        """Checks and packs a launch once, for `Stream.launch` or `Device.graph` to take.

        The arguments are those of `Stream.launch`. For a graph, any of `args` may be a
        `placeholder`.

        Raises:
          ArgumentError: if an argument does not fit its parameter.
          GeometryError: if the grid, the block or the shared memory does not fit.
        """
        signature, used = self._inner, as_listed(uses)
        signature.engine.check_open(allow_lost=True)
        zeroed, holes = find_holes(signature, args)
        if any_tentative(zeroed):
            place(zeroed, lambda a: signature.prepare(a, grid, block, shared, used).accesses, None)
        op = signature.prepare(zeroed, grid, block, shared, used)
        contents = (*leaves(args), *(used or ()))
        template = Template(op, f"<Bound {self.name}>", contents, holes)
        if op.borrows:
            template.remake = partial(signature.prepare, frozen(zeroed), grid, block, shared, used)
        return wrap(Bound, template, self)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"


@final
class Bound(Public[Template]):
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
    def writes(self) -> tuple[Any, ...]:
        """The buffers and tensors, of its arguments and its ``uses``, that it may write."""
        ops = parts_of(self._inner.op)
        spans = (span for op in ops for span, kind in op.accesses if kind & WRITES)
        written = {id(span if span.tensor is None else span.tensor) for span in spans}
        found = {id(each): each for each in self._inner.contents if id(_inside(each)) in written}
        return tuple(found.values())

    def __repr__(self) -> str:
        return self._inner.description
