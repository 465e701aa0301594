"""A buffer or a tensor that a kernel takes as a TMA descriptor."""

# ruff: noqa: SLF001

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal, final

from hsastream.abi.dlpack import CUDA
from hsastream.abi.tiling import ONLY_ON_NVIDIA, SWIZZLES, Tiling
from hsastream.args.refusals import Mismatch, check_device, describe
from hsastream.args.structs import Packed
from hsastream.backends.base import Entry
from hsastream.errors import ArgumentError
from hsastream.native._launch import Span, unwrap

Counts = tuple[int, ...]


@final
class TensorMap(tuple[Any]):
    """A TMA descriptor, made by `tensor_map`."""

    # It is a tuple of its buffer, so whatever finds the buffers of a struct's value finds that too.
    __module__ = "hsastream"
    _layout: tuple[Counts | None, Counts | None, Counts, int, bool]
    _writes: bool
    _encoded: tuple[object, bytes] = (None, b"")  # the latest, after what it was made from

    def _pack(self, engine: Any, entry: Entry) -> Packed:
        """Raises `Mismatch` or `ArgumentError`."""
        if type(span := unwrap(self[0])) is Span:
            check_device(engine, self[0])
        elif (span := engine.adopt(self[0])) is None:
            raise Mismatch(f"a tensor map is of a Buffer or a tensor, not {describe(self[0])}")
        if span.read_only and self._writes:
            raise Mismatch("the buffer is read-only: make its tensor map with read_only=True")
        known, data = self._encoded
        if known != (key := (span.address, span.shape, span.dtype, engine)):
            data = entry.tensor_map(self._tiling(span), span.address)
            self._encoded = key, data
        return Packed(data, [(span, span.launch_access(self._writes))], False)

    def _tiling(self, span: Span) -> Tiling:
        shape, strides, *rest = self._layout
        shape = shape or span.shape
        strides = strides or tuple(accumulate(shape[:0:-1], operator.mul, initial=1))[::-1]
        tiling = Tiling(span.dtype.name, span.dtype.itemsize, shape, strides, *rest)  # type: ignore[arg-type]
        tiling.check(span.address, span.nbytes)
        return tiling

    def __repr__(self) -> str:
        return f"<TensorMap of boxes of {self._layout[2]}>"


def _counts(values: Any, name: str) -> Counts:
    try:
        return tuple(map(operator.index, values if isinstance(values, Sequence) else (values,)))
    except TypeError:
        raise ArgumentError(f"{name} is an integer for each axis, not {values!r}") from None


def tensor_map(
    buffer: Any,
    box: int | Sequence[int],
    *,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    swizzle: int = 0,
    fill: Literal["zero", "nan"] = "zero",
    read_only: bool = False,
) -> TensorMap:
    """The argument for a ``const __grid_constant__ CUtensorMap``, on NVIDIA's sm_90 and later.

    A launch is ordered by its buffer, and keeps that alive, as if it were a pointer argument. Axes
    are in NumPy's order, which is the reverse of the coordinates that the kernel gives to TMA.

    Args:
      buffer: A `Buffer` or a tensor. One from `strided` needs `shape` and `strides`.
      box: The items that one copy moves, along each axis.
      shape: In place of the buffer's own.
      strides: In items. By default there are no gaps.
      swizzle: The span of the swizzle in shared memory: 0, 32, 64 or 128 bytes.
      fill: What a load gives outside the shape.
      read_only: Says that the kernel never stores through it. Otherwise it counts as written.

    Raises:
      ArgumentError: if TMA cannot do this, or the device has none. For a tensor, the launch may be
        the first to find that out.

    Example::

        await stream.launch(kernel, hs.tensor_map(x, box=(64, 64)), grid=tiles, block=128)
    """
    if swizzle not in SWIZZLES or fill not in ("zero", "nan"):
        raise ArgumentError(
            f'swizzle is one of {SWIZZLES} and fill "zero" or "nan", not {swizzle!r} and {fill!r}'
        )
    made = TensorMap((buffer,))
    made._writes = not read_only
    made._layout = (
        None if shape is None else _counts(shape, "shape"),
        None if strides is None else _counts(strides, "strides"),
        _counts(box, "box"),
        swizzle,
        fill == "nan",
    )
    if type(span := unwrap(buffer)) is Span:
        if span.engine.backend.dlpack_device[0] != CUDA:
            raise ArgumentError(ONLY_ON_NVIDIA)
        made._tiling(span)
    return made


pack_tensor_map = TensorMap._pack
