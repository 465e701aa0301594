"""Other libraries' tensors, seen as buffers."""

from collections.abc import Hashable
from typing import Any, final

import numpy as np

from hsastream.abi import dlpack
from hsastream.errors import ArgumentError
from hsastream.interop.exports import Exports
from hsastream.interop.libraries import Library, Place, device_of, library_of
from hsastream.native._launch import Allocation, History, Intake, Span, unwrap, wrap
from hsastream.public import Public
from hsastream.runtime.runtime import Runtime
from hsastream.transfers.staging import Array, host_view

_OURS = (Public, np.ndarray)
_MOST_KNOWN = 4096  # tensors whose checks are remembered


class Argument(Allocation):
    """The memory of a tensor that is passed as it is, and that its library goes on using."""

    __slots__ = ()


def is_tensor(value: object) -> bool:
    return not isinstance(value, _OURS) and hasattr(value, "__dlpack__")


@final
class Strided(Public[Any]):
    """A tensor that a kernel may take though it is not contiguous, made by `strided`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<Strided {type(self._inner).__name__}>"


def strided(tensor: Any) -> Strided:
    """Passes a tensor that is not contiguous, to a kernel that is also given its strides.

    The kernel gets the address of its first item. All the bytes from there to its last item count
    as used. No stride may be negative.

    Raises:
      ArgumentError: if it is given no tensor of another library.
    """
    if not is_tensor(tensor) and not isinstance(tensor, np.ndarray):
        raise ArgumentError(f"strided takes another library's tensor, not {type(tensor).__name__}")
    return wrap(Strided, tensor, None)


def owning(span: Span) -> Span:
    """A tensor's memory as a buffer's: it keeps that alive, but is not ordered with its library."""
    owner = Allocation("device", (span.library.alias(span.tensor), span.allocation))
    place = span.address, span.nbytes
    other = Span(span.engine, owner, span.history, *place, span.shape, span.dtype)
    other.read_only = span.read_only
    return other


class Tensors:
    """The one way in for tensors. Nothing here orders anything: see `ForeignStreams`.

    `adopt` gives a new Span that holds its tensor, or None for any other value. `owner` is that
    Span's engine.
    """

    def __init__(self, owner: object, place: Place, *, arrays: bool = False) -> None:
        self._owner, self._place, self._arrays = owner, place, arrays
        self._history = History(0, 2**64 - 1)  # two tensors may overlap, so all share one
        self._libraries: dict[type, Library] = {}
        # These hold no tensor, so each serves whichever tensor next has its address and layout.
        self._known: dict[Hashable, Span] = {}
        self.adopt = Intake(self._libraries, self._known, self._adopt)

    def _history_of(self, address: int, size: int) -> History:
        return self._history

    def _import_stream(self) -> int | None:
        """What a library that hides its stream is told to order with its work."""
        return None

    def library(self, tensor: object) -> Library:
        if (library := self._libraries.get(type(tensor))) is None:
            library = self._libraries[type(tensor)] = library_of(tensor, self._place)
        return library

    def _adopt(self, value: Any) -> Span | None:
        any_strides = type(value) is Strided
        tensor = unwrap(value) if any_strides else value
        if (library := self._libraries.get(type(tensor))) is None:
            if not (self._arrays if isinstance(tensor, np.ndarray) else is_tensor(tensor)):
                return None
            library = self.library(tensor)
        try:
            library.check_values(tensor)
            key = library.key and library.key(tensor)
            known = self._known.get(key := key and ((key, Strided) if any_strides else key))
            if known is not None:
                library.check_memory(tensor, known)
            return (known or self._inspect(tensor, key, any_strides)).of_tensor(tensor, library)
        except ArgumentError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]  # a trace of the library's C++ may follow
            raise ArgumentError(f"the tensor cannot be shared: {reason}") from None

    def _inspect(self, tensor: Any, key: Hashable, any_strides: bool) -> Span:
        library, capsule = self.library(tensor), None
        if (found := library.describe(tensor)) is None:
            found = dlpack.read(capsule := self.export(tensor))
        else:
            self._check_place(found.device)
        found = found.extent() if any_strides else found.contiguous()
        span = self.span(tensor, found, capsule)
        # DLPack does not show whether a complex tensor is conjugated.
        if key and found.dtype.kind != "c":
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[key] = span
        return span

    def _check_place(self, place: Place) -> None:
        if place != self._place:
            raise ArgumentError(
                f"{self._owner!r} is DLPack device {self._place}, but the tensor "
                f"is on {place}: move it there, or use device.upload for one on the host"
            )

    def export(self, tensor: Any) -> object:
        """A capsule. If its library hides its stream, the import stream now follows its work."""
        self._check_place(device_of(tensor))
        library, stream = library_of(tensor, self._place), self._import_stream()
        library.check_values(tensor)
        unordered = stream is not None and library.shows_stream
        return library.export(tensor, dlpack.NO_ORDERING if unordered else stream)

    def span(
        self, tensor: Any, whole: dlpack.Tensor, owner: object, kind: type[Allocation] = Argument
    ) -> Span:
        """Of bytes with no gaps. It does not hold the tensor."""
        library = self._libraries.get(type(tensor)) or library_of(tensor, self._place)
        place = whole.address, whole.nbytes
        history, allocation = self._history_of(*place), kind("device", owner)
        span = Span(self._owner, allocation, history, *place, whole.shape, whole.dtype)
        library.check_memory(tensor, span)
        span.read_only = whole.read_only or library.immutable
        span.pinned = None if history is self._history or kind is not Argument else allocation
        return span


class DeviceTensors(Tensors):
    """Those of an open device, whose own memory may come back as a tensor."""

    def __init__(self, runtime: Runtime) -> None:
        self._backend, self._exports = runtime.engine.backend, runtime.part(Exports)
        super().__init__(runtime.engine, self._backend.dlpack_device)
        self._history = self._exports.foreign
        self._exports.on_lend = self._known.clear  # an address may have become ours

    def _history_of(self, address: int, size: int) -> History:
        return self._exports.history_of(address, size)

    def _import_stream(self) -> int | None:
        return self._backend.import_stream()

    def for_copy(self, tensor: Any) -> tuple[Span, Array | None]:
        """Its bytes; and an array on them if it is on the host, and is no buffer of the device."""
        if device_of(tensor)[0] not in dlpack.HOST_KINDS:
            span = self.adopt(tensor)
            assert span is not None
            return span, None
        library = self.library(tensor)
        library.check_values(tensor)
        found = dlpack.read(capsule := library.export(tensor, None))
        if found.device == self._place and found.is_contiguous:
            return self.span(tensor, found, capsule).of_tensor(tensor, library), None
        whole = self.span(tensor, found.extent(), capsule).of_tensor(tensor, library)
        memory = host_view(whole, found.dtype, whole.shape)
        strides = [stride * found.dtype.itemsize for stride in found.strides]
        array = np.ndarray(found.shape, found.dtype, memory, 0, strides if memory.size else None)
        array.flags.writeable = not whole.read_only
        return whole, array
