"""The buffers of a checking device: each lies between guard bytes, and starts out poisoned."""

import weakref
from collections import deque
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hsastream.backends.base import Memory
from hsastream.engine.engine import Engine
from hsastream.engine.memory import BYTE, tracked
from hsastream.engine.order import Order
from hsastream.engine.task import Task
from hsastream.native._launch import Allocation, Op, Span, copy_op
from hsastream.transfers.fills import fill_op
from hsastream.transfers.staging import host_view

POISON = 0xFF  # a NaN in every type of float, and -1 in the signed integers
GUARD = 0xF7  # as a float it is huge, so that reading one spoils the result


class Damage(NamedTuple):
    """The bytes of one guard that were written: where the first is, and how many."""

    guard: Span
    address: int
    nbytes: int


class Reading(NamedTuple):
    """Spans, and the host memory that they are being copied to, unless there are none."""

    spans: list[Span]
    copies: Span | None = None
    copying: Task | None = None


class Guarded:
    """Where one buffer is, and which of its bytes have been written."""

    def __init__(self, span: Span) -> None:
        self.address, self.size = span.address, span.nbytes
        self.description = f"{span.dtype}{list(span.shape)}"
        self.waiting: set[int] = set()  # the serials of launches on it whose turn has yet to come
        # The host can write its own memory at any time. Untouched pages of this cost nothing.
        shadowed = span.allocation.memory == "device" and span.engine.backend.unified_memory
        self.written = np.zeros(self.size, BYTE) if shadowed else None
        self._queued: deque[tuple[int, int, int]] = deque()

    def will_write(self, serial: int, span: Span) -> None:
        """Notes a copy or a fill, which must not count for the launches that come before it."""
        if self.written is not None:
            start = span.address - self.address
            self._queued.append((serial, start, start + span.nbytes))
            if not self.waiting:
                self.catch_up(serial)

    def catch_up(self, serial: int) -> None:
        """Marks what the copies and fills up to this Task write."""
        while self._queued and self._queued[0][0] <= serial:
            _, start, end = self._queued[0]
            if self.written is None or end - start == self.size:
                self.written = None
            else:
                self.written[start:end] = 1
            self._queued.popleft()  # last, so that an interruption loses nothing


class Guards:
    def __init__(self, engine: Engine) -> None:
        self._resources, self._engine = engine.resources, engine
        self._size = engine.backend.guard_bytes
        self._exact = engine.backend.isolates_buffers
        self.buffers: weakref.WeakKeyDictionary[Allocation, Guarded] = weakref.WeakKeyDictionary()
        self._order = Order(engine)
        self._order.traceable = False

    def allocate(
        self, size: int, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Span:
        block = self._resources.allocate(size + 2 * self._size, memory, self._exact)
        span, allocation = (
            tracked(block.derive(self._size, size, (), BYTE), shape, dtype),
            block.allocation,
        )
        guarded = Guarded(span)
        if self._size:  # or else a vendor's tool is watching, and poison would look like data
            for guard in self._guards(allocation, guarded):
                self._fill(guard, GUARD)
            # Last, so that work which follows this has its guards. An empty buffer orders nothing.
            self._fill(span, POISON)
        self.buffers[allocation] = guarded  # only now, as the poison is no write of the user's
        return span

    def _guards(self, allocation: Allocation, buffer: Guarded) -> list[Span]:
        starts = buffer.address - self._size, buffer.address + buffer.size
        return [Span(self._engine, allocation, None, at, self._size, (), BYTE) for at in starts]

    def _fill(self, span: Span, byte: int) -> None:
        if span.allocation.memory == "host":  # the program may take a view of it at once
            host_view(span, BYTE, (span.nbytes,)).fill(byte)
        else:
            self._submit(fill_op(span, bytes([byte])))

    def _submit(self, op: Op) -> Task:
        """No caller can wait for room."""
        task: Task = self._order.submit(op, None, None, True)
        return task

    def describe(self, address: int) -> str | None:
        """Names the buffer that an address lies in."""
        for buffer in self.buffers.values():
            if 0 <= (offset := address - buffer.address) < buffer.size:
                return f"byte {offset} of a buffer of {buffer.description}"
        return None

    def of(self, spans: Iterable[Span]) -> dict[Allocation, Guarded]:
        """The buffers that these spans lie in. Tensors and globals have no guards."""
        known = self.buffers
        return {
            each.allocation: known[each.allocation] for each in spans if each.allocation in known
        }

    def beside(self, span: Span) -> list[Span] | None:
        """The rest of a slice's buffer, as far as a guard would reach. None without guards."""
        buffer, end = self.buffers[span.allocation], span.address + span.nbytes
        if not self._size and span.nbytes < buffer.size:
            return None
        before = max(span.address - self._size, buffer.address), span.address
        after = end, min(end + self._size, buffer.address + buffer.size)
        return [
            Span(self._engine, span.allocation, None, start, stop - start, (), BYTE)
            for start, stop in (before, after)
            if start < stop
        ]

    def read(self, spans: Iterable[Span]) -> Reading:
        """Starts to copy the guards around these spans' buffers."""
        return self.copy(
            [guard for each in self.of(spans).items() for guard in self._guards(*each)]
        )

    def copy(self, spans: list[Span]) -> Reading:
        *starts, size = accumulate((span.nbytes for span in spans), initial=0)
        if not size:
            return Reading([])
        copies = self._resources.allocate(size, "host")
        for start, span in zip(starts, spans, strict=True):
            last = self._submit(copy_op(copies.derive(start, span.nbytes, (), BYTE), span))
        return Reading(spans, copies, last)

    def contents(self, reading: Reading) -> list[NDArray[np.uint8]]:
        """The bytes of each span of a finished reading, or nothing if it failed."""
        self._engine.check_open()
        spans, copies, copying = reading
        if copies is None or copying is None or copying.failure is not None:
            return []
        *ends, size = accumulate(span.nbytes for span in spans)
        return np.split(host_view(copies, BYTE, (size,)), ends)

    def damage(self, reading: Reading) -> list[Damage]:
        """What a finished reading of guards shows."""
        rows = (each != GUARD for each in self.contents(reading))
        return [
            Damage(guard, guard.address + int(row.argmax()), int(row.sum()))
            for guard, row in zip(reading.spans, rows, strict=False)
            if row.any()
        ]

    def mend(self, damage: list[Damage]) -> Task | None:
        """Fills these guards again, and gives the Task that ends after that."""
        for each in damage:
            self._fill(each.guard, GUARD)
        return self._order.last
