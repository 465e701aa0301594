"""What we need of each library that has tensors: their layout, and its current stream.

None is imported here. A library that the program has not imported has no tensors and no stream.
"""

import ctypes
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from hsastream.abi import dlpack
from hsastream.engine.history import WRITES
from hsastream.engine.ops import Kind, parts_of
from hsastream.errors import ArgumentError
from hsastream.interop.gradients import bar_gradient
from hsastream.native._launch import Op, Producer, Span

Place = tuple[int, int]  # DLPack's device type and number
Modes = Callable[[], AbstractContextManager[object]]
Undo = Callable[[], object]


_NO_MEMORY = "the tensor has no memory of its own: pass a plain, dense tensor"


def capsule_of(tensor: Any, stream: int | None) -> object:
    try:
        try:
            return tensor.__dlpack__(stream=stream, max_version=dlpack.VERSION)
        except TypeError:  # the standard's way to learn that a producer predates versions
            return tensor.__dlpack__(stream=stream)
    except BufferError as error:
        raise ArgumentError(f"the tensor cannot be shared: {error}") from error


class Library(Producer):
    """Any producer. With no exchange table it hides its stream, and only `__dlpack__` orders."""

    immutable = False  # so that nothing which it does later has to follow our work

    def __init__(self, kind: type, place: Place) -> None:
        self._place, self._default = place, dlpack.default_stream(place)
        super().__init__(self._table_of(kind), *place, self._default)
        self.shows_stream, self.sets_flags = self.table is not None, True
        # Gives what is equal for tensors that are alike in all that a launch checks.
        self.key: Callable[[Any], Hashable] | None = self.layout if self.table else None

    def _table_of(self, kind: type) -> object:
        return getattr(kind, "__dlpack_c_exchange_api__", None)

    def stream(self) -> int:
        """Its current one, if it `shows_stream`."""
        return self.table_stream()

    def describe(self, tensor: Any) -> dlpack.Tensor | None:
        """None if only an export can tell."""
        return dlpack.unpack(self.layout(tensor)) if self.table else None

    def export(self, tensor: Any, stream: int | None) -> object:
        return capsule_of(tensor, stream)

    def check_values(self, tensor: Any) -> None:
        """Raises unless its memory holds the values that it stands for."""

    def check_memory(self, tensor: Any, whole: Span) -> None:
        """Raises unless it has all of these bytes."""
        if whole.nbytes and not whole.address:
            raise ArgumentError(_NO_MEMORY)

    def alias(self, tensor: Any) -> Any:
        """A tensor on the same memory, which nobody else can point at other memory."""
        return tensor

    def moved(self, tensor: Any, span: Span) -> bool:
        """Whether it has other memory, or another layout, than when the Span was made."""
        return False

    def ready(self, tensor: Any) -> bool:
        """Whether it is known that no work on it is pending."""
        return False

    def in_transit(self, tensor: Any) -> bool:
        """Whether its stream on our device may have work for a tensor that is on the host."""
        return False


def _describe_array(array: Any, address: int, place: Place, *, read_only: bool) -> dlpack.Tensor:
    size = array.dtype.itemsize
    if array.dtype.hasobject or not array.dtype.isnative or not size:
        raise ArgumentError(f"a kernel takes plain values in native byte order, not {array.dtype}")
    if any(stride % size for n, stride in zip(array.shape, array.strides, strict=True) if n > 1):
        raise ArgumentError(f"its strides of {array.strides} bytes are not whole items")
    strides = tuple(stride // size for stride in array.strides)
    return dlpack.Tensor(address, place, array.shape, strides, array.dtype, read_only)


class NumPy(Library):
    """For the direct call alone. A stream takes an array only in a copy."""

    def __init__(self, kind: type, place: Place) -> None:
        super().__init__(kind, place)
        self.key = lambda a: (a.__array_interface__["data"], a.shape, a.strides, a.dtype)

    def _table_of(self, kind: type) -> object:
        return None

    def describe(self, tensor: Any) -> dlpack.Tensor:
        address, read_only = tensor.__array_interface__["data"]
        return _describe_array(tensor, address, (dlpack.CPU, 0), read_only=read_only)


_TORCH_CALLS = (
    "_ZN2at6native6is_negERKNS_6TensorE",
    "aoti_torch_get_storage_size",
    "aoti_torch_get_storage_offset",
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZN3c108GradMode10is_enabledEv",
    "_ZN5torch8autograd4impl14grad_fn_unsafeERKN2at6TensorE",
    "_ZN5torch8autograd4impl22get_view_autograd_metaERKN2at10TensorBaseE",
)


@cache
def _torch_calls() -> list[int] | None:
    """What lets C make `Torch`'s checks, at a tenth of their cost through Python.

    They take the `at::Tensor` that follows a tensor's object header. With a PyTorch that is built
    otherwise, every tensor takes the way through Python.
    """
    torch = sys.modules["torch"]
    library = ctypes.CDLL(torch._C.__file__)  # noqa: SLF001
    sample = torch.Tensor()
    held = ctypes.c_void_p.from_address(id(sample) + object.__basicsize__).value
    if held != sample._cdata or not all(hasattr(library, name) for name in _TORCH_CALLS):  # noqa: SLF001
        return None
    return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _TORCH_CALLS]


