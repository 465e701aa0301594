"""Reuses a large block in stream order, when the program has dropped it but work still uses it.

The new buffer's history begins with that work, so any choice of block is safe. But a bad one would
put new work behind an unrelated kernel, and nobody knows at `empty` which stream will use a buffer.
So it is *tentative* until its first use. It then takes a block whose work that use follows anyway,
or else a block with none.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hsastream.engine.history import WRITES, accesses
from hsastream.engine.memory import BYTE, keeper, tracked
from hsastream.engine.task import Task
from hsastream.errors import ClosedResourceError, Error
from hsastream.native._launch import Allocation, History, Inbox, Span, block_size, unwrap

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

_Spare = weakref.ref[Allocation]
Then = Callable[[Span], object]


class Claim:
    """A buffer and its views hold this, and work in flight does not."""

    __slots__ = ("__weakref__",)


def _users(allocation: Allocation) -> list[Task]:
    return [task for task, _ in allocation.history.accesses() if not task.finished()]


class Reuse:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._claimed: dict[weakref.ref[Claim], _Spare] = {}
        self._dropped: Inbox[weakref.ref[Claim]] = Inbox(-1)
        # By the size of their block, and then by the Order of one of their users.
        self._spares: defaultdict[int, dict[object, list[_Spare]]] = defaultdict(dict)

    def buffer(
        self,
        size: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        claim: Claim,
        then: Then | None,
    ) -> Span:
        """Blocks while the pool grows. `then` queues its first work, once it has its place."""
        resources = self.engine.resources
        self._collect()
        block = resources.take(size, "device")
        if block is None and (reserved := self._reserve(size)) is not None:
            tentative = Tentative(self, size, weakref.ref(claim), then, reserved)
            return Span(self.engine, tentative, None, 0, size, shape, dtype, tentative=True)
        span = tracked(block or resources.allocate(size, "device"), shape, dtype)
        self.watch(span, claim)
        if then is not None:
            then(span)
        return span

    def watch(self, span: Span, claim: Claim) -> None:
        span.allocation.history = span.history
        self._claimed[weakref.ref(claim, self._dropped.put)] = weakref.ref(span.allocation)

    def _collect(self) -> None:
        while self._dropped.items:
            self.offer(self._claimed.pop(self._dropped.items.pop())())

    def offer(self, spare: Allocation | None) -> None:
        if spare is not None and not spare.exported and (users := _users(spare)):
            by_order = self._spares[block_size(spare.history.end - spare.history.start)]
            by_order.setdefault(users[-1].order, []).append(weakref.ref(spare))

    def take(self, size: int, order: object) -> Allocation | None:
        """The latest block of this size that was dropped with work of this Order on it."""
        by_order = self._spares[block_size(size)]
        while spares := by_order.get(order):
            spare = spares.pop()()
            if not spares:
                del by_order[order]
            if spare is not None:
                return spare
        return None

    def _reserve(self, size: int) -> Allocation | None:
        while by_order := self._spares[block_size(size)]:
            if found := self.take(size, next(reversed(by_order))):
                return found
        return None

    def forget_returned(self) -> None:
        """Drops the record of blocks that are back in the pool."""
        self._collect()
        spares = [s for by in self._spares.values() for each in by.values() for s in each]
        self._spares.clear()
        for spare in spares:
            self.offer(spare())


class Tentative:
    """Stands for the allocation of a buffer that has yet to be used.

    It holds one block in reserve, so that being placed never fails for lack of memory.
    """

    def __init__(
        self,
        reuse: Reuse,
        size: int,
        claim: weakref.ref[Claim],
        then: Then | None,
        reserved: Allocation,
    ) -> None:
        self._reuse, self._size, self._claim, self._then = reuse, size, claim, then
        self._reserved: Allocation | None = reserved
        self._placed: Span | None = None

    def place(self, beside: tuple[Any, ...], order: object) -> Span:
        """For work that is also given the values `beside` it, on an Order if that is known."""
        if self._placed is None:
            self._placed = span = self._choose(list(_writers(beside)), order)
            self._reserved = None
            if (claim := self._claim()) is not None:
                self._reuse.watch(span, claim)
            if self._then is not None:
                self._then(span)
        return self._placed

    def _choose(self, writers: list[Task], order: object) -> Span:
        def followed(user: Task) -> bool:
            return user.order is order or any(
                each.order is user.order and each.serial >= user.serial for each in writers
            )

        reuse, reserved = self._reuse, self._reserved
        assert reserved is not None
        if all(map(followed, _users(reserved))):
            return self._inherit(reserved)
        for each in dict.fromkeys([order, *(writer.order for writer in writers)]):
            spare = reuse.take(self._size, each)
            if spare is not None and all(map(followed, _users(spare))):
                reuse.offer(reserved)
                return self._inherit(spare)
            reuse.offer(spare)
        try:
            block = reuse.engine.resources.allocate(self._size, "device")
        except (Error, ClosedResourceError):  # waiting for unrelated work is better than failing
            return self._inherit(reserved)
        reuse.offer(reserved)
        return tracked(block, (), BYTE)

    def _inherit(self, spare: Allocation) -> Span:
        place, own = (spare.history.start, self._size), Allocation("device", keeper(spare))
        return Span(self._reuse.engine, own, History(*place, spare.history), *place, (), BYTE)


def _writers(values: tuple[Any, ...]) -> Iterator[Task]:
    """Work that any use of these values follows."""
    for span in map(unwrap, values):
        if type(span) is Span and not (span.tentative or span.unordered):
            yield from (task for task, kind in accesses(span) if kind & WRITES)
