"""Compiles source as CUDA or as HIP. With no language, it has to mean the same in both.

The compiler decides that: source that could differ is compiled both ways, and the code is compared.
It could differ if it names one of their macros, or if the backend's warp functions say so.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, get_args

from hsastream.compiler.base import Compiler, Image
from hsastream.compiler.includes import Untraceable, reachable_headers
from hsastream.compiler.options import split
from hsastream.compiler.source import name_of
from hsastream.errors import CompileError

Language = Literal["cuda", "hip"]
LANGUAGES: tuple[Language, ...] = get_args(Language)
CUDA_SUFFIXES = (".cu", ".cuh")

_UNCLEAR = "the language is unclear"  # as our headers say it
_ADVICE = 'Pass language="cuda" or language="hip", to say whose answer the source expects.'
# Those of `hs_language_cuda.h` and `hs_language_hip.h`.
_CUDA_MACROS = r"__CUDACC__|__CUDACC_VER_M[AI][JN]OR__|__CUDA_ARCH__"
_HIP_MACROS = (
    r"__HIP(CC|_DEVICE_COMPILE|_PLATFORM_\w+)?__|__AMDG(CN|PU)__|__AMDGCN_WAVEFRONT_SIZE\w*"
)
_MOST_LINES = 10


def _defines_hip_macro(options: Sequence[str]) -> bool:
    return any(
        name == "-D" and re.match(_HIP_MACROS, value or "") for name, value in split(options)
    )


def _macros_of(language: Language, options: Sequence[str]) -> list[str]:
    kept = ["-DHS_KEEP_HIP_MACROS"] * _defines_hip_macro(options)
    return ["-include", f"hs_language_{language}.h", *kept, *options]


def _options_of(language: Language, options: Sequence[str]) -> list[str]:
    return [f"-DHS_WARPS_OF_{language}", *_macros_of(language, options)]


def _meaning(image: Image) -> object:
    """What a device gets of it, without the names that a compiler draws from its command line."""
    from hsastream.abi import elf  # `import hsastream` loads no ELF reader

    if not image.code.startswith(elf.MAGIC):
        return image.code, image.probes
    with elf.reading():
        return elf.Elf(image.code).without_names(), image.probes


class InLanguage(Compiler):
    """A compiler for one language, or for none. `by_suffix` says that nobody asked for it."""

    def __init__(self, inner: Compiler, language: Language | None, *, by_suffix: bool) -> None:
        self._inner, self._language, self._by_suffix = inner, language, by_suffix

    @property
    def identity(self) -> str:
        logic = Path(__file__).read_text(encoding="utf-8")
        return repr((self._inner.identity, self._language, self._by_suffix, logic))

    def compile(self, source: str, options: Sequence[str]) -> Image:
        if self._language and not self._by_suffix:
            return self._inner.compile(source, _options_of(self._language, options))
        if self._language and not _defines_hip_macro(options):
            try:
                marked = ["-DHS_CUDA_BY_SUFFIX", *_options_of(self._language, options)]
                return self._inner.compile(source, marked)
            except CompileError as error:
                if _UNCLEAR not in str(error):
                    raise
        return self._in_either(source, options)

    def _in_either(self, source: str, options: Sequence[str]) -> Image:
        places = list(self._places_of_macros(source, options))[:_MOST_LINES]
        try:
            if not places:
                return self._inner.compile(source, options)
            outcomes = [self._try(source, _macros_of(each, options)) for each in LANGUAGES]
            if unclear := [each for each in outcomes if isinstance(each, str) and _UNCLEAR in each]:
                raise CompileError(unclear[0])
        except CompileError as error:
            if _UNCLEAR not in str(error):
                raise
            places.insert(0, str(error))
            outcomes = [self._try(source, _options_of(each, options)) for each in LANGUAGES]
        cuda, hip = outcomes
        if isinstance(cuda, Image) and isinstance(hip, Image):
            if _meaning(cuda) == _meaning(hip):
                return cuda
        elif isinstance(cuda, str) and cuda == hip:
            raise CompileError(cuda)
        logs = [
            f"As {name.upper()}, it does not compile:\n{outcome}"
            for name, outcome in zip(LANGUAGES, outcomes, strict=True)
            if isinstance(outcome, str)
        ]
        raise CompileError("\n\n".join(["\n".join(places), _ADVICE, *logs]))

    def _try(self, source: str, options: Sequence[str]) -> Image | str:
        try:
            return self._inner.compile(source, options)
        except CompileError as error:
            return str(error)

    def _places_of_macros(self, source: str, options: Sequence[str]) -> Iterator[str]:
        """A line of an error for each. One in a comment costs only a second compile."""
        pattern = _HIP_MACROS if self._inner.is_nvidias else f"{_CUDA_MACROS}|{_HIP_MACROS}"
        texts, traced = {name_of(source): source, "<options>": " ".join(options)}, True
        try:
            headers = reachable_headers(source, options)
            texts |= {str(path): data.decode("latin-1") for path, data in headers.items()}
        except Untraceable:
            traced = False
        for name, text in texts.items():
            first = 0 if text.startswith("#line 1 ") else 1
            for number, line in enumerate(text.split("\n"), first):
                if found := re.search(rf"\b({pattern})\b", line):
                    yield f"{name}:{number}: error: {_UNCLEAR}: CUDA and HIP differ on {found[0]}"
        if not traced:
            yield f"{name_of(source)}: error: {_UNCLEAR}: a header may test CUDA's or HIP's macros"
