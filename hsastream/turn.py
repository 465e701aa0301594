"""Copies that the host drives chunk by chunk, yet that take one place in the order of work."""

from __future__ import annotations

import time
from types import TracebackType

import numpy as np
import trio
from trio.lowlevel import enable_ki_protection

from hsastream import staging
from hsastream.buffer import Buffer
from hsastream.errors import Discarded, Error
from hsastream.future import Future
from hsastream.scheduler.lane import Lane
from hsastream.scheduler.work import Failure, Latch, Work
from hsastream.staging import Mover


class Turn:
    """Holds a lane and a buffer from when all before it has finished, until it is left."""

    def __init__(self, outer: Mover, label: str, buffer: Buffer, *, writes: bool) -> None:
        lane = self._lane = outer.lane
        self.begun, self.future, self._hold = Future(), Future(), Work()
        self.future._label, self._hold._held = label, 1
        self.mover = Mover(Lane(lane.scheduler, lane.stream, lane.pinned), outer.resources)
        self.mover.lane.traced = False
        self._started: float | None = None
        reading, writing = ([], [buffer]) if writes else ([buffer], [])
        lane.submit(self.begun, None, reads=reading, writes=writing)
        lane.submit(self.future, None, buffer, reads=reading, writes=writing, follows=[self._hold])

    def __enter__(self) -> Turn:
        return self

    async def begin(self) -> Mover:
        await self.begun
        self._started = time.monotonic()
        return self.mover

    @enable_ki_protection
    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._started is not None and self._lane.timed():
            self.future._times = (self._started, time.monotonic())
        inner = self.mover.lane
        inner.close(discard=False)
        inner.last._when(inner.last._finished, self._hold._release)
        inner.scheduler.pump_ready()

    def failure(self) -> Failure | None:
        return self.begun._failure or self.future._failure

    def fail(self, failure: Failure) -> None:
        self._lane.fail(self.future, failure)

    def new_failure(self, error: BaseException) -> Failure:
        return self._lane.scheduler.new_failure(error)

    def close_if_private(self) -> None:
        if self._lane.stream is None:
            self._lane.close(discard=False)


async def _wait_for_both(into: Turn, out_of: Turn) -> None:
    """Or until either has failed: the other's turn may then never come."""
    ready = Latch()

    def decided() -> bool:
        failed = into.failure() or out_of.failure()
        return bool(failed) or (into.begun._finished() and out_of.begun._finished())

    def look() -> None:
        if ready._held and decided() and ready._held:  # asking can lead back here
            ready._release()

    for turn in (into, out_of):
        turn.begun._when(turn.begun._resolved, look)
    await ready._wait_finished()


@enable_ki_protection
async def copy_between_devices(into: Turn, target: Buffer, out_of: Turn, source: Buffer) -> None:
    """A service task, so that the caller need not wait for either device."""
    failure: Failure | None = Failure.known(Discarded("a device closed during a copy to another"))
    with into, out_of:
        try:
            await _wait_for_both(into, out_of)
            if not (into.failure() or out_of.failure()):
                await _relay(await into.begin(), target, await out_of.begin(), source)
            failure = None
        except (Error, trio.ClosedResourceError) as error:
            failure = into.failure() or out_of.failure() or into.new_failure(error)
        finally:
            failure = into.failure() or out_of.failure() or failure
            for turn in (into, out_of):
                if failure is not None:
                    turn.fail(failure)
                turn.close_if_private()


async def _relay(writer: Mover, target: Buffer, reader: Mover, source: Buffer) -> None:
    target, source = (buffer.reshape(-1).view(np.uint8) for buffer in (target, source))
    between = np.empty(min(source.nbytes, 4 * staging.CHUNK_BYTES), np.uint8)
    for start in range(0, source.nbytes, max(len(between), 1)):
        part = slice(start, start + len(between))
        chunk = between[: len(source[part])]
        await reader.read(chunk, source[part])
        await writer.write(target[part], chunk)
