"""Who last wrote and read each byte of an allocation, so that lanes do not race."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING

from hsastream.scheduler.work import Work

if TYPE_CHECKING:
    from hsastream.scheduler.lane import Lane

_FEW_READERS = 16


class Segment:
    """A range of bytes with one history.

    A lane that is in `readers` may read again, and the `owner` may write again, with nothing new to
    wait for. Launches test and update those fields inline, so a segment that is split or merged
    away is emptied, which sends them to `History`.
    """

    __slots__ = ("exact", "owner", "prune_at", "readers", "writer")

    def __init__(self, writer: Work | None = None, readers: dict[Lane, Work] | None = None) -> None:
        self.writer = writer
        self.readers = readers or {}
        self.owner: Lane | None = None
        self.prune_at = _FEW_READERS
        self.exact = True  # whether it is still the range that a span took it for

    def retire(self) -> None:
        self.writer, self.readers, self.owner, self.exact = None, {}, None, False

    def note_write(self, lane: Lane, work: Work) -> None:
        self.writer, self.readers, self.owner = work, {lane: work}, lane

    def note_read(self, lane: Lane, work: Work) -> None:
        self.readers[lane] = work
        if self.owner is not lane:
            self.owner = None
        if len(self.readers) > self.prune_at:
            self.prune()

    def prune(self) -> None:
        if self.writer is not None and not self.writer._matters():
            self.writer = None
        readers = list(self.readers.items())
        self.readers = {lane: work for lane, work in readers if not work._finished()}
        self.prune_at = max(_FEW_READERS, 2 * len(self.readers))


UNTRACKED = Segment()
UNTRACKED.retire()


class Hazards:
    """What one piece of work comes after: it `needs` their results, or merely `follows` them."""

    __slots__ = ("follows", "needs", "settled")

    def __init__(self) -> None:
        self.needs: dict[Work, None] = {}
        self.follows: dict[Work, None] = {}
        self.settled: list[Work] = []  # it would need these, had they not finished

    def after_write(self, writer: Work | None, lane: Lane) -> None:
        if writer is None or writer._lane is lane:
            return
        if not writer._matters():
            self.settled.append(writer)
        else:
            # Once the program has been told of a failure, the buffer is its to use again.
            told = writer._failure is not None and writer._failure.raised
            (self.follows if told else self.needs)[writer] = None


class History:
    """Segment `i` covers the bytes from `_bounds[i]` to `_bounds[i + 1]`."""

    __slots__ = ("_bounds", "_compact_size", "_segments")

    def __init__(self, size: int) -> None:
        self._bounds = [0, size]
        self._segments = [Segment()]
        self._compact_size = _FEW_READERS

    def __len__(self) -> int:
        return len(self._segments)

    def _cut(self, at: int) -> int:
        index = bisect_right(self._bounds, at) - 1
        if self._bounds[index] == at:
            return index
        whole = self._segments[index]
        self._segments[index : index + 1] = (
            Segment(whole.writer, dict(whole.readers)) for _ in range(2)
        )
        self._bounds.insert(index + 1, at)
        whole.retire()
        return index + 1

    def write(self, start: int, end: int, lane: Lane, work: Work, hazards: Hazards) -> Segment:
        first, last = self._cut(start), self._cut(end)
        for segment in self._segments[first:last]:
            hazards.after_write(segment.writer, lane)
            for other, reader in segment.readers.items():
                if other is not lane and not reader._finished():
                    hazards.follows[reader] = None
        if last - first > 1:
            for segment in self._segments[first:last]:
                segment.retire()
            self._segments[first:last] = [Segment()]
            del self._bounds[first + 1 : last]
        self._segments[first].note_write(lane, work)
        return self._segments[first]

    def find(self, start: int, end: int) -> Segment:
        """The one segment that is this range, or else `UNTRACKED`."""
        first, last = self._cut(start), self._cut(end)
        return self._segments[first] if last - first == 1 else UNTRACKED

    def read(self, start: int, end: int, lane: Lane, work: Work, hazards: Hazards) -> Segment:
        """Returns the one segment that is this range, or else `UNTRACKED`."""
        first, last = self._cut(start), self._cut(end)
        for segment in self._segments[first:last]:
            if last - first > 1:
                segment.prune()
            hazards.after_write(segment.writer, lane)
            segment.note_read(lane, work)
        if last - first > 1:
            last = self._merge_alike(first, last)
        return self._segments[first] if last - first == 1 else UNTRACKED

    def pending(self, start: int, end: int) -> list[Work]:
        """The work on these bytes that has not finished, or has failed unnoticed."""
        first, last = bisect_right(self._bounds, start) - 1, bisect_left(self._bounds, end)
        found: dict[Work, None] = {}
        for segment in self._segments[first:last]:
            if segment.writer is not None and segment.writer._matters():
                found[segment.writer] = None
            found |= {work: None for work in segment.readers.values() if not work._finished()}
        return list(found)

    def compact(self) -> None:
        """Forgets finished work, each time that the history has doubled."""
        if len(self._segments) > 2 * self._compact_size:
            for segment in self._segments:
                segment.prune()
            self._compact_size = max(self._merge_alike(0, len(self)), _FEW_READERS)

    def _merge_alike(self, first: int, last: int) -> int:
        """Keeps a read of a much-sliced buffer from paying for every slice again."""
        bounds, merged = [self._bounds[first]], [self._segments[first]]
        for index in range(first + 1, last):
            segment, before = self._segments[index], merged[-1]
            if segment.writer is before.writer and segment.readers == before.readers:
                merged[-1] = Segment(before.writer, before.readers)
                before.retire()
                segment.retire()
            else:
                bounds.append(self._bounds[index])
                merged.append(segment)
        self._bounds[first:last], self._segments[first:last] = bounds, merged
        return first + len(merged)
