"""Reuses a large block in stream order, when the program has dropped it but work still uses it.

The new buffer's history begins with that work, so any choice of block is safe. But a bad one would
put new work behind an unrelated kernel, and nobody knows at `empty` which stream will use a buffer.
So it is *tentative* until its first use. If that writes all of it, it takes a block whose work that
use follows anyway. Otherwise it takes a block with none.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hsastream.engine.history import UNORDERED, WRITES, accesses
from hsastream.engine.memory import BYTE, keeper, tracked
from hsastream.engine.ops import Access
from hsastream.engine.task import Task
from hsastream.errors import ClosedResourceError, Error
from hsastream.native._core import ffi
from hsastream.native._launch import (
    Allocation,
    History,
    Inbox,
    Span,
    any_tentative,
    block_size,
    unwrap,
    wrap,
)

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

_Spare = weakref.ref[Allocation]
Claim = object  # a buffer and its views hold it, and work in flight does not
Then = Callable[[Span], object]
Rehearsal = Callable[[tuple[Any, ...]], Iterable[Access]]

_NOWHERE = 1 << 12  # the address of a stand-in


def new_claim() -> Claim:
    """The cycle collector cannot see it, so it does not die early in a cycle that is revived."""
    return ffi.new("char *")


def _users(allocation: Allocation) -> list[Task]:
    """What has yet to finish on it, but for work that the rest is known to follow."""
    tasks = [task for task, _ in allocation.history.accesses() if not task.finished()]
    return [task for task in tasks if not task.order.initialises] or tasks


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
        self._reuse, self.size, self._claim, self._then = reuse, size, claim, then
        self._reserved: Allocation | None = reserved
        self.placed: Span | None = None

    def place(self) -> Span:
        """Its bytes, for a use that is about to be made. This blocks if the pool has to grow."""
        engine = self._reuse.engine
        engine.check_caller()
        if self.placed is None and not self.inherit(None, []):
            try:
                self.take(engine.resources.allocate(self.size, "device"))
            except (Error, ClosedResourceError):  # waiting for other work is better than failing
                self._take_over(self._reserved)
        assert self.placed is not None
        if (then := self._then) is not None:
            self._then = None
            try:
                then(self.placed)
            except BaseException:
                self._then = then
                raise
        return self.placed

    def inherit(self, order: object, writers: list[Task]) -> bool:
        """Takes a block, if one has no work but that of this Order or ahead of these writers."""

        def followed(user: Task) -> bool:
            return user.order is order or any(
                each.order is user.order and each.serial >= user.serial for each in writers
            )

        assert self._reserved is not None
        if all(map(followed, _users(self._reserved))):
            self._take_over(self._reserved)
            return True
        for each in dict.fromkeys([order, *(writer.order for writer in writers)]):
            spare = self._reuse.take(self.size, each)
            if spare is not None and all(map(followed, _users(spare))):
                self._take_over(spare)
                return True
            self._reuse.offer(spare)
        return False

    def take(self, block: Span) -> None:
        """A block with no work on it."""
        if self.placed is None:
            self._reuse.offer(self._reserved)
            self._settle(tracked(block, (), BYTE))

    def _take_over(self, spare: Allocation | None) -> None:
        assert spare is not None
        if spare is not self._reserved:
            self._reuse.offer(self._reserved)
        place, own = (spare.history.start, self.size), Allocation("device", keeper(spare))
        history = History(*place, spare.history)
        self._settle(Span(self._reuse.engine, own, history, *place, (), BYTE))

    def _settle(self, span: Span) -> None:
        self.placed, self._reserved = span, None
        if (claim := self._claim()) is not None:
            self._reuse.watch(span, claim)


def place(values: tuple[Any, ...], rehearse: Rehearsal, order: object) -> list[Tentative]:
    """Lets the tentative buffers among some work's values inherit, and lists those that did not.

    `rehearse` gives the work's accesses for other values. So work that is refused places nothing.
    """
    found: dict[Span, Tentative] = {}
    work = list(rehearse(tuple(_stand_in(value, found) for value in values)))
    writers = list(_writers(work))
    for span, kind in work:
        tentative = found.get(span)
        if tentative and tentative.placed is None and _fills(tentative, span, kind):
            tentative.inherit(order, writers)
    unplaced = (each for each in dict.fromkeys(found.values()) if each.placed is None)
    return [each for each in unplaced if not each.inherit(None, [])]


def _fills(tentative: Tentative, span: Span, kind: int) -> bool:
    """Whether all later use of the buffer has to follow this access."""
    return span.nbytes == tentative.size and kind & (WRITES | UNORDERED) == WRITES


def _stand_in(value: Any, found: dict[Span, Tentative]) -> Any:
    if isinstance(value, tuple | list) and any_tentative(fields := tuple(value)):  # a struct's
        return tuple(_stand_in(field, found) for field in fields)
    span = unwrap(value)
    if type(span) is not Span or span.tentative is None or span.tentative.placed is not None:
        return value
    place, nothing = (_NOWHERE, span.nbytes), Allocation("device", None)
    other = Span(span.engine, nothing, History(*place), *place, span.shape, span.dtype)
    other.unordered, other.output = span.unordered, span.output
    found[other] = span.tentative
    return other if value is span else wrap(type(value), other, None)


def _writers(work: list[Access]) -> Iterator[Task]:
    """What work with these accesses is sure to follow."""
    for span, kind in work:
        if not kind & UNORDERED and span.history is not None:
            for task, earlier in accesses(span):
                if earlier & (WRITES | UNORDERED) == WRITES:
                    yield task
