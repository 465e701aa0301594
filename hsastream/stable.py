"""Text for a value that is the same in every process, to name an entry of a store by."""

import functools
import re
from collections.abc import Mapping, Set
from types import CodeType

import numpy as np

from hsastream.store import key_of

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Unstable(Exception):
    """Its argument is a value that its text does not tell from others."""


def stable_text(value: object, *, exact: bool = False) -> str:
    """A function stands for its code. If `exact`, it raises `Unstable` rather than lose detail."""
    text = functools.partial(stable_text, exact=exact)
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
        return key_of(value.co_code, value.co_names, stable_text(value.co_consts))
    if isinstance(value, functools.partial):
        return text(value.func)
    if isinstance(code := getattr(value, "__code__", None), CodeType):
        return text(code)
    if hasattr(value, "__dlpack__"):
        if exact:
            raise Unstable(value)
        return type(value).__name__
    if exact and _ADDRESS.search(repr(value)):
        raise Unstable(value)
    return _ADDRESS.sub("", repr(value))
