"""The buffers whose addresses the program has read, and so may have put in a struct or a table.

A launch that may hide addresses, and lists nothing in `uses=`, is taken to use them all.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from hsastream.engine.memory import BYTE, keeper
from hsastream.engine.ops import Access
from hsastream.native._launch import Allocation, Span

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine


class _Exposed(NamedTuple):
    start: int
    end: int
    read_only: bool


class Exposure(dict[weakref.ref[Allocation], _Exposed]):
    def add(self, span: Span) -> None:
        allocation, start, end = span.allocation, span.address, span.address + span.nbytes
        if known := self.get(weakref.ref(allocation)):
            start, end = min(start, known.start), max(end, known.end)
        allocation.history = span.history
        self[weakref.ref(allocation, self.pop)] = _Exposed(start, end, span.read_only)

    def accesses(self, engine: Engine) -> Iterator[Access]:
        for reference, (start, end, read_only) in list(self.items()):
            if (allocation := reference()) is None:
                continue
            # Holding the allocation itself, launches could hand a dropped buffer on for ever. But a
            # checking device knows a buffer by it.
            held = allocation if engine.checking else keeper(allocation)
            span = Span(engine, held, allocation.history, start, end - start, (), BYTE)
            span.on_host = allocation.memory == "host"
            yield span, span.launch_access(not read_only)
