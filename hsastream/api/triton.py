"""Makes kernels of Triton functions."""

from typing import Any

from hsastream.api.opening import open_device
from hsastream.api.triton_kernel import TritonKernel
from hsastream.args.refusals import describe
from hsastream.errors import ArgumentError
from hsastream.interop.dynamo import is_tracing
from hsastream.native._launch import wrap
from hsastream.triton_support.arguments import CONSTANTS
from hsastream.triton_support.function import Function
from hsastream.triton_support.launch import Launcher
from hsastream.triton_support.source import is_constant

__all__ = ["TritonKernel", "triton"]

_MOST_KERNELS = 256  # for one function. Forgetting them loses no compiled code


class _Traced:
    """Under `torch.compile`, which has its own way with Triton's functions."""

    def __init__(self, function: Any, constants: dict[str, Any]) -> None:
        self.function, self.constants = function, constants

    def __getitem__(self, grid: Any) -> Any:
        return lambda *args, **named: self.function[grid](*args, **named, **self.constants)


def triton(fn: Any, /, **constants: Any) -> TritonKernel:
    """A Triton function as a kernel. Compiled code and tuning are kept with the function.

    Args:
      fn: A ``@triton.jit`` function, perhaps under ``@triton.heuristics`` and ``@triton.autotune``.
      constants: Values of parameters, and options such as ``num_warps``, for every launch. A
        launch's positional arguments fill the other parameters, in order.

    Raises:
      ArgumentError: if it is no such function, or its autotuner sets a constant too.

    Example::

        call = hs.triton(add)[(triton.cdiv(n, 256),)]  # in place of add[grid]
        call(x, y, out, n, BLOCK=256)
        await stream.launch(hs.triton(add, BLOCK=256), x, y, out, n, grid=triton.cdiv(n, 256))
    """
    if is_tracing():
        return _Traced(fn, constants)  # type: ignore[return-value]
    attributes = getattr(fn, "__dict__", {})
    function: Function | None = attributes.get("hsastream")
    function = function or attributes.setdefault("hsastream", Function(fn, open_device))
    key = None
    if constants:
        for name, value in constants.items():
            if type(value) is not int and not is_constant(value):
                raise ArgumentError(
                    f"{function.source.name}: {name}= must be a hashable constant, but is "
                    f"{describe(value)}. Buffers and tensors go to the launch"
                )
        key = CONSTANTS.exactly(*constants.values()), *constants
    kernel: TritonKernel | None = function.kernels.get(key)
    if kernel is None:
        if len(function.kernels) >= _MOST_KERNELS:
            function.kernels.clear()
        kernel = function.kernels[key] = wrap(TritonKernel, Launcher(function, constants), fn)
    return kernel
