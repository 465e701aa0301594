"""The user's functions of a case's parameters."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hsastream import ArgumentError


class Callback:
    """It is given only the keywords that it takes."""

    def __init__(self, role: str, function: object) -> None:
        if not callable(function):
            raise ArgumentError(f"`{role}` must be a function, not {type(function).__name__}")
        self._role, self._signature = role, inspect.signature(function)
        parameters = self._signature.parameters
        self.function, self.names = function, frozenset(parameters)
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    @classmethod
    def optional(cls, role: str, function: object) -> "Callback | None":
        return None if function is None else cls(role, function)

    def takes(self, name: str) -> bool:
        return name in self.names or (self._takes_any and name != "device")

    def __call__(self, offered: Mapping[str, Any], *args: Any) -> Any:
        wanted = {name: value for name, value in offered.items() if self.takes(name)}
        try:
            return self.function(*args, **wanted)
        except TypeError:
            self._check_fits(args, wanted, offered)
            raise

    def _check_fits(
        self, args: Sequence[Any], wanted: Mapping[str, Any], names: Iterable[str]
    ) -> None:
        try:
            self._signature.bind(*args, **wanted)
        except TypeError:
            outputs = f"{len(args)} output(s) as arrays, and then " * bool(args)
            raise ArgumentError(
                f"`{self._role}` takes {self._signature}, but is given {outputs}"
                f"any of these by name: {', '.join(names)}"
            ) from None

    async def result(self, offered: Mapping[str, Any], *args: Any) -> Any:
        """Of a plain or an async function."""
        result = self(offered, *args)
        return await result if inspect.isawaitable(result) else result
