"""Finds the variables that each kernel can reach, in a graph of what refers to what."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

_POINTER_BYTES = 8


class Variable(NamedTuple):
    name: str
    size: int
    writable: bool  # by a kernel


class References:
    """The nodes are numbers. Building it takes linear time.

    A kernel can store the address of anything that it reaches in a variable. So a writable variable
    whose size could be that of some pointers leads to all that its other users reach.
    """

    def __init__(
        self,
        uses: Mapping[int, Iterable[int]],
        variables: Mapping[int, Variable],
        kernels: Mapping[str, int],
    ) -> None:
        self._users: defaultdict[int, list[int]] = defaultdict(list)
        for user, targets in uses.items():
            for target in targets:
                self._users[target].append(user)
        useful = set(_walk(self._users, variables, set()))
        self.uses = {node: sorted(useful.intersection(uses.get(node, ()))) for node in useful}
        self.variables = variables
        self.kernels = {name: node for name, node in kernels.items() if node in useful}
        self._entries = set(self.kernels.values())

    def dumps(self) -> str:
        return json.dumps([[*self.uses.items()], [*self.variables.items()], self.kernels])

    @classmethod
    def loads(cls, text: bytes) -> "References":
        uses, variables, kernels = json.loads(text)
        return cls(dict(uses), {node: Variable(*fields) for node, fields in variables}, kernels)

    def reached(self, kernel: str) -> list[int]:
        """The nodes of its variables. This visits only the nodes that lead to one."""
        seen: set[int] = set()
        climbed: set[int] = set()
        starts = [self.kernels[kernel]] if kernel in self.kernels else []
        while starts:
            holders = [node for node in _walk(self.uses, starts, seen) if self._may_point(node)]
            starts = [
                node for node in _walk(self._users, holders, climbed) if node in self._entries
            ]
        return sorted(node for node in seen if node in self.variables)

    def _may_point(self, node: int) -> bool:
        variable = self.variables.get(node)
        return variable is not None and variable.writable and variable.size % _POINTER_BYTES == 0


def _walk(
    edges: Mapping[int, Iterable[int]], starts: Collection[int], seen: set[int]
) -> Iterator[int]:
    """Yields the nodes that it adds to `seen`."""
    pending = list(starts)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += edges.get(node, ())
