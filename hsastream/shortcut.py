"""The second most common launch: its buffers were last used on other streams.

It needs no backlog if all that it comes after has finished or can be waited for in the ring. Like
the generated fast path that calls it, this returns None, having recorded nothing, when it cannot.
"""

from __future__ import annotations

from collections.abc import Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any

from hsastream.future import Future
from hsastream.native._core import lib
from hsastream.scheduler.lane import Lane, Published
from hsastream.scheduler.queue import Queue
from hsastream.scheduler.work import Work

if TYPE_CHECKING:
    from hsastream.buffer import Buffer


NOTHING = ()  # the default of `after` and `uses`; comparing by identity suits any argument


def launch(
    lane: Lane,
    queue: Queue,
    kernel: Any,
    plan: Any,
    packed: bytes,
    reads: tuple[Buffer, ...],
    writes: tuple[Buffer, ...],
    after: Sequence[Future],
) -> Future | None:
    scheduler, buffers = lane.scheduler, reads + writes
    if scheduler.thread != get_ident():
        return None
    needs: list[Work] = []
    if after is not NOTHING:
        if type(after) is not list and type(after) is not tuple:
            return None
        for work in after:
            if type(work) is not Future or not work._lane or work._lane.scheduler is not scheduler:
                return None
        needs += after
    for count, buffer in enumerate(buffers):
        if buffer.device._scheduler is not scheduler:
            return None
        if not buffer._segment.exact and not (
            buffer._find_segment() and all(other._segment.exact for other in buffers[:count])
        ):
            return None  # the range has several histories, or overlaps another argument's
        if (writer := buffer._segment.writer) is not None and buffer._ordered:
            needs.append(writer)
    waits = needs.copy()
    for buffer in writes:
        if buffer._ordered:
            waits += buffer._segment.readers.values()
    if not _wait_in_ring(lane, queue, waits):
        return None
    if not (position := lib.hs_launch(queue.ring, plan, packed)):
        return None
    lane.last = future = Future()
    future.kernel, future._lane, future._queue, future._position = kernel, lane, queue, position
    queue.works.append(future)
    queue.kept.append(Published(needs, buffers))
    for buffer in reads:
        buffer._segment.note_read(lane, future)
    for buffer in writes:
        buffer._segment.note_write(lane, future)
    return future


def _wait_in_ring(lane: Lane, queue: Queue, waits: list[Work]) -> bool:
    on_device: dict[Queue, int] = {}
    for work in waits:
        if work._held or work._failure is not None:
            return False
        other, position = work._queue, work._position
        if other is None or other is queue or position <= other.retired:
            continue
        if position > on_device.get(other, 0):
            on_device[other] = position
    for other, position in on_device.items():
        if lib.hs_completed(other.ring) >= position:
            continue
        if not (lane.scheduler.backend.waits_on_device and queue.wait_for(other, position)):
            return False
    return True
