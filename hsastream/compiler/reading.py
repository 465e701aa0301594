"""Reads parameter names and lines from source text, where no compiler reports them.

This is only for messages. The text is not preprocessed, so doubt gives no answer.
"""

import re
from collections.abc import Iterator
from posixpath import normpath

from hsastream.compiler.ctype import parse_type
from hsastream.compiler.demangle import split_outside_brackets

_NOT_CODE = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|R"([^\s()\\]*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|"""
    r"""(?<![\da-fA-F])'(?:\\.|[^'\\\n])*'""",
    re.DOTALL,
)
_LINE_END = re.compile(r"\r\n?")
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)")
_RENUMBERING = re.compile(r'\s*#\s*(?:line\s+)?(\d+)\s*(?:"([^"\\]*)"|$|/[/*])')
_BODY = re.compile(r"\s*(?:noexcept\s*|->\s*void\s*)*\{")
_ATTRIBUTE = re.compile(r"\[\[.*?\]\]|\b__attribute__\s*\(\(.*?\)\)")


def _code(text: str) -> str:
    """With spaces for comments and literals."""
    return _NOT_CODE.sub(lambda found: re.sub(r".", " ", found[0]), text)


def _parameter_lists(code: str, name: str) -> Iterator[str]:
    """Of whatever may be the definition of a kernel with this name."""
    for found in re.finditer(rf"\b{re.escape(name)}\s*(?:<[^;{{}}()]*>\s*)?\(", code):
        start, depth = found.start(), 1
        before = code[max(code.rfind(each, 0, start) for each in ";{}") + 1 : start]
        before = re.sub(r"(?m)^\s*#.*\n", "", before)
        if not before.strip() or re.search(r"\b__(?:device|host)__\b", before):
            continue
        for bracket in re.compile(r"[()]").finditer(code, found.end()):
            depth += 1 if bracket[0] == "(" else -1
            if not depth:
                if _BODY.match(code, bracket.end()):
                    yield code[found.end() : bracket.start()]
                break


def parameter_names(source: str, kernel: str, count: int) -> list[str | None]:
    """Those on which all the definitions that may be this kernel's agree."""
    code = _code(_LINE_END.sub("\n", source))
    macros = set(re.findall(r"#\s*define\s+(\w+)", code))
    seen: list[set[str | None]] = [set() for _ in range(count)]
    for text in _parameter_lists(code, kernel.partition("<")[0].rpartition("::")[2]):
        parts = split_outside_brackets(_ATTRIBUTE.sub(" ", text.replace("\\\n", " ")), ",")
        names = [parse_type(part.partition("=")[0]).name if part else None for part in parts]
        # A directive, a pack, or a macro in a parameter's place can stand for any number of them.
        if "#" in text or "..." in text or any(part.split("(")[0] in macros for part in parts):
            return [None] * count
        if len(names) == count:
            for each, name in zip(seen, names, strict=True):
                each.add(None if name in macros else name)
    return [each.pop() if len(each) == 1 else None for each in seen]


def lines_called(text: str, own_name: str, file: str, number: int) -> list[str]:
    """The lines of code that a compiler may mean by this file and number, given any `#line`."""
    text = _LINE_END.sub("\n", text)
    found, name, at, depth = [], own_name, 1, 0
    for line, code in zip(text.split("\n"), _code(text).split("\n"), strict=True):
        directive = match[1] if (match := _DIRECTIVE.match(code)) else ""
        depth += directive.startswith("if") - (directive == "endif")
        if directive == "line" or directive.isdigit():
            if depth or not (renumbering := _RENUMBERING.match(line)):
                return []  # only the preprocessor knows
            name, at = renumbering[2] or name, int(renumbering[1])
            continue
        if at == number and not directive and code.strip() and normpath(name) == file:
            found.append(line.strip())
        at += 1
    return found