class Torch(Library):
    def __init__(self, kind: type, place: Place) -> None:
        super().__init__(kind, place)
        torch = sys.modules["torch"]
        self.shows_stream, self.sets_flags, self.stream_ordered = True, False, True
        # `torch.autograd.graph.increment_version` is this, behind a check that costs as much.
        self.bump = torch._C._increment_version  # noqa: SLF001
        self.hides_state = True
        if calls := _torch_calls():
            self.use_torch_calls(*calls)
        self._cuda = torch.cuda  # which is also its name for ROCm
        self._streams: dict[int, Any] = {}  # asking torch for these takes microseconds

    def stream(self) -> int:
        if self.table is not None:
            return self.table_stream()
        return self._cuda.current_stream(self._place[1]).cuda_stream or self._default

    def export(self, tensor: Any, stream: int | None) -> object:
        return capsule_of(tensor.detach(), stream)

    def check_values(self, tensor: Any) -> None:
        if tensor.is_conj() or tensor.is_neg():
            raise ArgumentError(
                "the tensor cannot be shared: its values are conjugated or negated lazily: "
                "use resolve_conj() or resolve_neg()"
            )

    def check_memory(self, tensor: Any, whole: Span) -> None:
        super().check_memory(tensor, whole)
        if not whole.nbytes:
            return
        needed = tensor.storage_offset() * whole.dtype.itemsize + whole.nbytes
        if (size := tensor.untyped_storage().nbytes()) < needed:
            raise ArgumentError(
                f"the tensor's storage has {size} bytes of the {needed} that it needs: "
                "it has been freed or resized"
            )

    def bar_gradients(self, op: Op) -> None:
        """C calls it after `bump`. Autograd sees for itself what an external call does."""
        for part in parts_of(op):
            for span, kind in (part.kind != Kind.CALL and part.tensors) or ():
                if kind & WRITES and isinstance(span.library, Torch):
                    bar_gradient(span.tensor, str(getattr(part.subject, "name", part.subject)))

    def alias(self, tensor: Any) -> Any:
        return tensor.detach()

    def moved(self, tensor: Any, span: Span) -> bool:
        if tensor.data_ptr() != span.address and (span.address or tensor.numel()):
            return True
        if (was := span.pinned) is not None and was is not tensor:
            layouts = [(each.shape, each.stride(), each.dtype) for each in (was, tensor)]
            if layouts[0] != layouts[1]:
                return True
        try:
            self.check_values(tensor)
            self.check_memory(tensor, span)
        except ArgumentError:
            return True
        return False

    def in_transit(self, tensor: Any) -> bool:
        on_gpu = self._place[0] != dlpack.CPU and self._cuda.is_initialized()
        return bool(on_gpu and tensor.is_pinned())

    def switch(self, stream: int) -> Undo | None:
        """Makes a stream current, and with it our device."""
        cuda, streams, index = self._cuda, self._streams, self._place[1]
        device, before = cuda.current_device(), self.stream()
        if before == stream and device == index:
            return None
        if before not in streams:
            streams[before] = cuda.current_stream(index)
        if stream not in streams:
            default = stream == self._default
            streams[stream] = (
                cuda.default_stream(index) if default else cuda.ExternalStream(stream, index)
            )
        cuda.set_stream(streams[stream])

        def undo() -> None:
            cuda.set_stream(streams[before])
            if device != index:
                cuda.set_device(device)

        return undo


class _Handle:
    """A stream, as the CUDA stream protocol shows it."""

    def __init__(self, stream: int) -> None:
        self.__cuda_stream__ = lambda: (0, stream)


class CuPy(Library):
    def __init__(self, kind: type, place: Place) -> None:
        super().__init__(kind, place)
        self.shows_stream = self.stream_ordered = True
        self._cuda = sys.modules["cupy"].cuda
        self._streams: dict[int, Any] = {self._default: self._cuda.Stream.null}
        self.key, self.sets_flags = self._key, False

    def _key(self, array: Any) -> Hashable:
        """C finds an array by its layout. DLPack has none for a structured dtype."""
        if self.table is not None and array.dtype.kind in "biuf":
            return self.layout(array)
        return array.data.ptr, array.shape, array.strides, array.dtype

    def describe(self, tensor: Any) -> dlpack.Tensor:
        """Its DLPack has wrong numbers for negative strides."""
        kind = dlpack.ROCM if self._cuda.runtime.is_hip else dlpack.CUDA
        return _describe_array(tensor, tensor.data.ptr, (kind, tensor.device.id), read_only=False)

    def stream(self) -> int:
        return self._cuda.get_current_stream(self._place[1]).ptr or self._default

    def switch(self, stream: int) -> Undo | None:
        """Makes a stream current, and with it our device."""
        cuda, index = self._cuda, self._place[1]
        device, before = cuda.runtime.getDevice(), cuda.get_current_stream(index)
        if (before.ptr or self._default) == stream and device == index:
            return None
        if device != index:
            cuda.runtime.setDevice(index)
        if stream not in self._streams:
            modern = hasattr(cuda.Stream, "from_external")  # since CuPy 14
            self._streams[stream] = (
                cuda.Stream.from_external(_Handle(stream))
                if modern
                else cuda.ExternalStream(stream, index)
            )
        # Not `use`: leaving a `with` of the function's own would go back to the stream before.
        entered = self._streams[stream].__enter__()

        def undo() -> None:
            entered.__exit__(None, None, None)
            before.use()
            if device != index:
                cuda.runtime.setDevice(device)

        return undo


