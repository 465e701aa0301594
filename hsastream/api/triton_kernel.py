"""Triton functions as kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, final

from hsastream.api.buffer import Buffer
from hsastream.api.kernel import Bound
from hsastream.args.geometry import Grid
from hsastream.args.refusals import as_listed, describe
from hsastream.errors import ArgumentError
from hsastream.interop.dynamo import is_tracing
from hsastream.native._launch import unwrap
from hsastream.public import Public
from hsastream.runtime.runtime import Runtime
from hsastream.triton_support.launch import Launcher

if TYPE_CHECKING:
    from hsastream.api.device import Device

TritonGrid = Grid | Callable[[dict[str, Any]], Grid]


@final
class TritonKernel(Public[Launcher]):
    """A Triton function, made by `triton`. Call it, launch it on a GPU's stream, or `bind` it.

    The first launch with each kind of arguments waits while it is compiled on another thread, and
    perhaps tuned. Until then, `Stream.launch_nowait` raises `WouldBlock`.
    """

    __slots__ = ()

    @property
    def name(self) -> str:
        """The function's name."""
        return self._inner.source.name

    def __getitem__(self, grid: TritonGrid) -> Callable[..., Any]:
        """The direct call: ``kernel[grid]`` takes and returns what ``fn[grid]`` does.

        It is queued on the current stream of its tensors' library, from any thread. The first call
        with each kind of arguments blocks while it is compiled, and perhaps tuned.
        """
        if is_tracing():
            function, constants = self._owner, self._inner.constants
            return lambda *args, **named: function[grid](*args, **named, **constants)
        return partial(self._inner.direct, grid)

    async def bind(
        self,
        device: Device,
        /,
        *args: Any,
        grid: TritonGrid | None = None,
        uses: Iterable[Buffer] | None = None,
        examples: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Bound:
        """Compiles and tunes it for these arguments if need be, and then does as `Kernel.bind`.

        Args:
          device: The `Device` to run on.
          args: As for `Stream.launch`. Any that is no ``tl.constexpr`` may be a `placeholder`.
          grid: A count of programs, a tuple of counts, or a function from the arguments and
            constants, by name, to either.
          uses: As for `Stream.launch`.
          examples: A value for each placeholder, by its name. It gives the type, and an autotuner
            tries its configs on it.
          named: As for `Stream.launch`.

        Raises:
          ArgumentError: if an argument does not fit its parameter.
          CompileError: with Triton's message.
          LoadError: if the device cannot run it.
        """
        runtime, used = unwrap(device), as_listed(uses)
        if type(runtime) is not Runtime:
            raise ArgumentError(f"bind takes the device first, but got {describe(device)}")
        if not isinstance(examples, Mapping | None):
            raise ArgumentError(f"examples= takes a dict, but got {describe(examples)}")
        await runtime.caller().checkpoint_if_cancelled()
        call, args = self._inner.call(args, named)
        request = call.request(device, grid, used)
        request.binds = True
        variant, meta = await call.resolve(request, call.with_heuristics(args), examples or {})
        await runtime.caller().checkpoint()
        self._inner.source.check_globals()
        arguments = variant.compiled.arguments(meta, request.variants.take)
        groups = variant.compiled.groups(grid, meta)
        bound: Bound = variant.kernel.bind(*arguments, grid=groups, uses=used)
        return bound

    def __repr__(self) -> str:
        constants = "".join(f" {name}={value}" for name, value in self._inner.constants.items())
        return f"<TritonKernel {self.name}{constants}>"
