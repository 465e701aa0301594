"""Makes `backward` raise where our work has overwritten a tensor that autograd had recorded.

Its `grad_fn` describes the values that it had before, so the gradient would be silently wrong.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from hsastream.interop.dynamo import imported_torch

Backward = Callable[[Any, str], Any]  # takes the gradient, and the name of the writer


def refuse(_gradient: Any, writer: str) -> NoReturn:
    raise RuntimeError(
        f"a tensor was modified by an inplace operation of hsastream, {writer}, which has no "
        "derivative: give it one with a torch.autograd.Function, or write a tensor that is detached"
    )


@cache
def _function() -> Any:
    class Overwritten(imported_torch().autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, tensor: Any, writer: str, backward: Backward) -> Any:
            ctx.mark_dirty(tensor)
            ctx.hsastream = writer, backward
            return tensor

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            writer, backward = ctx.hsastream
            return backward(gradient, writer), None, None

    return Overwritten


def has_history(tensor: Any) -> bool:
    """Whether a write now would contradict what autograd has recorded. Dynamo can trace this."""
    tracked = tensor.requires_grad and imported_torch().is_grad_enabled()
    return bool(tracked and not tensor.is_leaf)


def bar_gradient(tensor: Any, writer: str, backward: Backward = refuse) -> None:
    """Earlier uses of the tensor keep their gradients."""
    # All views follow their base, and PyTorch lets no Function write some kinds of view.
    base = tensor if tensor._base is None else tensor._base  # noqa: SLF001
    if has_history(base) and not hasattr(base.grad_fn, "hsastream"):
        _function().apply(base, writer, backward)
