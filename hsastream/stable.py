"""Text for a value that is the same in every process, to name an entry of a store by."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Mapping, Set
from types import CodeType
from typing import Any

import numpy as np

from hsastream.store import key_of

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Unstable(Exception):
    """Its argument is a value that its text does not tell from others."""


def without_addresses(text: str) -> str:
    """A default `repr` has one, which differs in each process."""
    return _ADDRESS.sub("", text)


def code_text(function: Any) -> str:
    """Of the code that a call runs, without the values that are bound to it."""
    if isinstance(function, functools.partial):
        return code_text(function.func)
    layers = [function, type(function).__call__, inspect.unwrap(function)]
    return stable_text([getattr(each, "__code__", None) for each in layers])


def numbers_text(function: Any) -> str:
    """Of the numbers that it takes from elsewhere than its caller, such as a tolerance.

    Its arrays and other objects may be new in every process.
    """
    values, inner = [], ""
    if isinstance(function, functools.partial):
        values, inner = [*function.args, *function.keywords.values()], numbers_text(function.func)
    elif code := getattr(function, "__code__", None):
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        values += map(function.__globals__.get, code.co_names)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it has yet to be assigned
                values.append(cell.cell_contents)
    return inner + stable_text([v for v in values if isinstance(v, int | float | np.number)])


def stable_text(value: Any, *, exact: bool = False, depth: int = 3) -> str:
    """A function stands for its code, and an object without a `repr` for its attributes.

    Those are followed through `depth` objects, which may form a cycle. If `exact`, it raises
    `Unstable` rather than lose detail.
    """
    text = functools.partial(stable_text, exact=exact, depth=depth)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str | bytes | type):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(text, value))}]"
    if isinstance(value, Set | Mapping):
        members = value.items() if isinstance(value, Mapping) else value
        return f"{{{', '.join(sorted(map(text, members)))}}}"
    if isinstance(value, CodeType):  # without its file and lines, which edits elsewhere change
        names = value.co_names, value.co_varnames, value.co_freevars
        return key_of(value.co_code, names, stable_text(value.co_consts))
    if isinstance(value, functools.partial):
        return text([value.func, value.args, value.keywords])
    if inspect.isfunction(value) or inspect.ismethod(value):
        return code_text(value)
    kind, inner = type(value).__name__, functools.partial(text, depth=depth - 1)
    if dataclasses.is_dataclass(value) and depth:  # its `repr` may leave fields out, or show a set
        fields = (field.name for field in dataclasses.fields(value) if field.compare)
        return kind + inner([getattr(value, name, None) for name in fields])
    if not hasattr(value, "__dlpack__") and not _ADDRESS.search(shown := repr(value)):
        return shown
    if exact:
        raise Unstable(value)
    if isinstance(value, np.ndarray):
        return key_of(value.shape, value.dtype, value.tobytes())
    if hasattr(value, "__dlpack__"):
        return kind
    return without_addresses(shown) + inner(getattr(value, "__dict__", None) if depth else None)
