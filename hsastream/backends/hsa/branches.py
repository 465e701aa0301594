"""Guesses from a source's text whether its `_sync` calls may lie in different arms of a branch.

Such a module is compiled with a check, which alone decides whether the calls fail to meet. A wrong
yes therefore costs only speed.
"""

import re
from collections.abc import Iterator

_COMMENT_OR_TEXT = re.compile(r"""//[^\n]*|/\*.*?\*/|"(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])'""", re.S)
_SYNC = re.compile(r"\b__(?:syncwarp|(?:shfl|ballot|any|all|uni|match|reduce)\w*_sync)\b")
_TILE = re.compile(
    r"\b(\w+)\s*=[\s\w:]*\btiled_partition|\bthread_block_tile\s*<[^<>]*>[\s&]*(\w+)"
)
_MACRO = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)")
_TOKEN = re.compile(r"\w+|::|\S")
_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_HEADS = {"if", "for", "while", "switch"}
_JUMPS = {"return", "break", "continue", "goto"}


def without_comments(source: str) -> str:
    """Strings go too."""
    return _COMMENT_OR_TEXT.sub(" ", source.replace("\\\n", " "))


def syncs_in_two_arms(text: str) -> bool:
    """`text` has no comments. A call of a function or macro that has a `_sync` counts as one."""
    text = _tiles_as_syncs(text)
    if not _SYNC.search(text):
        return False
    code = _Code(text)
    callers = set(_SYNC.findall(text))
    bodies = [*code.functions(), *((name, _TOKEN.findall(b)) for name, b in _MACRO.findall(text))]
    while more := {name for name, body in bodies if callers.intersection(body)} - callers:
        callers |= more
    return any(sum(not callers.isdisjoint(arm) for arm in arms) > 1 for arms in code.branches())


def _tiles_as_syncs(text: str) -> str:
    """Each use of a cooperative group's tile that needs all its lanes becomes a `_sync` call."""
    if not (tiles := "|".join({"".join(names) for names in _TILE.findall(text)})):
        return text
    method = rf"\b(?:{tiles})\s*\.\s*(?:sync|shfl\w*|ballot|any|all|match_\w+)\b"
    function = rf"\b(?:sync|reduce|\w+_scan)(?=\s*\(\s*(?:{tiles})\b)"
    return re.sub(f"{method}|{function}", "__syncwarp", text)


class _Code:
    """Tokens with their brackets paired. Text that does not balance is read as far as it goes."""

    def __init__(self, text: str) -> None:
        self._tokens: list[str] = _TOKEN.findall(text)
        self._closer: dict[int, int] = {}
        opened: list[int] = []
        for at, token in enumerate(self._tokens):
            if token in _CLOSERS:
                opened.append(at)
            elif opened and token == _CLOSERS[self._tokens[opened[-1]]]:
                self._closer[opened.pop()] = at

    def functions(self) -> Iterator[tuple[str, list[str]]]:
        for start, end in self._closer.items():
            name, body = self._token(start - 1), end + 1
            if self._tokens[start] != "(" or name in _HEADS or name == "constexpr":
                continue
            if name == "]":  # a lambda goes by the variable that holds it
                before = self._tokens[max(0, start - 40) : start]
                name = before[-before[::-1].index("=") - 2 :][0] if "=" in before else ""
            while self._token(body) in ("const", "noexcept", "mutable"):
                body += 1
            if self._token(body) + self._token(body + 1) == "->":
                body = self._find(body, {"{", ";"})
            if self._token(body) == "{" and name.isidentifier():
                yield name, self._tokens[body : self._after(body)]

    def branches(self) -> Iterator[list[list[str]]]:
        """The tokens of each arm, for every branch."""
        tokens = self._tokens
        for at, token in enumerate(tokens):
            if token == "?":
                colon = self._find(at, {":", ";"})
                yield [tokens[at:colon], tokens[colon : self._find(colon, {";", ","})]]
            elif token == "switch":
                body = " ".join(tokens[at : self._statement_end(at)])
                yield [arm.split() for arm in re.split(r"\b(?:case|default)\b", body)]
            elif token == "if" and self._token(at + 1) == "(" and self._token(at - 1) != "#":
                start = self._after(at + 1)
                end = self._statement_end(start)
                if self._token(end) in ("else", "if"):  # a second test may be the first's opposite
                    other = end + (tokens[end] == "else")
                    yield [tokens[start:end], tokens[other : self._statement_end(other)]]
                if not _JUMPS.isdisjoint(tokens[start:end]):
                    yield [tokens[start:end], tokens[end : self._find(end, set())]]

    def _token(self, at: int) -> str:
        return self._tokens[at] if 0 <= at < len(self._tokens) else ""

    def _after(self, at: int) -> int:
        return self._closer.get(at, at) + 1

    def _find(self, at: int, wanted: set[str]) -> int:
        """Skips what is in brackets, and stops at the end of those that it starts in."""
        while self._token(at) not in {*wanted, *_CLOSERS.values(), ""}:
            at = self._after(at)
        return at

    def _statement_end(self, at: int) -> int:
        ifs = 0
        while True:
            while self._token(at) in _HEADS:
                ifs += self._token(at) == "if"
                at = self._after(at + 1 + (self._token(at + 1) == "constexpr"))
            if self._token(at) == "#":  # a pragma, which a loop follows
                at = self._find(at, {"for", "while", ";"})
                continue
            at = self._after(at if self._token(at) == "{" else self._find(at, {";"}))
            if not ifs or self._token(at) != "else":
                return at
            at, ifs = at + 1, ifs - 1
