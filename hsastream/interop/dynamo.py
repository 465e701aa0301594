"""For code that `torch.compile` may trace, in a program that need not have PyTorch.

Such code must not name `sys.modules`. Dynamo copies a dict that it meets, and fails if anything is
imported meanwhile.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`: dynamo calls it, in place of tracing it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]  # noqa: SLF001
    return function


@constant
def _has_torch() -> bool:
    return sys.modules.get("torch") is not None


def imported_torch() -> Any:
    """Only for a program that has imported it already."""
    import torch

    return torch


def is_tracing() -> bool:
    return _has_torch() and imported_torch().compiler.is_dynamo_compiling()
