"""Checking mode: runs launches one at a time, and holds each back until it is known to be sound.

A launch waits for one more fence, which completes when its turn has come. It then has a `Session`,
as a kernel that prints does, so it cannot finish before the guards around its buffers are read.
"""

import linecache
import sys
from types import FrameType

from hsastream.backends.base import Inspection, Reach, Rpc
from hsastream.debug.guards import Damage, Guards, Reading
from hsastream.debug.margins import Margins
from hsastream.debug.unguarded import NOT_OURS, SHARED, UNDER_A_TOOL, Unguarded, labelled
from hsastream.engine.above import Observer
from hsastream.engine.engine import Engine
from hsastream.engine.history import WRITES
from hsastream.engine.ops import Kind, with_accesses
from hsastream.engine.rpc import Session, session_of
from hsastream.engine.task import ON_HOST, WAITING, Task
from hsastream.errors import ClosedResourceError, DeviceLost, OutOfMemory
from hsastream.native._launch import Span

_ROOMS = (
    *("api", "debug", "direct", "engine", "graphs", "interop", "runtime", "transfers"),
    "triton_support",
)
_NOT_THE_USERS = (*(f"hsastream.{room}." for room in _ROOMS), "trio.", "asyncio.")


def _caller() -> tuple[str, int]:
    """The file and line of the user's call."""
    frame: FrameType = sys._getframe()  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _may_wait(task: Task) -> bool:
    """Whether the kernel may be waiting for another launch, which must then run beside it."""
    shared = any(span.on_host or span.unordered for span, _ in task.op.accesses)
    rpc = Rpc(task.op.rpc)
    # A kernel that prints too fast waits for its hook, which may be feeding another stream.
    return shared or Rpc.CALLS in rpc or (Rpc.PRINTS in rpc and task.order.hooked)


def _overrun(span: Span, label: str, address: int, nbytes: int, whole: str) -> str:
    offset, size = address - span.address, span.dtype.itemsize
    return (
        f"out-of-bounds write to {label}: index {offset // size} of {span.nbytes // size}; "
        f"{nbytes} bytes {'before' if offset < 0 else 'after'} its {whole} have changed"
    )


