"""Guesses from a source's text which namespace holds each `extern "C"` name.

A binary has only the bare name, by which C++ finds nothing outside the namespace, or a namesake.
The text is not preprocessed, so a caller has the compiler confirm that a kernel's spelling leads
to its symbol, and raises `unnameable` if none does.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from hsastream.compiler.includes import Untraceable, reachable_headers
from hsastream.errors import CompileError

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|^[ \t]*\#(?:\\\n|[^\n])*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
    r"|(\w+|::|\S)",
    re.DOTALL | re.MULTILINE,
)
_OPENING = re.compile(r"\bnamespace((?: \w+| ::)*)$")
_C_MACRO = re.compile(r'#[ \t]*define[ \t]+(\w+)(?:\\\n|.)*?\bextern\s*"C"')
_C = '"C"'
_HINT = re.compile(r"did you mean \W+(\w+(?:::\w+)+)")

# Deduction passes over the overloads that return something, as no kernel does.
CHOOSER = """
template <class... A> struct hs_chosen { typedef void (*hs_type)(A...); };
template <class... A> __device__ hs_chosen<A...> hs_choose(void (*)(A...));
"""


def chosen(name: str) -> str:
    """The address of the kernel among the functions of this name. It needs `CHOOSER`."""
    return f"static_cast<decltype(hs_choose(&{name}))::hs_type>(&{name})"


def is_bare(symbol: str) -> bool:
    """Whether this kernel is `extern "C"`."""
    return not symbol.startswith("_Z")


def scoped_names(symbols: Collection[str], source: str, options: Sequence[str]) -> dict[str, str]:
    """*Blocking.* Such as {"k": "ns::k"}, for those that are declared only inside namespaces."""
    texts = [source]
    with contextlib.suppress(Untraceable):
        texts += (data.decode("latin-1") for data in reachable_headers(source, options).values())
    texts = [text for text in texts if _C in text or "namespace" in text]
    marks = {_C, *(name for text in texts for name in _C_MACRO.findall(text))}
    found: defaultdict[str, set[str]] = defaultdict(set)
    for text in texts:
        if "namespace" in text and any(symbol in text for symbol in symbols):
            for path, word in _words_of_c_declarations(text, marks):
                if word in symbols:
                    found[word].add("::".join([*path, word]))
    return {name: min(spellings) for name, spellings in found.items() if name not in spellings}


def suggested_names(log: str, symbols: Collection[str]) -> set[str]:
    """The full names that the errors of GCC or clang offer for these bare ones."""
    return {hint for hint in _HINT.findall(log) if hint.rpartition("::")[2] in symbols}


def unnameable(kernel: str) -> CompileError:
    return CompileError(
        f'cannot find the declaration of the extern "C" kernel {kernel}, to '
        "learn its parameters. Give it a name that nothing else has, and declare it outside any "
        'namespace that a macro or another file opens; or leave out extern "C"'
    )


def _words_of_c_declarations(text: str, marks: set[str]) -> Iterator[tuple[list[str], str]]:
    """Each with its namespaces. `marks` are the words that give a declaration C linkage."""
    scopes: list[tuple[list[str], bool]] = [([], False)]  # each with whether its linkage is C
    statement: list[str] = []
    depth = 0  # of brackets other than those of scopes
    for match in _TOKEN.finditer(text):
        if not (token := _C if match[0] == _C else match[1]):
            continue
        path, is_c = scopes[-1]
        if depth or token in "([":
            depth += (token in "([{") - (token in ")]}")
        elif token not in "{};":
            if "=" not in statement and (is_c or not marks.isdisjoint(statement)):
                yield path, token
            statement.append(token)
        else:
            if token == "}":
                scopes = scopes[:-1] or scopes
            elif token == "{" and (opening := _OPENING.search(" ".join(statement))):
                scopes.append(([*path, *re.findall(r"\w+", opening[1])], is_c))
            elif token == "{" and statement and statement[-1] in marks:
                scopes.append((path, True))
            elif token == "{":
                depth = 1
            statement = []