class Jax(Library):
    immutable = True

    def _table_of(self, kind: type) -> object:
        """It has no current stream, and only a capsule keeps an array from being donated."""
        return None

    def ready(self, tensor: Any) -> bool:
        return bool(tensor.is_ready())


_KNOWN = (("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy), ("jax", "Array", Jax))


def library_of(tensor: object, place: Place) -> Library:
    if isinstance(tensor, np.ndarray):
        return NumPy(type(tensor), place)
    for module, name, library in _KNOWN:
        if isinstance(tensor, getattr(sys.modules.get(module), name, ())):
            return library(type(tensor), place)
    return Library(type(tensor), place)


def device_of(tensor: Any) -> Place:
    """As `__dlpack_device__`, but PyTorch's host tensors are on the CPU, pinned or not.

    To tell which, PyTorch asks the GPU's driver. That fails in a `DataLoader`'s forked worker.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor) and tensor.is_cpu:
        return dlpack.CPU, 0
    kind, number = map(int, tensor.__dlpack_device__())
    return kind, number


def thread_modes() -> Modes:
    """PyTorch's gradient and autocast modes as they are now, for a call that is made later."""
    if (torch := sys.modules.get("torch")) is None:
        return nullcontext
    gradients, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def autocast(kind: str) -> tuple[object, bool]:
        return torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    casts = {kind: autocast(kind) for kind in ("cpu", "cuda")}

    @contextmanager
    def restored() -> Iterator[None]:
        with (
            torch.inference_mode(inference),
            torch.set_grad_enabled(gradients),
            ExitStack() as more,
        ):
            for kind, cast in casts.items():
                if cast != autocast(kind):
                    more.enter_context(torch.autocast(kind, *cast))
            yield

    return restored


class CurrentStreams:
    """Sets the current stream of each library that the program has imported."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._imported: tuple[bool, bool] = False, False
        self._libraries: list[Torch | CuPy] = []

    def _look(self) -> list[Torch | CuPy]:
        found: list[Torch | CuPy] = []
        on_rocm = self._place[0] == dlpack.ROCM
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch and (torch.version.hip if on_rocm else torch.version.cuda):
            found.append(Torch(torch.Tensor, self._place))
        if cupy and bool(cupy.cuda.runtime.is_hip) == on_rocm:
            found.append(CuPy(cupy.ndarray, self._place))
        return found

    def run(self, function: Callable[[int], object], stream: int) -> object:
        if (imported := ("torch" in sys.modules, "cupy" in sys.modules)) != self._imported:
            self._libraries, self._imported = self._look(), imported
        undos = []
        try:
            for library in self._libraries:
                if undo := library.switch(stream):
                    undos.append(undo)
            return function(stream)
        finally:
            while undos:
                undos.pop()()


def lasting_stream(stream: int, place: Place) -> object | None:
    """What keeps a stream's handle valid. None if its library may destroy it unseen."""
    if stream == dlpack.default_stream(place):
        return stream
    for current in _current_with(stream, place):
        # PyTorch never destroys its own streams, which it numbers. Another's goes by its handle.
        if getattr(current, "stream_id", stream) != stream:
            return stream
        if (cupy := sys.modules.get("cupy")) and type(current) is cupy.cuda.Stream:
            return current  # type: ignore[no-any-return]
    return None


def may_be_jax(stream: int, place: Place) -> bool:
    """JAX names a stream that only waits for exports, and so says nothing of its work on them."""
    return "jax" in sys.modules and not _current_with(stream, place)


def _current_with(stream: int, place: Place) -> list[Any]:
    """PyTorch's current stream and CuPy's, if they have this handle."""
    torch, cupy, found = sys.modules.get("torch"), sys.modules.get("cupy"), []
    if torch and torch.cuda.is_initialized():
        found.append(((current := torch.cuda.current_stream(place[1])).cuda_stream, current))
    if cupy:
        found.append(((current := cupy.cuda.get_current_stream(place[1])).ptr, current))
    return [current for handle, current in found if handle == stream]
