"""The buffers whose addresses the program has read, and so may have put in a struct or a table.

They are joined by the variables whose addresses a kernel could have stored in one.
A launch that may hide addresses, and lists nothing in `uses=`, is taken to use them all.
"""

import weakref

from hsastream.engine.history import OVERWRITE, WRITES
from hsastream.engine.memory import BYTE, keeper
from hsastream.engine.ops import Access
from hsastream.native._launch import Allocation, Op, Span


class Exposure(dict[weakref.ref[Allocation], Access]):
    def add(self, span: Span, *, writes: bool = True) -> None:
        allocation, start, end = span.allocation, span.address, span.address + span.nbytes
        writes = writes and not span.read_only
        if known := self.get(weakref.ref(allocation)):
            start, end = min(start, known[0].address), max(end, known[0].address + known[0].nbytes)
            writes = writes or bool(known[1] & WRITES)
        # Holding the allocation itself, launches could hand a dropped buffer on for ever.
        held = Allocation(allocation.memory, None) if span.engine.checking else keeper(allocation)
        exposed = _with_allocation(span, held, start, end - start)
        self[weakref.ref(allocation, self.pop)] = exposed, exposed.launch_access(writes)

    def accesses(self, op: Op) -> list[Access]:
        """What the Op is taken to use, beside what it lists."""
        found = list(self.values())
        if op.engine.checking:  # which knows a buffer by its allocation
            found = [
                (_with_allocation(span, allocation, span.address, span.nbytes), kind)
                for reference, (span, kind) in list(self.items())
                if (allocation := reference()) is not None
            ]
        for output, kind in op.accesses:
            if kind == OVERWRITE:
                found = [each for each in found if not _covers(output, each[0])]
        return found


def _with_allocation(span: Span, allocation: Allocation, address: int, size: int) -> Span:
    other = Span(span.engine, allocation, span.history, address, size, (), BYTE)
    other.on_host = span.on_host
    return other


def _covers(outer: Span, inner: Span) -> bool:
    offset = inner.address - outer.address
    return outer.history is inner.history and 0 <= offset <= outer.nbytes - inner.nbytes
