"""What we need of each library that has tensors: their layout, and its current stream.

None is imported here. A library that the program has not imported has no tensors and no stream.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from hsastream.abi import dlpack
from hsastream.errors import ArgumentError
from hsastream.native._launch import current_stream, describe_tensor

Place = tuple[int, int]  # DLPack's device type and number
Modes = Callable[[], AbstractContextManager[object]]
Undo = Callable[[], object]


def capsule_of(tensor: Any, stream: int | None) -> object:
    try:
        try:
            return tensor.__dlpack__(stream=stream, max_version=dlpack.VERSION)
        except TypeError:  # the standard's way to learn that a producer predates versions
            return tensor.__dlpack__(stream=stream)
    except BufferError as error:
        raise ArgumentError(f"the tensor cannot be shared: {error}") from error


class Library:
    """Any producer. With no exchange table it hides its stream, and only `__dlpack__` orders."""

    immutable = False  # so that nothing which it does later has to follow our work
    sets_flags = True

    def __init__(self, kind: type, place: Place) -> None:
        self._place = place
        self._default = dlpack.default_stream(place)
        self.table = table = getattr(kind, "__dlpack_c_exchange_api__", None)
        self.shows_stream = table is not None
        # Gives what is equal for tensors that are alike in all that a launch checks.
        self.key: Callable[[Any], Hashable] | None = None
        if table is not None:
            self.key = partial(describe_tensor, table, self.sets_flags)

    def stream(self) -> int:
        """Its current one, if it `shows_stream`."""
        return current_stream(self.table, *self._place) or self._default

    def export(self, tensor: Any, stream: int | None) -> object:
        return capsule_of(tensor, stream)

    def plain(self, tensor: Any) -> bool:
        """Whether its memory holds the values that it stands for."""
        return True

    def ready(self, tensor: Any) -> bool:
        """Whether it is known that no work on it is pending."""
        return False


class Torch(Library):
    sets_flags = False

    def __init__(self, kind: type, place: Place) -> None:
        super().__init__(kind, place)
        self.shows_stream = True
        self._cuda = sys.modules["torch"].cuda  # which is also its name for ROCm
        self._streams: dict[int, Any] = {}  # asking torch for these takes microseconds

    def stream(self) -> int:
        if self.table is not None:
            return current_stream(self.table, *self._place) or self._default
        return self._cuda.current_stream(self._place[1]).cuda_stream or self._default

    def export(self, tensor: Any, stream: int | None) -> object:
        return capsule_of(tensor.detach(), stream)

    def plain(self, tensor: Any) -> bool:
        return not (tensor.is_conj() or tensor.is_neg())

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
        self.shows_stream = True
        self._cuda = sys.modules["cupy"].cuda
        self._streams: dict[int, Any] = {self._default: self._cuda.Stream.null}
        self.key = self.key or (lambda a: (a.data.ptr, a.shape, a.strides, a.dtype))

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

    def __init__(self, kind: type, place: Place) -> None:
        super().__init__(kind, place)
        # It has no current stream, and only a capsule keeps an array from being donated.
        self.shows_stream, self.key = False, None

    def ready(self, tensor: Any) -> bool:
        return bool(tensor.is_ready())


_KNOWN = (("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy), ("jax", "Array", Jax))


def library_of(tensor: object, place: Place) -> Library:
    for module, name, library in _KNOWN:
        if isinstance(tensor, getattr(sys.modules.get(module), name, ())):
            return library(type(tensor), place)
    return Library(type(tensor), place)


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
