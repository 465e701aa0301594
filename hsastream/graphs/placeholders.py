"""Arguments that each replay of a graph supplies."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, final

import numpy as np

from hsastream.abi.packet import PACKET_BYTES
from hsastream.abi.tiling import DESCRIPTOR_BYTES
from hsastream.args.parameters import Blob, Local, Number, Parameter, Pointer
from hsastream.args.refusals import describe
from hsastream.args.scalars import from_ctypes
from hsastream.args.signature import Signature
from hsastream.args.structs import Packed, leaves
from hsastream.args.tensor_maps import TensorMap
from hsastream.errors import ArgumentError
from hsastream.native._launch import unwrap, wrap
from hsastream.public import Public

Values = Mapping[str, Any]


@final
class Placeholder(Public[str]):
    """An argument that `Graph.bind` supplies, made by `placeholder`."""

    __slots__ = ()

    @property
    def name(self) -> str:
        """The keyword that gives it a value."""
        return self._inner

    def __repr__(self) -> str:
        return f"<Placeholder {self._inner}>"


def placeholder(name: str) -> Placeholder:
    """Stands for an argument of `Kernel.bind`, `Device.bind_copy` or `Device.bind_fill`.

    `Graph.bind` gives it a value: a number, a buffer or a tensor. Placeholders of one name are the
    same placeholder.

    Raises:
      ArgumentError: if the name could not be a keyword argument.

    Example::

        graph = device.graph([scale.bind(x, hs.placeholder("factor"), grid=1, block=64)])
        await stream.launch(graph.bind(factor=2.0))
    """
    if not isinstance(name, str) or not name.isidentifier():
        given = repr(name) if isinstance(name, str) else describe(name)
        raise ArgumentError(f"a placeholder's name must be an identifier, not {given}")
    return wrap(Placeholder, name, None)


class Hole(NamedTuple):
    """The place of a placeholder in a launch's image."""

    name: str
    offset: int
    size: int
    writes: bool | None  # None unless it is a pointer
    hides: bool  # whether its value may be an address that is no buffer of the launch's
    rule: Hashable  # equal for parameters that accept the same values, as the same bytes
    convert: Callable[[Any], bytes]
    pack_struct: Callable[[Any], Packed] | None = None  # for a struct that has pointers

    def fill_struct(self, value: Any) -> Packed:
        if self.pack_struct is None or not isinstance(value, tuple):
            return Packed(self.pack(value), [], hides=True)
        try:
            return self.pack_struct(value)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}=: {error}") from None

    def pack(self, value: Any) -> bytes:
        try:
            packed = b"" if value is None and self.writes is not None else self.convert(value)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}=: {error}") from None
        return packed.ljust(self.size, b"\0")


def names_in(args: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(unwrap(arg) for arg in args if type(arg) is Placeholder))


def _has_pointers(parameter: Parameter) -> bool:
    """A struct of a tensor map's size may be given one."""
    if not isinstance(parameter, Blob):
        return False
    return parameter.size == DESCRIPTOR_BYTES or bool(
        parameter.layout and parameter.layout.pointers
    )


def frozen(value: Any) -> Any:
    """A value that the caller cannot go on to change. It has the same buffers."""
    if isinstance(value, tuple) and type(value) is not TensorMap:
        return tuple(map(frozen, value))
    if isinstance(value, list):
        return list(map(frozen, value))
    return value.copy() if isinstance(value, np.void | np.ndarray) else from_ctypes(value)


def _zero(parameter: Parameter) -> Any:
    ctype = parameter.ctype
    if isinstance(parameter, Pointer):
        return None
    if isinstance(parameter, Blob) and parameter.layout and parameter.layout.pointers:
        return parameter.layout.zeros()  # its value decides whether it hides addresses
    return 0 if ctype and ctype.dtype and ctype.lanes == 1 else np.void(parameter.size)


def find_holes(signature: Signature, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Hole]]:
    """The arguments with zeros in place of their placeholders, and where those are."""
    zeroed, holes = list(args), []
    parameters = signature.parameters
    for index, (arg, parameter) in enumerate(zip(args, parameters, strict=False)):
        if isinstance(arg, tuple) and (inner := names_in(tuple(leaves(arg)))):
            raise ArgumentError(
                f"{signature.name}: the placeholder {inner[0]} is inside a tuple, but can only "
                "stand for a whole argument: give graph.bind the tuple"
            )
        if type(arg) is not Placeholder:
            continue
        if isinstance(parameter, Local):
            raise ArgumentError(
                f"{signature.name}: the size of a local pointer is part of the geometry, "
                f"so it cannot be {arg!r}"
            )
        zeroed[index] = _zero(parameter)
        rule = (parameter.dtype, parameter.divisor) if isinstance(parameter, Number) else parameter
        holes.append(
            Hole(
                unwrap(arg),
                PACKET_BYTES + parameter.offset,
                parameter.size,
                parameter.writes if isinstance(parameter, Pointer) else None,
                isinstance(parameter, Number) and parameter.format in "qQ",
                rule,
                partial(signature.convert, index),
                partial(signature.pack_struct, index) if _has_pointers(parameter) else None,
            )
        )
    return tuple(zeroed), holes
