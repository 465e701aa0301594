"""Typed, C-contiguous memory on a device."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hsastream.errors import ArgumentError
from hsastream.loop import checkpoint
from hsastream.scheduler.memory import Allocation, Span

if TYPE_CHECKING:
    from hsastream.device import Device

Shape = int | Sequence[int]


def check_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        checked = np.dtype(dtype)
    except TypeError as error:
        raise ArgumentError(f"expected a NumPy dtype, but got {dtype!r}") from error
    if checked.hasobject or not checked.itemsize or checked.subdtype or not checked.isnative:
        raise ArgumentError(f"a buffer holds plain values in native byte order, not {checked}")
    return checked


def check_shape(shape: Shape, least: int = 0) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    except TypeError:
        raise ArgumentError(f"a shape is made of integers, but got {shape!r}") from None
    if min(sizes, default=0) < least:
        raise ArgumentError(f"a shape cannot be negative, but got {shape!r}")
    return sizes


@functools.lru_cache(maxsize=1024)
def _tag(dtype: np.dtype[Any], alignment: int, read_only: bool) -> object:
    """Stands for all that a pointer parameter checks, and hashes faster than a dtype."""
    return object()


class _HostView:
    """The base of a NumPy view: it keeps the memory out of the pool."""

    def __init__(self, span: Span) -> None:
        self.span = span
        data = (span._address, False)
        self.__array_interface__ = {"data": data, "shape": (span.nbytes,), "typestr": "|u1"}


def host_view(span: Span, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    return np.ndarray(shape, dtype, buffer=np.asarray(_HostView(span)))


class Buffer(Span):
    """Made by a `Device`. Its memory returns to the pool once no view or work refers to it."""

    __slots__ = ("__weakref__", "_tag", "device", "dtype", "shape")

    def __init__(
        self,
        device: Device,
        allocation: Allocation,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        offset: int = 0,
        ordered: bool = True,
    ) -> None:
        address = allocation.address + offset
        super().__init__(allocation, address, math.prod(shape) * dtype.itemsize, ordered)
        self.device, self.shape, self.dtype = device, shape, dtype
        self._tag = _tag(dtype, address % 16, allocation.read_only)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def memory(self) -> str:
        """Either "device" or "host"."""
        return self._allocation.memory

    @property
    def address(self) -> int:
        """For pointers inside structs and tables. List the buffer in `uses=` of such launches."""
        return self._address

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a buffer with no dimensions has no length")
        return self.shape[0]

    def _derive(self, shape: tuple[int, ...], dtype: np.dtype[Any], skip: int = 0) -> Buffer:
        offset = self._address - self._allocation.address + skip
        return Buffer(self.device, self._allocation, shape, dtype, offset, self._ordered)

    def __getitem__(self, index: int | slice) -> Buffer:
        """A view of a range of the first axis, or of one row."""
        rest = self.shape[1:]
        try:
            rows = range(len(self))[index]
        except (TypeError, ValueError):
            rows = range(0, 4, 2)
        except IndexError:
            raise IndexError(f"row {index} is outside a buffer of shape {self.shape}") from None
        if isinstance(rows, int):
            first, shape = rows, rest
        elif rows.step == 1:
            first, shape = rows.start, (len(rows), *rest)
        else:
            raise ArgumentError(
                f"a buffer is contiguous, so it takes [start:stop] or [row], not [{index!r}]"
            )
        return self._derive(shape, self.dtype, first * math.prod(rest) * self.dtype.itemsize)

    def reshape(self, shape: Shape, *more: int) -> Buffer:
        """A view with another shape. One size may be -1."""
        sizes = check_shape(shape, -1) + check_shape(more, -1)
        known = -math.prod(sizes)
        if sizes.count(-1) == 1 and known:
            sizes = tuple(self.size // known if n == -1 else n for n in sizes)
        if math.prod(sizes) != self.size or -1 in sizes:
            raise ArgumentError(f"a buffer of shape {self.shape} cannot take the shape {sizes}")
        return self._derive(sizes, self.dtype)

    def view(self, dtype: DTypeLike) -> Buffer:
        """The same bytes as another type. The last axis grows or shrinks to fit."""
        other = check_dtype(dtype)
        if other.itemsize == self.dtype.itemsize:
            return self._derive(self.shape, other)
        count, left = divmod(math.prod(self.shape[-1:]) * self.dtype.itemsize, other.itemsize)
        if left:
            raise ArgumentError(f"the last axis of {self!r} is not a whole number of {other}")
        return self._derive((*self.shape[:-1], count), other)

    async def download(self) -> NDArray[Any]:
        """A new array, with the result of every write queued so far."""
        return await self.device._download(self)

    async def wait_idle(self) -> None:
        """Waits for the work queued so far that touches these bytes, and raises its failure."""
        await checkpoint()
        self.device._scheduler.check_open()
        self.device._scheduler.check_not_in_hook()
        for work in self._pending():
            await work._wait_finished()
            if work._failure is not None and not work._failure.raised:
                work._failure.throw()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device._exchange.place(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares the memory, ordered after the work queued so far. Where the consumer's stream
        cannot be made to wait for that, this blocks: `await buffer.wait_idle()` first avoids it."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a buffer is shared in place; for a copy, `await buffer.download()`")
        return self.device._exchange.export(self, stream, max_version)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """A live view of a "host" buffer. It is not ordered with queued work."""
        if self.memory != "host":
            raise ArgumentError(
                'only a buffer made with memory="host" has a NumPy view: '
                "use `await buffer.download()`"
            )
        self.device._exchange.lend(self._allocation)
        return np.asarray(host_view(self, self.dtype, self.shape), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Buffer {self.dtype}{list(self.shape)} in {self.memory} memory>"


def unordered(buffer: Buffer) -> Buffer:
    """A view that is kept alive by work, but neither waits for other streams nor holds them up."""
    if not isinstance(buffer, Buffer):
        raise ArgumentError(f"unordered takes a Buffer, but got {type(buffer).__name__}")
    view = buffer._derive(buffer.shape, buffer.dtype)
    view._ordered = False
    return view
