"""Which pointers a Triton kernel may write through, from the text of its first IR (TTIR).

Each value is traced back to those that it was derived from. Only loads, and the operations that
pass a pointer on, are understood. Any other use of a value counts as a write, so an operation that
is new to us costs some overlap, and never a race.
"""

import re
from dataclasses import dataclass, field

_LOADS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_DERIVATIONS = {
    *("tt.addptr", "tt.advance", "tt.bitcast", "tt.make_tensor_descriptor", "tt.make_tensor_ptr"),
    *("tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.splat", "tt.trans", "tt.unsplat"),
    *("tt.cat", "tt.join", "tt.split", "arith.select"),
}
_NAME = r"%[\w$.-]+"
_OPERATION = re.compile(rf'((?:{_NAME}(?::\d+)?(?:, | = ))*)"?([\w.]+)"?(.*)')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_FOREIGN = {"tt.elementwise_inline_asm", "tt.extern_elementwise"}
_MEMORY_INSTRUCTION = re.compile(r"\[|store|atomic|call|pc_b64|\.(long|byte|short|quad|inst)", re.I)


@dataclass(frozen=True)
class Effects:
    written: tuple[bool, ...]  # for each parameter
    indirect: bool  # it may also write through an address that it loads or computes


@dataclass(eq=False)
class _Value:
    sources: list["_Value"] = field(default_factory=list)


@dataclass
class _Region:
    operation: str = ""
    results: list[_Value] = field(default_factory=list)
    yields_to: list[_Value] = field(default_factory=list)
    names: dict[str, list[_Value]] = field(default_factory=dict)


class _Reader:
    """Raises `LookupError` or `ValueError` for text that it cannot follow."""

    def __init__(self) -> None:
        self.regions = [_Region()]
        self.kernels: list[list[_Value]] = []
        self.escaped: list[_Value] = []
        self.computed = _Value()  # the source of each pointer that comes from no parameter

    def read(self, line: str) -> None:
        bare = _STRING.sub("", line).partition("//")[0].rstrip()
        if bare.startswith("}"):
            closed = self.regions.pop()
            if bare.endswith("{"):
                self.regions.append(_Region(closed.operation, closed.results, closed.yields_to))
        elif bare.startswith("^"):
            self._read_block(bare)
        elif found := _OPERATION.fullmatch(line):
            region = self._read_operation(found[1], found[2], _STRING.sub("", found[3]))
            if _is_opaque(found[2], found[3]):
                self.escaped.append(self.computed)
            if bare.endswith("{"):
                self.regions.append(region)
        elif "%" in bare:
            raise ValueError(line)

    def _read_block(self, text: str) -> None:
        region, names = self.regions[-1], re.findall(f"({_NAME}):", text)
        values = region.results if region.operation == "scf.while" else [_Value() for _ in names]
        region.names.update((name, [value]) for name, value in zip(names, values, strict=True))

    def _read_operation(self, defined: str, operation: str, rest: str) -> _Region:
        outer, inner = self.regions[-1], _Region(operation)
        if operation == "tt.func":
            inner.names = {name: [_Value()] for name in re.findall(f"({_NAME}):", rest)}
            if not rest.startswith(" private"):
                self.kernels.append([value for [value] in inner.names.values()])
            return inner
        for name, count in re.findall(rf"({_NAME})(?::(\d+))?", defined):
            outer.names[name] = [_Value() for _ in range(int(count or 1))]
            inner.results += outer.names[name]
        if operation in ("scf.for", "scf.while"):
            self._read_loop(inner, rest)
            return inner
        operands = [self._find(use) for use in re.findall(rf"{_NAME}(?:#\d+)?", rest)]
        if operation == "scf.if":
            inner.yields_to = inner.results
        elif operation == "scf.yield":
            _pass_on(operands, outer.yields_to)
        elif operation == "scf.condition":
            _pass_on(operands[1:], outer.results)
        else:
            sources = self._sources(operation, operands, rest)
            for result in inner.results:
                result.sources += sources
        return inner

    def _sources(self, operation: str, operands: list[_Value], rest: str) -> list[_Value]:
        if operation in _DERIVATIONS:
            return operands
        if operation in _LOADS:
            return [*operands[1:], self.computed] if "ptr<!tt.ptr" in rest else []
        self.escaped += operands
        return [self.computed] if "!tt.ptr" in rest.rpartition("->")[2] else []

    def _read_loop(self, loop: _Region, rest: str) -> None:
        carried = re.findall(rf"({_NAME}) = ({_NAME}(?:#\d+)?)", rest)
        if loop.operation == "scf.for":
            loop.names[carried.pop(0)[0]] = [_Value()]  # the counter
            loop.yields_to = loop.results
        else:
            loop.yields_to = [_Value() for _ in carried]
        for (name, first), value in zip(carried, loop.yields_to, strict=True):
            value.sources.append(self._find(first))
            loop.names[name] = [value]

    def _find(self, use: str) -> _Value:
        name, _, index = use.partition("#")
        for region in reversed(self.regions):
            if name in region.names:
                return region.names[name][int(index or 0)]
        raise KeyError(name)


def _is_opaque(operation: str, text: str) -> bool:
    """Whether it is code that we cannot see into, and that may store anywhere.

    To be trusted it must be declared pure, or be given nothing. Assembly must also have no operand
    that could hold an address, and its text can only add doubt.
    """
    if operation not in _FOREIGN:
        return False
    bare = _STRING.sub("", text)
    given = "%" in bare
    if operation == "tt.extern_elementwise":
        return "pure = true" not in bare
    operand_types = bare.rpartition("}")[2].rpartition("->")[0]
    doubtful = "pure = true" not in bare or re.search(r"i64|!tt\.ptr", operand_types)
    assembly = _STRING.search(text)
    return bool(not assembly or _MEMORY_INSTRUCTION.search(assembly[0]) or (given and doubtful))


def _pass_on(values: list[_Value], targets: list[_Value]) -> None:
    for value, target in zip(values, targets, strict=True):
        target.sources.append(value)


def find_effects(text: str) -> Effects | None:
    """None if the text is not understood."""
    reader = _Reader()
    try:
        for line in text.splitlines():
            reader.read(line.strip())
        [parameters], [_] = reader.kernels, reader.regions
    except (LookupError, ValueError):
        return None
    written, pending = set(), reader.escaped
    while pending:
        if (value := pending.pop()) not in written:
            written.add(value)
            pending += value.sources
    return Effects(tuple(each in written for each in parameters), reader.computed in written)
