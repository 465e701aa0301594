"""The direct call: kernels that need no device, stream or event loop."""

import os
from collections.abc import Callable, Sequence
from typing import Any, final

from hsastream.args.geometry import Grid, Size
from hsastream.compiler.languages import Language
from hsastream.compiler.unit import Unit, make_unit
from hsastream.direct import tracing
from hsastream.direct.places import place_of
from hsastream.direct.sources import Function, Source, key_of, source_of
from hsastream.errors import ArgumentError
from hsastream.interop.dynamo import is_tracing
from hsastream.native._launch import Caller, call_in_c, wrap
from hsastream.public import Public


@final
@call_in_c
class JitKernel(Public[Function], Caller):
    """One of a `JitModule`'s kernels. Call it from any thread. It can be pickled."""

    __slots__ = ()

    @property
    def name(self) -> str:
        """The name that it was looked up by."""
        return self._inner.name

    def resident_groups(self, block: Size | None = None, shared: int = 0, *, like: Any) -> int:
        """As `Kernel.resident_groups`, on the device of the tensor or array `like`."""
        _, table = self._inner.table(place_of((like,), self.name))
        return table.resident_groups(block, shared)

    def __call__(
        self, *args: Any, grid: Grid | None = None, block: Size | None = None, shared: int = 0
    ) -> None:
        """Runs it as an operation of the library that its tensors come from.

        On a GPU it is queued on that library's current stream, and the call returns at once unless
        the kernel prints. On NumPy arrays and host tensors, or with no tensor at all, it runs on
        the CPU, and has finished when the call returns. The first call on a device compiles it.

        Args:
          args: As for `Stream.launch`, with tensors or NumPy arrays for the pointers. One that is
            not ``const`` counts as written, for autograd and ``torch.compile``.
          grid: As for `Stream.launch`.
          block: As for `Stream.launch`.
          shared: The bytes of dynamic shared memory.

        Raises:
          ArgumentError: if an argument does not fit its parameter, the tensors are on different
            devices, or the kernel prints while a graph is being captured.
          GeometryError: if the grid, the block or the shared memory does not fit.
          CompileError: if the source does not compile for this device.
          LoadError: if the source has no such kernel.
          KernelFault: if the call waited for the kernel, and that failed.
        """
        function = self._inner
        if is_tracing():
            return tracing.trace(function.source.token, function.key, args, grid, block, shared)
        return function.call(args, grid, block, shared)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpickle, (tuple(self._inner.source.unit), self._inner.key)

    def __repr__(self) -> str:
        return f"<JitKernel {self.name}>"


@final
class JitModule(Public[Source]):
    """Source that is compiled when its kernels are called, made by `jit`. It can be pickled.

    ``module[name]`` gives a `JitKernel` by its plain, demangled or linker name. Whether there is
    such a kernel is known only at its first call.
    """

    __slots__ = ()

    def __getitem__(self, name: str) -> JitKernel:
        if is_tracing():
            return tracing.TracedKernel(self._inner.token, name)  # type: ignore[return-value]
        if not isinstance(name, str):
            raise ArgumentError(f"a kernel's name is a str, but got {name!r}")
        function = self._inner.function(name)
        if function.subject is function:
            function.subject = wrap(JitKernel, function, None)
        kernel: JitKernel = function.subject
        return kernel

    def kernel(
        self, name: str, *, cooperative: bool | None = None, cluster: Size | None = None
    ) -> JitKernel:
        """The same as ``module[name]``, with how it must be launched, as for `Module.kernel`."""
        if is_tracing():
            traced = tracing.TracedModule(self._inner.token)
            return traced.kernel(name, cooperative=cooperative, cluster=cluster)  # type: ignore[return-value]
        return self[key_of(name, cooperative, cluster)]

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpickle, (tuple(self._inner.unit),)

    def __repr__(self) -> str:
        return f"<JitModule {self._inner.token[:8]}>"


def _unpickle(unit: tuple[Any, ...], name: str | None = None) -> JitModule | JitKernel:
    module = wrap(JitModule, source_of(Unit(*unit)), None)
    return module if name is None else module[name]


def jit(
    source: str | os.PathLike[str],
    options: Sequence[str] = (),
    *,
    instances: Sequence[str] = (),
    language: Language | None = None,
) -> JitModule:
    """Kernels to call on tensors and NumPy arrays, with no device, stream or event loop.

    Nothing is compiled until a kernel is called, and then once for each device in the life of the
    process. Results are cached on disk. ``HSASTREAM_CHECK=1`` applies, as for `open_device`.

    Args:
      source: HIP or CUDA C++: the text itself, or a `Path` to a file.
      options: The compiler's, such as ``["-DN=4", "-Iinclude"]``.
      instances: Kernel templates to instantiate, such as ``["scale<float, 4>"]``.
      language: As for `Device.compile`.

    Example::

        scale = hs.jit(SOURCE)["scale"]
        scale(x, 3.0, x.numel(), grid=hs.cover(x.numel()))
    """
    if is_tracing():
        token = tracing.token_of(source, options, instances, language)
        return tracing.TracedModule(token)  # type: ignore[return-value]
    return wrap(JitModule, source_of(make_unit(source, options, instances, language)), None)
