"""Checking mode: runs launches one at a time, and holds each back until it is known to be sound.

A launch waits for one more fence, which completes when its turn has come. It then has a `Session`,
as a kernel that prints does, so it cannot finish before the guards around its buffers are read.
"""

import linecache
import sys
from collections.abc import Iterator
from types import FrameType

from hsastream.api.guards import Damage, Guarded, Guards
from hsastream.api.kernel import with_accesses
from hsastream.backends.base import Inspection, Reach, Rpc
from hsastream.engine.history import WRITES
from hsastream.engine.rpc import Session
from hsastream.engine.scheduler import Scheduler
from hsastream.engine.task import ON_HOST, WAITING, Task
from hsastream.errors import ClosedResourceError, DeviceLost, OutOfMemory
from hsastream.native._launch import Op, Span

_NOT_THE_USERS = ("hsastream.api.", "hsastream.engine.", "hsastream.loops.", "trio.", "asyncio.")


def _caller() -> tuple[str, int]:
    """The file and line of the user's call."""
    frame: FrameType = sys._getframe()  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _labelled(op: Op) -> Iterator[tuple[Span, bool, str]]:
    """What a launch was given, with whether it may write that, and a name for a report."""
    pointers = list(op.signature.pointers(op))
    for span, kind in op.accesses:
        writes = bool(kind & WRITES)
        known = (each for each in pointers if each[0] == span.address and each[2] == writes)
        if pointer := next(known, None):
            pointers.remove(pointer)
            yield span, writes, pointer[1]
        elif any(span.address == each.address for each in op.signature.entry.globals()):
            yield span, writes, ""
        else:
            yield span, writes, "a buffer in uses="


def _may_wait(op: Op) -> bool:
    """Whether the kernel may be waiting for another launch, which must then run beside it."""
    shared = any(span.on_host or span.unordered for span, _ in op.accesses)
    return shared or Rpc.CALLS in Rpc(op.rpc)


class _Launch:
    """What is known of one launch, until it has finished."""

    def __init__(self, task: Task, turn: Task, buffers: list[Guarded]) -> None:
        self.task, self.turn, self.buffers = task, turn, buffers
        self.file, self.line = _caller()
        self.inspection: Inspection | None = None
        self.shadows: list[object] = []  # the memory behind each `Reach.written`
        self.ended = False

    def origin(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"  launched at {self.file}:{self.line}" + (f"\n    {text}" if text else "")


class Checker:
    """An observer of all that is submitted."""

    def __init__(self, scheduler: Scheduler, guards: Guards) -> None:
        self._scheduler, self._guards = scheduler, guards
        self._launches: dict[Task, _Launch] = {}
        self._ready: dict[_Launch, None] = {}  # those that wait only for their turn
        self._running: _Launch | None = None

    def printed(self, task: Task, text: bytes) -> None:
        pass

    def submitted(self, task: Task) -> None:
        op, known = task.op, self._guards.buffers
        if task.failure is not None or not (op.size or op.accesses):
            return
        if op.signature is None:
            for span, kind in op.accesses:
                if kind & WRITES and (buffer := known.get(span.allocation)):
                    buffer.will_write(task.serial, span)
            return
        buffers = [known[span.allocation] for span, _ in op.accesses if span.allocation in known]
        launch = self._launches[task] = _Launch(task, self._scheduler.fence(), buffers)
        for buffer in buffers:
            buffer.waiting += 1
        earlier = [
            each for each in (task.previous, *(task.needs or ()), *(task.follows or ())) if each
        ]
        task.needs = [*(task.needs or ()), launch.turn]
        task.settles_on_host = True
        task.listen(lambda: self._look(launch))
        self._scheduler.fence_after(earlier).when_finished(lambda: self._line_up(launch, earlier))

    def _line_up(self, launch: _Launch, earlier: list[Task]) -> None:
        earlier.clear()
        if launch.task.failure is not None or launch.turn.finished():
            return
        if _may_wait(launch.task.op):
            self._start(launch)
        else:
            self._ready[launch] = None
            self._next()

    def _next(self) -> None:
        while self._running is None and self._ready:
            self._running = launch = next(iter(self._ready))
            del self._ready[launch]
            self._start(launch)

    def _start(self, launch: _Launch) -> None:
        task = launch.task
        for buffer in launch.buffers:
            buffer.catch_up(task.serial)
        if task.failure is None:
            op, backend = task.op, self._scheduler.backend
            reach = [self._reach(launch, *each) for each in _labelled(op)]
            try:
                launch.inspection = backend.inspect(op.signature.entry, op.image, reach)
            except OutOfMemory as error:
                task.order.fail(task, self._scheduler.new_failure(error))
            else:
                if launch.inspection is not None:
                    task.op = with_accesses(op, [], [], launch.inspection.image)
                Session(self._scheduler, task).undelivered += 1
        self._end_wait(launch)

    def _reach(self, launch: _Launch, span: Span, writes: bool, label: str) -> Reach:
        buffer, written = self._guards.buffers.get(span.allocation), 0
        # Another library writes what it was lent without telling us.
        if buffer is not None and buffer.written is not None and not span.allocation.exported:
            launch.shadows.append(buffer.written)
            written = buffer.written.ctypes.data + span.address - buffer.address
        return Reach(span.address, span.nbytes, span.dtype.itemsize, writes, label, written)

    def _end_wait(self, launch: _Launch) -> None:
        if not launch.turn.finished():
            for buffer in launch.buffers:
                buffer.waiting -= 1
            self._scheduler.complete(launch.turn)

    def _look(self, launch: _Launch) -> None:
        task = launch.task
        if task.state == ON_HOST and not launch.ended:
            launch.ended = True
            spans = [span for span, _ in task.op.accesses] if task.failure is None else []
            try:
                self._guards.check(spans, lambda damage: self._judge(launch, damage))
            except (ClosedResourceError, DeviceLost):
                self._judge(launch, [])  # nothing can read what it wrote
            except OutOfMemory as error:
                task.session.fail(error)
                self._judge(launch, [])
        elif task.failure is not None and task.state == WAITING:
            task.session = None  # it will never run
            self._end_wait(launch)
            self._end_turn(launch)
        if task.finished():
            self._launches.pop(task, None)
            self._end_wait(launch)
            self._end_turn(launch)

    def _judge(self, launch: _Launch, damage: list[Damage]) -> None:
        if (session := launch.task.session) is not None:
            if damage:
                session.abort("\n".join(self._overrun(launch.task.op, each) for each in damage))
            session.delivered()
        self._end_turn(launch)

    def _end_turn(self, launch: _Launch) -> None:
        self._ready.pop(launch, None)
        if self._running is launch:
            self._running = None
            self._next()

    def _overrun(self, op: Op, damage: Damage) -> str:
        given = (each for each in _labelled(op) if each[0].allocation is damage.allocation)
        span, _, label = max(given, key=lambda each: each[1])  # one that it may write, if any
        offset = self._guards.buffers[damage.allocation].address + damage.offset - span.address
        size = span.dtype.itemsize
        return (
            f"out-of-bounds write to {label}: index {offset // size} of {span.nbytes // size}, "
            f"and {damage.nbytes} bytes in all {'before' if offset < 0 else 'after'} its buffer"
        )

    def explain(self, suspects: list[Task], reason: str) -> str:
        """A fault's reason, or what the backend found in its place, and where it was launched."""
        launches = [self._launches[task] for task in suspects if task in self._launches]
        for launch in launches:
            if launch.inspection is not None:
                reason = launch.inspection.finding(self._guards.describe) or reason
        return "\n".join([reason, *(launch.origin() for launch in launches)])
