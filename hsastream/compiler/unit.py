"""What a user asks to have compiled, once it has been checked and read."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hsastream.compiler.base import Compiler, Image
from hsastream.compiler.cache import compile_cached
from hsastream.compiler.instances import instantiate
from hsastream.compiler.languages import CUDA_SUFFIXES, LANGUAGES, InLanguage, Language
from hsastream.compiler.source import read_file
from hsastream.errors import ArgumentError, CompileError


class Unit(NamedTuple):
    source: str  # as the user wrote it
    text: str  # as the compiler gets it
    options: tuple[str, ...]
    instances: tuple[str, ...]
    language: Language | None
    by_suffix: bool  # whether only its file's name gave the language

    def compile(self, compiler: Compiler, first_options: Sequence[str] = ()) -> Image:
        """Blocking."""
        compiler = InLanguage(compiler, self.language, by_suffix=self.by_suffix)
        return compile_cached(compiler, self.text, (*first_options, *self.options))


def _strings(values: Iterable[str], name: str, example: str) -> tuple[str, ...]:
    if isinstance(values, Iterable) and not isinstance(values, str):
        values = tuple(values)
        if all(isinstance(value, str) for value in values):
            return values
    raise ArgumentError(f'{name} must be a list such as ["{example}"], not {values!r}')


def make_unit(
    source: str | os.PathLike[str],
    options: Iterable[str],
    instances: Iterable[str],
    language: Language | None = None,
) -> Unit:
    """Blocking, if it is given a path."""
    options = _strings(options, "options", "-DN=4")
    instances = _strings(instances, "instances", "scale<float, 4>")
    for instance in instances:
        if not re.fullmatch(r"[^;#]+<[^;#]*>\s*", instance):
            raise ArgumentError(f'an instance is such as "scale<float, 4>", not {instance!r}')
    if language is not None and language not in LANGUAGES:
        raise ArgumentError(f'language is "cuda", "hip" or None, not {language!r}')
    text, by_suffix = None, False
    if isinstance(source, os.PathLike):
        if by_suffix := language is None and Path(source).suffix in CUDA_SUFFIXES:
            language = "cuda"
        source, text, extra = read_file(Path(source).absolute())
        options = (*options, *extra)
    if not isinstance(source, str):
        raise ArgumentError(f"source must be a str or a Path, not {type(source).__name__}")
    if re.fullmatch(r"[^\n;{}#]*\.(cu|hip|cpp|cc|cxx|c|cl)", source):
        raise CompileError(f"a str is the source itself; for a file, pass Path({source!r})")
    source = source.removeprefix("\ufeff")
    return Unit(
        source, (text or source) + instantiate(instances), options, instances, language, by_suffix
    )
