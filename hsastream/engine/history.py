"""Divides an allocation into segments, each with its own record of who wrote and read it.

Each change makes new segments, which marks the old ones as superseded, and then swaps them in with
one assignment. An exception between the two leaves the old ones, and they are replaced when used.
"""

from bisect import bisect_left, bisect_right
from operator import attrgetter

from hsastream.engine.task import Task
from hsastream.native._launch import Segment, Span

# The kinds of access, as in `native/launch/launch.h`. Add WRITES to any of the other three.
WRITES, LAUNCH, UNORDERED, TRANSFER = 1, 0, 2, 4

_START, _END, _CURRENT, _SPOILED = map(attrgetter, ("start", "end", "current", "spoiled"))


class History(list[Segment]):
    """Segments that cover the allocation, in order of address."""

    compact_at = 64

    def _range(self, span: Span) -> slice:
        first = bisect_right(self, span.address, key=_END)
        return slice(first, bisect_left(self, span.address + span.nbytes, first, key=_START))

    def locate(self, span: Span, reader: object) -> list[Segment]:
        """The segments that make up a span, for an Order that reads it or else for a write.

        A write makes one segment of them, and so does a read that leaves nothing to tell apart.
        """
        if len(self) > self.compact_at:
            self._merge_alike(slice(0, len(self)))
            self.compact_at = max(2 * len(self), History.compact_at)
        place = self._range(span)
        if reader is None:
            return self._cut(place, span, True)
        if place.stop - place.start == 2:  # as for a window that slides along a buffer
            return self._cut(place, span, self[place.start].resembles(self[place.stop - 1], reader))
        if place.stop - place.start > 2:
            self._merge_alike(place)
        return self.cut(span)

    def cut(self, span: Span) -> list[Segment]:
        """The same, but it merges nothing."""
        return self._cut(self._range(span), span, False)

    def _cut(self, place: slice, span: Span, whole: bool) -> list[Segment]:
        start, inside = span.address, self[place]
        end, first, last = start + span.nbytes, inside[0], inside[-1]
        # Merging would spread a failure to bytes that the same work may also be reading.
        if whole and first is not last and not any(map(_SPOILED, inside)):
            inside = [Segment(start, end, inside)]
        elif first.start < start or last.end > end or not all(map(_CURRENT, inside)):
            for index, each in enumerate(inside):
                if each.start < start or each.end > end or not each.current:
                    inside[index] = Segment(max(each.start, start), min(each.end, end), [each])
        before = [Segment(first.start, start, [first])] if first.start < start else []
        after = [Segment(end, last.end, [last])] if last.end > end else []
        self[place] = before + inside + after
        return inside

    def _merge_alike(self, place: slice) -> None:
        """Finished work is forgotten here, so slices cost nothing once their work is done."""
        runs: list[list[Segment]] = []
        for segment in self[place]:
            if runs and segment.resembles(runs[-1][0], None):
                runs[-1].append(segment)
            else:
                runs.append([segment])
        self[place] = [Segment(r[0].start, r[-1].end, r) if len(r) > 1 else r[0] for r in runs]

    def accesses(self, span: Span) -> list[tuple[Task, int]]:
        """The work on these bytes that has not finished, or that failed to write them."""
        segments = self[self._range(span)] if span.nbytes else []
        return list(dict.fromkeys(access for each in segments for access in each.accesses()))

    def forget_failures(self, span: Span) -> None:
        """For bytes that another library has written, unless work on them is still pending."""
        for segment in self.cut(span) if span.nbytes else ():
            accesses = segment.accesses()
            if accesses and all(task.finished() for task, _ in accesses):
                segment.current = False
                place = bisect_left(self, segment.start, key=_START)
                self[place] = Segment(segment.start, segment.end)
