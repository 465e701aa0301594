"""Other libraries' tensors, seen as buffers."""

from collections.abc import Hashable
from functools import partial
from typing import Any, final

import numpy as np

from hsastream.abi import dlpack
from hsastream.errors import ArgumentError
from hsastream.interop.exports import Exports
from hsastream.interop.libraries import Library, library_of
from hsastream.native._launch import Allocation, Span, recall_tensor, unwrap, wrap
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
    if not is_tensor(tensor):
        raise ArgumentError(f"strided takes another library's tensor, not {type(tensor).__name__}")
    return wrap(Strided, tensor, None)


def alias(tensor: Any) -> Any:
    """A tensor on the same memory, which nobody else can point at other memory."""
    if type(tensor) is Strided:
        return strided(alias(unwrap(tensor)))
    return tensor.detach() if hasattr(tensor, "detach") else tensor


def _check_plain(library: Library, tensor: object) -> None:
    if not library.plain(tensor):
        raise ArgumentError(
            "the tensor cannot be shared: its values are conjugated or negated lazily: "
            "use resolve_conj() or resolve_neg()"
        )


class Tensors:
    """A device's view of tensors. Nothing here orders anything: see `ForeignStreams`."""

    def __init__(self, runtime: Runtime) -> None:
        self._engine = engine = runtime.engine
        self._exports = runtime.part(Exports)
        self._place = engine.backend.dlpack_device
        self._libraries: dict[type, Library] = {}
        # These hold no tensor, so each serves whichever tensor next has its address and layout.
        self._known: dict[Hashable, Span] = {}
        self._tables: dict[type, object] = {}  # of the types that C can look up by itself
        # None if it is no tensor. Whoever uses the Span has to keep the tensor alive.
        self.adopt = partial(recall_tensor, self._tables, self._known, self._adopt)
        self._exports.on_lend = self._known.clear  # an address may have become ours

    def library(self, tensor: object) -> Library:
        if (library := self._libraries.get(type(tensor))) is None:
            library = self._libraries[type(tensor)] = library_of(tensor, self._place)
            if library.table is not None and not library.sets_flags:
                self._tables[type(tensor)] = library.table
        return library

    def _adopt(self, value: Any) -> Span | None:
        library = self._libraries.get(type(value))
        if library is None:
            if type(value) is Strided:
                return self._inspect(unwrap(value), None, any_strides=True)
            return self._inspect(value, None) if is_tensor(value) else None
        if library.key is None:
            return self._inspect(value, None)
        try:
            key = library.key(value)
        except Exception:
            return self._inspect(value, None)  # which says what is wrong
        return known if (known := self._known.get(key)) is not None else self._inspect(value, key)

    def _inspect(self, tensor: Any, key: Hashable, *, any_strides: bool = False) -> Span:
        library, capsule = self.library(tensor), None
        try:
            shown = key if key is not None or library.key is None else library.key(tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]  # a trace of the library's C++ may follow
            raise ArgumentError(f"the tensor cannot be shared: {reason}") from None
        if type(shown) is bytes:
            found = dlpack.unpack(shown)
            self._check_place(found.device)
        else:
            found = dlpack.read(capsule := self.export(tensor))
        _check_plain(library, tensor)
        found = found.extent() if any_strides else found.contiguous()
        span = self.span(found, library, None if shown else capsule)
        # DLPack does not show whether a complex tensor is conjugated.
        if key is not None and found.dtype.kind != "c":
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[key] = span
        return span

    def _check_place(self, place: tuple[int, int]) -> None:
        if place != self._place:
            raise ArgumentError(
                f"{self._engine!r} is DLPack device {self._place}, but the tensor "
                f"is on {place}: move it there, or use device.upload for one on the host"
            )

    def export(self, tensor: Any) -> object:
        """A capsule. If its library hides its stream, the import stream now follows its work."""
        kind, number = map(int, tensor.__dlpack_device__())
        self._check_place((kind, number))
        library, stream = self.library(tensor), self._engine.backend.import_stream()
        _check_plain(library, tensor)
        unordered = stream is not None and library.shows_stream
        return library.export(tensor, dlpack.NO_ORDERING if unordered else stream)

    def span(
        self,
        found: dlpack.Tensor,
        library: Library,
        owner: object,
        kind: type[Allocation] = Argument,
    ) -> Span:
        if found.nbytes and not found.address:
            raise ArgumentError("the tensor has no memory of its own: pass a plain, dense tensor")
        place = found.address, found.nbytes
        history, allocation = self._exports.history_of(*place), kind("device", owner)
        span = Span(self._engine, allocation, history, *place, found.shape, found.dtype)
        span.read_only = found.read_only or library.immutable
        return span

    def for_copy(self, value: Any) -> Span | Array:
        """A Span if it can be one, or an array if it is on the host. Either keeps the tensor."""
        if not is_tensor(value):
            return value  # type: ignore[no-any-return]
        library = self.library(value)
        if int(value.__dlpack_device__()[0]) not in dlpack.HOST_KINDS:
            capsule = self.export(value)
            return self.span(dlpack.read(capsule).contiguous(), library, capsule)
        _check_plain(library, value)
        found = dlpack.read(capsule := library.export(value, None))
        whole = found.extent()
        if found.device == self._place and found.is_contiguous:
            return self.span(found, library, capsule)
        memory = host_view(self.span(whole, library, capsule), found.dtype, whole.shape)
        strides = [stride * found.dtype.itemsize for stride in found.strides]
        array = np.ndarray(found.shape, found.dtype, memory, 0, strides if memory.size else None)
        array.flags.writeable = not (found.read_only or library.immutable)
        return array
