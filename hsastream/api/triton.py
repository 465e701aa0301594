"""Triton functions as kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, final

from hsastream.api.buffer import Buffer
from hsastream.api.kernel import Bound
from hsastream.args.geometry import Grid
from hsastream.args.refusals import as_listed, describe
from hsastream.errors import ArgumentError
from hsastream.native._launch import unwrap, wrap
from hsastream.public import Public
from hsastream.runtime.runtime import Runtime
from hsastream.triton_support.launch import Function, Launcher
from hsastream.triton_support.source import hashable

if TYPE_CHECKING:
    from hsastream.api.device import Device

TritonGrid = Grid | Callable[[dict[str, Any]], Grid]


@final
class TritonKernel(Public[Launcher]):
    """A Triton function, made by `triton`. Launch it on a stream of any GPU, or `bind` it.

    The first launch with each kind of arguments waits while it is compiled on another thread, and
    perhaps tuned. Until then, `Stream.launch_nowait` raises `WouldBlock`.
    """

    __slots__ = ()

    @property
    def name(self) -> str:
        """The function's name."""
        return self._inner.source.name

    async def bind(
        self,
        device: Device,
        /,
        *args: Any,
        grid: TritonGrid | None = None,
        uses: Iterable[Buffer] | None = None,
        examples: Mapping[str, Any] | None = None,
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
        variant, meta = await self._inner.resolve(device, args, grid, used, examples)
        await runtime.caller().checkpoint()
        self._inner.source.check_globals()
        groups = grid(meta) if callable(grid) else grid
        return variant.kernel.bind(*variant.arguments(meta), grid=groups, uses=used)

    def __repr__(self) -> str:
        constants = "".join(f" {name}={value}" for name, value in self._inner.constants.items())
        return f"<TritonKernel {self.name}{constants}>"


def triton(fn: Any, /, **constants: Any) -> TritonKernel:
    """A Triton function as a kernel. Compiled code and tuning are kept with the function.

    Args:
      fn: A ``@triton.jit`` function, perhaps under ``@triton.heuristics`` and ``@triton.autotune``.
      constants: What you would pass to Triton by name: values of parameters, and options such
        as ``num_warps``. A launch's arguments fill the other parameters, in order.

    Raises:
      ArgumentError: if it is no such function, has hooks, or its autotuner sets a constant too.

    Example::

        await stream.launch(hs.triton(add, BLOCK=256), x, y, out, n, grid=triton.cdiv(n, 256))
    """
    function = Function.of(fn)
    for name, value in constants.items():
        if type(value) is not int and (not hashable(value) or hasattr(value, "__dlpack__")):
            raise ArgumentError(
                f"{function.source.name}: {name}= must be a hashable constant, but is "
                f"{describe(value)}. Buffers and tensors go to the launch"
            )
    return wrap(TritonKernel, function.launcher(**constants), fn)
