"""The configs that a function's autotuners have chosen, in this process and on disk."""

import importlib
from collections.abc import Hashable, Sequence
from typing import Any

from hsastream.native._launch import Span
from hsastream.stable import stable_text
from hsastream.store import TUNINGS, key_of
from hsastream.triton_support.arguments import Meta, is_a, members
from hsastream.triton_support.source import importing, is_tuner
from hsastream.triton_support.variants import Variants

_FORMAT = 1


class Choices:
    """Streams and the direct call share them. The keys are from `Function.tuning_key`."""

    def __init__(self) -> None:
        self._configs: dict[Hashable, Any] = {}

    def recall(self, key: Hashable) -> Any:
        """None if it has yet to be chosen."""
        return self._configs.get(key)

    def remember(self, key: Hashable, config: Any) -> None:
        self._configs[key] = config


def _described(configs: Sequence[Any]) -> list[Any]:
    return [(config.all_kwargs(), config.pre_hook) for config in configs]


class StoredChoice:
    """One autotuner's choice among its pruned configs, in the store of `hs.bench.tune`.

    Its key has every constant, named by the autotuner or not: with others, the choice of an earlier
    process might not even compile.
    """

    def __init__(self, variants: Variants, depth: int, configs: Sequence[Any], meta: Meta) -> None:
        source = variants.source
        self._configs, self._functions, arguments = configs, [source.jit], {}
        for name, value in meta.items():
            parameter = source.parameters.get(name)
            by_value = not parameter or parameter.is_constexpr
            by_value = by_value or name in source.layers[depth - 1].keys
            values = [variants.reader.plain(each) for each in members(value)]
            self._functions += [each for each in values if is_a(each, "JITCallable")]
            arguments[name] = [
                each.dtype if type(each) is Span else each
                for each in values
                if by_value or type(each) is Span
            ]
        below = source.layers[depth:]
        layers = [_described(each.configs) if is_tuner(each) else each.values for each in below]
        self._question = stable_text([variants.model, _described(configs), layers, arguments])

    def _key(self) -> str:
        with importing:
            compiler = importlib.import_module("triton.runtime.cache").triton_key()
        sources = [function.cache_key for function in self._functions]
        return key_of(_FORMAT, compiler, sources, self._question)

    def load(self) -> Any:
        """Blocking. None if there is none."""
        index = TUNINGS.get(self._key())
        return None if index is None else self._configs[index]

    def save(self, config: Any) -> None:
        """Blocking."""
        TUNINGS.put(self._key(), [each is config for each in self._configs].index(True))
