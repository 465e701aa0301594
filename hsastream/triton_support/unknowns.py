"""What heuristics, hooks and grid functions see of a placeholder.

They run once, for all replays, so any answer about its value would be wrong for some.
"""

from typing import Any, NoReturn

from hsastream.errors import ArgumentError
from hsastream.graphs.placeholders import Placeholder
from hsastream.triton_support.arguments import Meta

_BINARY = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
_OTHERS = (
    *("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "index", "int", "float"),
    *("neg", "pos", "abs", "invert", "len", "getitem", "getattr"),
)


class Unknown:
    """It can be passed on, and told from None. Any other use raises."""

    def __init__(self, placeholder: Placeholder) -> None:
        self.placeholder = placeholder

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this."""
        _refuse(self)

    def __repr__(self) -> str:
        return repr(self.placeholder)


def _refuse(unknown: Unknown, *_: object) -> NoReturn:
    raise ArgumentError(
        f"a heuristic, a hook or a grid function is called only once, so it cannot use "
        f"{unknown!r}: bind a value in its place, or let the kernel decide"
    )


for _name in (*_OTHERS, *_BINARY, *(f"r{each}" for each in _BINARY)):
    setattr(Unknown, f"__{_name}__", _refuse)


def conceal(meta: Meta) -> Meta:
    if Placeholder not in map(type, meta.values()):
        return meta
    return {name: Unknown(v) if type(v) is Placeholder else v for name, v in meta.items()}


def reveal(value: Any) -> Any:
    return value.placeholder if type(value) is Unknown else value
