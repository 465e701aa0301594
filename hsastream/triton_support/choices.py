"""The configs that a function's autotuners have chosen."""

from collections.abc import Hashable
from typing import Any


class Choices:
    """Streams and the direct call share them. The keys are from `Function.tuning_key`."""

    def __init__(self) -> None:
        self._configs: dict[Hashable, Any] = {}

    def recall(self, key: Hashable) -> Any:
        """None if it has yet to be chosen."""
        return self._configs.get(key)

    def remember(self, key: Hashable, config: Any) -> None:
        self._configs[key] = config
