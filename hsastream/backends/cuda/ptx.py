"""Reads just enough of PTX to tell which functions a kernel can reach, and which poll memory."""

import re
from collections import Counter
from dataclasses import dataclass

_NAME = r"[\w$%]+"
_NOT_CODE = re.compile(r'''//[^\n]*|/\*.*?\*/|"[^"\n]*"''', re.DOTALL)
_HEAD = re.compile(
    rf"(?P<extern>\.extern\s+)?\.(?P<kind>entry|func)\b\s*(?:\.attribute\s*\(.*\)\s*)?"
    rf"(?:\([^)]*\)\s*)?(?P<name>{_NAME})\s*(?:\((?P<parameters>[^)]*)\))?"
    r"(?:\.pragma[^;]*;|[^;{])*(?P<end>[;{])"
)
_CALL = re.compile(rf"(?<![\w$%.])call(?:\.uni)?\b\s*(?:\([^)]*\)\s*,\s*)?({_NAME})")
_ALIAS = re.compile(rf"\.alias\s+({_NAME})\s*,\s*({_NAME})")
_BRACE = re.compile(r"[{}]")
_LOAD = re.compile(r"(?<![\w$%.])ld(?:_reduce)?(\.[\w.:]+)")
_FRESH = {"volatile", "relaxed", "acquire", "mmio", "cv"}  # such a load sees others' writes
# With the register or registers that it writes.
_RESULT = re.compile(rf"(?<![\w$%.])(atom|mov)(\.[\w.:]+)\s*(\{{[^}}]*\}}|{_NAME})")
_DECLARATION = re.compile(r"\.reg\b[^;]*")
_ANY = "*"  # what a call through a pointer calls


@dataclass(frozen=True)
class Function:
    """A declaration or a definition. `head` has the groups of `_HEAD`."""

    head: re.Match[str]
    calls: tuple[str, ...]
    end: int

    @property
    def name(self) -> str:
        return self.head["name"]


class Outline:
    """`code` is the text with blanks for its comments and strings, so that offsets agree."""

    def __init__(self, text: str) -> None:
        self.code = code = _NOT_CODE.sub(lambda found: " " * len(found[0]), text)
        self.functions: list[Function] = []
        at = 0
        while head := _HEAD.search(code, at):
            at = _closing(code, head.end()) if head["end"] == "{" else head.end()
            self.functions.append(Function(head, tuple(_CALL.findall(code, head.end(), at)), at))
        self._callees = self._call_graph()

    def _call_graph(self) -> dict[str, set[str]]:
        callees: dict[str, set[str]] = {function.name: set() for function in self.functions}
        mentions = Counter(re.findall(_NAME, self.code))
        for function in self.functions:
            callees[function.name] |= {name if name in callees else _ANY for name in function.calls}
            mentions.subtract((function.name, *function.calls))
        for alias, target in _ALIAS.findall(self.code):
            callees.setdefault(alias, set()).add(target)
        # Whatever is mentioned otherwise has had its address taken.
        callable_ = (each.name for each in self.functions if each.head["kind"] == "func")
        return callees | {_ANY: {name for name in callable_ if mentions[name] > 0}}

    def reachable(self, name: str) -> set[str]:
        found, waiting = {name}, [name]
        while waiting:
            new = self._callees.get(waiting.pop(), set()) - found
            found |= new
            waiting += new
        return found

    def polls(self, function: Function) -> bool:
        """Whether its own code can see a write that the host or another kernel makes meanwhile."""
        body = self.code[function.head.end() : function.end]
        loads = (_modifiers(each) for each in _LOAD.findall(body))
        if any(words & _FRESH and not words & {"shared", "local"} for words in loads):
            return True
        fetched = {
            register
            for kind, modifiers, result in _RESULT.findall(body)
            if kind == "atom" and "shared" not in _modifiers(modifiers)
            for register in re.findall(_NAME, result)
        }
        if not fetched:
            return False
        # Compilers leave an atomic's result in a register even if nothing reads it.
        reads = _RESULT.sub(" ", _DECLARATION.sub(" ", body))
        is_returned = function.head["kind"] == "func" and ".reg" in function.head[0]
        return is_returned or not fetched.isdisjoint(re.findall(_NAME, reads))


def _modifiers(text: str) -> set[str]:
    return set(re.split(r"[.:]+", text))


def _closing(code: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return len(code)


def version(text: str) -> tuple[int, int]:
    found = re.search(r"^\s*\.version\s+(\d+)\.(\d+)", text, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def with_version(text: str, wanted: tuple[int, int]) -> str:
    return re.sub(r"(?m)^(\s*\.version\s+)\S+", rf"\g<1>{wanted[0]}.{wanted[1]}", text, count=1)


def newest_version(driver_version: int) -> tuple[int, int]:
    """That a driver accepts. CUDA 12.6 brought no new PTX."""
    major, minor = driver_version // 1000, driver_version % 1000 // 10
    return major - 4, minor - (major == 12 and minor >= 6)
