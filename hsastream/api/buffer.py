"""Typed, C-contiguous memory on a device."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hsastream.engine.history import accesses
from hsastream.engine.order import Order
from hsastream.errors import ArgumentError
from hsastream.interop.exports import Exports, raise_if_spoiled
from hsastream.native._launch import Span, unwrap, wrap
from hsastream.public import Public
from hsastream.runtime.loops import protected
from hsastream.runtime.runtime import Runtime, runtime_of
from hsastream.transfers import copies
from hsastream.transfers.staging import host_view

if TYPE_CHECKING:
    from hsastream.api.device import Device

Shape = int | Sequence[int]

_NUMBERS = {
    np.dtype(code).type: np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + "efdFD"
}


def check_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if type(dtype) is type and dtype in _NUMBERS:
        return _NUMBERS[dtype]
    try:
        checked = np.dtype(dtype)
    except TypeError as error:
        raise ArgumentError(f"expected a NumPy dtype, but got {dtype!r}") from error
    if checked.hasobject or not checked.itemsize or checked.subdtype or not checked.isnative:
        raise ArgumentError(f"a buffer holds plain values in native byte order, not {checked}")
    return checked


def check_shape(shape: Shape, least: int = 0) -> tuple[int, ...]:
    if type(shape) is int and shape >= least:
        return (shape,)
    try:
        several = isinstance(shape, (tuple, Sequence))
        sizes = tuple(map(operator.index, shape if several else (shape,)))  # type: ignore[arg-type]
    except TypeError:
        raise ArgumentError(f"a shape is made of integers, but got {shape!r}") from None
    if sizes and min(sizes) < least:
        raise ArgumentError(f"a shape cannot be negative, but got {shape!r}")
    return sizes


@final
class Buffer(Public[Span]):
    """Typed, C-contiguous memory, made by a `Device`.

    It is never freed by hand: its memory returns to the pool once no view, export or work in
    flight refers to it.

    ``buffer[a:b]`` and ``buffer[row]`` are views of the same memory, along the first axis.
    ``np.asarray(buffer)`` is a live view of a ``"host"`` buffer, which is not ordered with queued
    work. ``torch.from_dlpack(buffer)`` and the like share the memory. Such views and exports stay
    valid after the device closes.
    """

    __slots__ = ()

    @property
    def device(self) -> Device:
        """The `Device` that it belongs to."""
        device: Device = self._inner.engine.owner.device
        return device

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._inner.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its items."""
        return self._inner.dtype

    @property
    def size(self) -> int:
        """How many items it has."""
        return math.prod(self._inner.shape)

    @property
    def ndim(self) -> int:
        """How many axes it has."""
        return len(self._inner.shape)

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return self._inner.nbytes

    @property
    def memory(self) -> str:
        """Where it is: ``"device"``, or ``"host"`` for pinned memory that kernels can also use."""
        return "host" if self._inner.on_host else "device"

    @property
    def address(self) -> int:
        """For pointers inside structs and tables.

        From now on, a launch that may hide addresses and gives no ``uses=`` counts as writing this
        buffer. List what such launches really use, to let them overlap.
        """
        span = self._inner
        span.engine.queues.exposed.add(span)
        return span.address

    @property
    def _runtime(self) -> Runtime:
        return runtime_of(self._inner.engine)

    @property
    def _exports(self) -> Exports:
        return self._runtime.part(Exports)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a buffer with no dimensions has no length")
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> Buffer:
        span = self._inner
        if (part := span.slice(index)) is None:
            length = len(self)
            try:
                row = range(length)[operator.index(index)]  # type: ignore[arg-type]
            except TypeError:
                raise ArgumentError(
                    f"a buffer is contiguous, so it takes [start:stop] or [row], not [{index!r}]"
                ) from None
            except IndexError:
                raise IndexError(f"row {index} is outside a buffer of shape {self.shape}") from None
            size = span.nbytes // length
            part = span.derive(row * size, size, span.shape[1:], span.dtype)
        return wrap(Buffer, part, self._owner)

    def _recast(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        span = self._inner
        return wrap(Buffer, span.derive(0, span.nbytes, shape, dtype), self._owner)

    def reshape(self, shape: Shape, *more: int) -> Buffer:
        """A view with another shape, of which one size may be -1.

        Raises:
          ArgumentError: if the shape does not have as many items.
        """
        sizes = check_shape(shape, -1) + check_shape(more, -1)
        known = -math.prod(sizes)
        if sizes.count(-1) == 1 and known:
            sizes = tuple(self.size // known if n == -1 else n for n in sizes)
        if math.prod(sizes) != self.size or -1 in sizes:
            raise ArgumentError(f"a buffer of shape {self.shape} cannot take the shape {sizes}")
        return self._recast(sizes, self.dtype)

    def view(self, dtype: DTypeLike) -> Buffer:
        """A view of the same bytes as another type. The last axis grows or shrinks to fit.

        Raises:
          ArgumentError: if the last axis is not a whole number of the new items.
        """
        other = check_dtype(dtype)
        if other.itemsize == self.dtype.itemsize:
            return self._recast(self.shape, other)
        count, left = divmod(math.prod(self.shape[-1:]) * self.dtype.itemsize, other.itemsize)
        if left:
            raise ArgumentError(f"the last axis of {self!r} is not a whole number of {other}")
        return self._recast((*self.shape[:-1], count), other)

    @protected
    async def download(self) -> NDArray[Any]:
        """A new NumPy array, with the result of every write that has been queued so far.

        Raises:
          KernelFault: if work that should have written these bytes faulted.
          Discarded: if such work was dropped. Both last until a fill, a copy or an `output`
            replaces the bytes.
        """
        span = self._inner
        array, order = np.empty(span.shape, span.dtype), Order(span.engine)
        try:
            await copies.read(span.engine.owner, order, array, span)
        except BaseException:
            order.close(discard=True)
            raise
        return array

    @protected
    async def wait_idle(self) -> None:
        """Waits for the work that has been queued so far on these bytes.

        Raises:
          Exception: the failure of such work, as for `download`.
        """
        runtime, span = self._runtime, self._inner
        await runtime.caller().checkpoint()
        runtime.engine.check_open()
        runtime.check_not_in_hook()
        for task, kind in accesses(span):
            if task.failure is None:
                await runtime.wait_resolved(task)
            raise_if_spoiled(task, kind)
            await runtime.wait_finished(task)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._exports.place(self._inner)

    @protected
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares the memory, ordered after the work queued so far.

        Where the consumer's stream cannot be made to wait for that, this blocks the thread.
        ``await buffer.wait_idle()`` first avoids that.
        """
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a buffer is shared in place; for a copy, `await buffer.download()`")
        return self._exports.export(self._inner, stream, max_version)

    @protected
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if self.memory != "host":
            raise ArgumentError(
                'only a buffer made with memory="host" has a NumPy view: '
                "use `await buffer.download()`"
            )
        span = self._inner
        self._exports.lend(span)
        if (clearing := span.allocation.clearing) is not None:
            self._exports.block_until_finished(clearing)
            span.allocation.clearing = None
        return np.asarray(host_view(span, span.dtype, span.shape), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Buffer {self.dtype}{list(self.shape)} in {self.memory} memory>"


def unordered(buffer: Buffer) -> Buffer:
    """A view with which launches neither wait for those of other streams, nor hold them up.

    It suits a counter that many streams add to atomically. Such launches are still ordered with
    the buffer's fills and copies, and still keep it alive.

    Raises:
      ArgumentError: if it is given no `Buffer`.
    """
    if not isinstance(buffer, Buffer):
        raise ArgumentError(f"unordered takes a Buffer, but got {type(buffer).__name__}")
    view = buffer.view(buffer.dtype)
    unwrap(view).unordered, unwrap(view).output = True, False
    return view


def output(buffer: Buffer) -> Buffer:
    """A view for a kernel that overwrites all of it, and reads nothing that was there.

    Like a fill, such a launch makes spoiled bytes good again. It follows the buffer's earlier work,
    but does not fail with that of other streams.

    Raises:
      ArgumentError: if it is given no `Buffer`.
    """
    if not isinstance(buffer, Buffer):
        raise ArgumentError(f"output takes a Buffer, but got {type(buffer).__name__}")
    view = buffer.view(buffer.dtype)
    unwrap(view).unordered, unwrap(view).output = False, True
    return view
