"""A global variable's linker names, and whether a dtype fits its type."""

from typing import Any

import numpy as np

from hsastream.args.records import check_items, is_raw
from hsastream.args.refusals import Mismatch
from hsastream.compiler.probe import read_probe


def linker_names(name: str) -> list[str]:
    """The name itself, and what C++ makes of it with external and with internal linkage."""
    *scopes, last = parts = name.removeprefix("::").split("::")
    if not all(part.isidentifier() for part in parts):
        return [name]
    *prefixes, own = (f"{len(part.encode())}{part}" for part in parts)
    if not scopes:
        return [last, f"_ZL{own}"]
    return [name, *(f"_ZN{''.join(prefixes)}{linkage}{own}E" for linkage in ("", "L"))]


def check_variable(name: str, probe: str, dtype: np.dtype[Any]) -> None:
    """Raises `Mismatch` if the compiler told the variable's type, and it is another."""
    types = read_probe(probe)
    if not types or is_raw(dtype):
        return
    ctype = types[0]
    try:
        check_items(ctype, dtype)
    except Mismatch as mismatch:
        reason = f", so its dtype is {ctype.dtype}, not {dtype}" if ctype.dtype else f": {mismatch}"
        advice = "; to reinterpret it, use buffer.view" if ctype.dtype else ""
        declared = ctype.text.removesuffix("*")
        raise Mismatch(f"{name} is declared as {declared}{reason}{advice}") from None
