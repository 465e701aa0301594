"""The wording that refusals share."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np

from hsastream.errors import ArgumentError
from hsastream.native._launch import Span, unwrap


class Mismatch(Exception):
    """Why a value does not fit. The caller adds the kernel and the parameter."""


def describe(value: object) -> str:
    if isinstance(span := unwrap(value), Span):
        return f"a {span.dtype} buffer"
    if inspect.iscoroutine(value):
        return "a coroutine: an `await` is missing"
    if isinstance(value, np.ndarray) and value.dtype.names and not value.ndim:
        return "a NumPy array of no dimensions: `array[()]` gives its scalar"
    if isinstance(value, np.ndarray):
        return f"a NumPy array ({value.dtype}): upload it first, with `await device.upload(array)`"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    if isinstance(value, int | float | complex | np.generic):
        return f"{type(value).__name__} {value}"
    return "None" if value is None else f"a {type(value).__name__}"


def as_tuple(value: Any) -> tuple[Any, ...]:
    """For an option that takes None, one thing or several."""
    if type(value) is list or type(value) is tuple:
        return tuple(value)
    if value is None:
        return ()
    several = isinstance(value, Iterable) and not hasattr(value, "__dlpack__")
    return tuple(value) if several else (value,)


def check_device(engine: object, buffer: Any) -> None:
    if (other := unwrap(buffer).engine) is not engine:
        raise Mismatch(f"the buffer is on another device ({other!r}): copy it over")


def used_buffers(engine: Any, uses: Any, option: str = "uses=") -> tuple[Any, ...]:
    """Buffers and tensors of this device, as they were given."""
    buffers = as_tuple(uses)
    try:
        for buffer in buffers:
            if isinstance(unwrap(buffer), Span):
                check_device(engine, buffer)
            elif engine.adopt(buffer) is None:
                raise Mismatch(f"expected buffers, but got {describe(buffer)}")
    except (Mismatch, ArgumentError) as mismatch:
        raise ArgumentError(f"{option}: {mismatch}") from None
    return buffers


def span_of(engine: Any, value: Any) -> Any:
    """The Span of a buffer or a tensor, or else None."""
    return span if type(span := unwrap(value)) is Span else engine.adopt(value)


def as_listed(uses: Any) -> tuple[Any, ...] | None:
    """`uses=` in a form that can be read twice. None, for no list at all, stays None."""
    return None if uses is None else as_tuple(uses)