class _Launch:
    """Takes one launch through its turn and the reading of its guards.

    Ctrl-C can interrupt `look` anywhere. It is then called again, so each step can be repeated.
    """

    def __init__(self, checker: "Checker", task: Task) -> None:
        self._checker, self._engine, self._guards = checker, checker.engine, checker.guards
        self._task, self.turn = task, self._engine.fence()
        self._file, self._line = _caller()
        self._buffers = list(self._guards.of(span for span, _ in task.op.accesses).values())
        self._earlier = task.predecessors()
        self.inspection: Inspection | None = None
        self._shadows: list[object] = []  # the memory behind each `Reach.written`
        self._reading: Reading | None = None
        self._margins: Margins | None = None
        self._margins_after: Reading | None = None
        self._mending: Task | None = None
        self._judged = False

    def origin(self) -> str:
        text = linecache.getline(self._file, self._line).strip()
        return f"  launched at {self._file}:{self._line}" + (f"\n    {text}" if text else "")

    def look(self) -> None:
        task = self._task
        if task.finished():
            self._give_up_turn()
            self._checker.watched.pop(task, None)
            self._checker.launches.pop(task, None)
            return
        task.listen(self.look)
        if (task.state == WAITING and task.failure is not None) or task.op.kind != Kind.KERNEL:
            task.session = None  # it will never run
            self._give_up_turn()
        elif not self.turn.finished():
            if self._may_start():
                self._start()
        elif task.state == ON_HOST:
            self._judge()

    def _may_start(self) -> bool:
        for buffer in self._buffers:
            buffer.waiting.add(self._task.serial)
        while self._earlier and self._earlier[-1].finished():
            self._earlier.pop()
        if self._earlier:
            self._earlier[-1].listen(self.look)
            return False
        if _may_wait(self._task):
            return True
        self._checker.line[self] = None
        return next(iter(self._checker.line)) is self

    def _start(self) -> None:
        task, op, engine = self._task, self._task.op, self._engine
        for buffer in self._buffers:
            buffer.catch_up(task.serial)
        if self.inspection is None and self._margins is None:
            reach = [self._reach(*each) for each in labelled(op)]
            try:
                self.inspection = engine.backend.inspect(op.signature.entry, op.image, reach)
                if self.inspection is None and (margins := self._find_margins()):
                    self._margins = Margins(engine, self._guards, task, margins)
            except OutOfMemory as error:
                task.order.fail(task, engine.new_failure(error))
                return
        if self._margins is not None:
            self._checker.watched[task] = self._margins
            if (copying := self._margins.before.copying) is not None and not copying.finished():
                copying.listen(self.look)
                return
        if self.inspection is not None:
            task.op = with_accesses(op, [], self.inspection.image)
        session_of(engine, task).undelivered = 1
        self._end_wait()

    def _find_margins(self) -> list[tuple[Span, Span]]:
        """Those of the slices that it may write. The user is told of what cannot be watched."""
        op, tell, margins = self._task.op, self._checker.unguarded.tell, list[tuple[Span, Span]]()
        for span, writes, label in labelled(op):
            if not (writes or span.unordered) or not label:
                continue
            if span.allocation not in self._guards.buffers:
                tell(op, label, NOT_OURS)
            elif (beside := self._guards.beside(span)) is None:
                tell(op, label, UNDER_A_TOOL)
            elif beside and span.on_host:
                tell(op, label, SHARED)
            else:
                margins += [(margin, span) for margin in beside]
        return margins

    def _reach(self, span: Span, writes: bool, label: str) -> Reach:
        buffer, written = self._guards.buffers.get(span.allocation), 0
        # Another library writes what it was lent without telling us.
        if buffer is not None and buffer.written is not None and not span.allocation.exported:
            self._shadows.append(buffer.written)
            written = buffer.written.ctypes.data + span.address - buffer.address
        size, concurrent = span.dtype.itemsize, span.on_host or span.unordered
        return Reach(span.address, span.nbytes, size, writes, label, written, concurrent)

    def _end_wait(self) -> None:
        for buffer in self._buffers:
            buffer.waiting.discard(self._task.serial)
        if not self.turn.finished():
            self._engine.complete(self.turn)

    def _give_up_turn(self) -> None:
        if self._earlier:
            self._earlier[-1].unlisten(self.look)  # a signal may never come
            self._earlier.clear()
        self._end_wait()
        line = self._checker.line
        line.pop(self, None)
        if line:
            self._engine.soon(next(iter(line)).look)

    def _judge(self) -> None:
        """Lets the launch finish, once its guards have been read and are whole again."""
        task, session = self._task, self._task.session
        if session is not None and not self._judged:
            try:
                if (awaited := self._check_guards(session)) is not None and not awaited.finished():
                    awaited.listen(self.look)
                    return
            except (ClosedResourceError, DeviceLost):
                pass  # nothing can read what it wrote
            except OutOfMemory as error:
                session.fail(error)
            # This is `session.delivered()`, with no call at which it could be lost or repeated.
            self._judged = True
            session.undelivered -= 1
            self._engine.due.append(task)
        self._give_up_turn()

    def _check_guards(self, session: Session) -> Task | None:
        """Goes as far as it can, and gives the Task that it has to wait for."""
        margins = self._margins
        if margins is not None and self._margins_after is None:
            self._margins_after = margins.read()
        if self._reading is None:  # last, as its copies then end after those
            self._reading = self._guards.read(span for span, _ in self._task.op.accesses)
        if (copying := self._reading.copying) is None or not copying.finished():
            return copying
        if self._mending is None:
            damage = self._guards.damage(self._reading)
            reports = self._judge_margins() or [self._damage_report(each) for each in damage]
            # A launch that has failed keeps that reason, but the next must not take the blame.
            if reports and self._task.failure is None:
                session.abort("\n".join(reports))
            if damage:
                self._mending = self._guards.mend(damage)
        return self._mending

    def _judge_margins(self) -> list[str]:
        if self._margins is None or self._margins_after is None:
            return []
        op = self._task.op
        labels = {span.address: label for span, writes, label in labelled(op) if writes}
        for span in self._margins.unsure():
            self._checker.unguarded.tell(op, labels.get(span.address, "a view"), SHARED)
        return [
            _overrun(span, labels.get(span.address, "a view"), address, nbytes, "slice")
            for span, address, nbytes in self._margins.overruns(self._margins_after)
        ]

    def _damage_report(self, damage: Damage) -> str:
        allocation = damage.guard.allocation
        given = (each for each in labelled(self._task.op) if each[0].allocation is allocation)
        span, _, label = max(given, key=lambda each: each[1])  # one that it may write, if any
        return _overrun(span, label, damage.address, damage.nbytes, "buffer")


class Checker(Observer):
    def __init__(self, engine: Engine, guards: Guards) -> None:
        self.engine, self.guards = engine, guards
        self.launches: dict[Task, _Launch] = {}
        self.line: dict[_Launch, None] = {}  # the first has its turn, and the rest wait only for it
        self.watched: dict[Task, Margins] = {}
        self.unguarded = Unguarded()

    def submitted(self, task: Task) -> None:
        op = task.op
        if task.failure is not None:
            return
        for margins in self.watched.values():
            margins.note(task)
        if op.kind != Kind.KERNEL:
            for span, kind in op.accesses:
                if kind & WRITES and (buffer := self.guards.buffers.get(span.allocation)):
                    buffer.will_write(task.serial, span)
        else:
            launch = _Launch(self, task)
            # With no call among these, an interruption cannot hold back a launch for ever.
            task.needs = [*(task.needs or ()), launch.turn]
            task.settles_on_host = True
            self.launches[task] = launch
            self.engine.ready[launch.look] = None

    def explain(self, suspects: list[Task], reason: str) -> str:
        """A fault's reason, or what the backend found in its place, and where it was launched."""
        launches = [self.launches[task] for task in suspects if task in self.launches]
        for launch in launches:
            if launch.inspection is not None:
                reason = launch.inspection.finding(self.guards.describe) or reason
        return "\n".join([reason, *(launch.origin() for launch in launches)])
