"""A record of a device's work, in the JSON trace format that Perfetto and Chrome open."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

from hsastream.engine.above import Observer
from hsastream.engine.engine import Engine
from hsastream.engine.task import Task
from hsastream.files import replacing

Event = dict[str, Any]

_LONGEST_MARK = 80
_NANOSECOND = 1e-3  # the format counts in microseconds


class _Submission(NamedTuple):
    name: str
    category: str
    causes: list[Task]  # what it comes after, on other streams


class Recorder(Observer):
    def __init__(self, title: str) -> None:
        self._title, self._origin = title, time.monotonic()
        self._works: dict[Task, _Submission] = {}
        self._prints: list[tuple[float, Task, bytes]] = []
        self._tracks: dict[object, int] = {}
        self._busy_until: dict[int, float] = {}

    def submitted(self, task: Task) -> None:
        if task.order.traced:
            subject = task.op.subject
            name, kind = (subject, "copy") if type(subject) is str else (subject.name, "kernel")
            causes = [each for each in task.needs or () if each.order is not task.order]
            self._works[task] = _Submission(name, kind, causes + (task.follows or []))

    def printed(self, task: Task, text: bytes) -> None:
        self._prints.append((time.monotonic(), task, text))

    def _track(self, stream: object, start: float) -> int:
        """Uploads and downloads may overlap one another, which slices of one track must not."""
        keys: Iterable[object] = count() if stream is None else [stream]
        for key in keys:
            track = self._tracks.setdefault(key, len(self._tracks) + 1)
            if self._busy_until.get(track, start) <= start:
                break
        return track

    def _slices(self) -> dict[Task, Event]:
        slices: dict[Task, Event] = {}
        timed = [(work, work.times) for work in self._works if work.times is not None]
        for work, times in sorted(timed, key=lambda item: item[1]):
            start, end = (round((moment - self._origin) * 1e9) for moment in times)
            track = self._track(work.order.stream, start)
            # The device's clock and the host's, which times staged copies, differ a little.
            start = max(start, int(self._busy_until.get(track, 0)))
            self._busy_until[track] = end = max(end, start + 1)
            slices[work] = {
                "ph": "X",
                "name": self._works[work].name,
                "cat": self._works[work].category,
                "tid": track,
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
            }
        return slices

    def _arrows(self, slices: dict[Task, Event]) -> Iterator[Event]:
        pairs = (
            (slices[cause], slices[work])
            for work, submission in self._works.items()
            for cause in dict.fromkeys(submission.causes)
            if work in slices and cause in slices
        )
        for number, (cause, effect) in enumerate(pairs, 1):
            arrow = {"name": "dependency", "cat": "dependency", "id": number}
            yield arrow | {"ph": "s", "tid": cause["tid"], "ts": cause["ts"]}
            start = max(effect["ts"], cause["ts"])
            yield arrow | {"ph": "f", "bp": "e", "tid": effect["tid"], "ts": start}

    def _marks(self, slices: dict[Task, Event]) -> Iterator[Event]:
        """The host hears a print after it was made, so a late one is put at its kernel's end."""
        for heard, work, data in self._prints:
            if (span := slices.get(work)) is not None:
                text = data.decode(errors="replace")
                last = span["ts"] + span["dur"] - _NANOSECOND  # a slice does not hold its own end
                moment = round(max(min((heard - self._origin) * 1e6, last), span["ts"]), 3)
                mark = {"ph": "i", "s": "t", "cat": "print", "tid": span["tid"], "ts": moment}
                yield mark | {"name": text.strip()[:_LONGEST_MARK], "args": {"text": text}}

    def document(self) -> dict[str, Any]:
        slices = self._slices()
        events: list[Event] = [{"ph": "M", "name": "process_name", "args": {"name": self._title}}]
        for key, track in self._tracks.items():
            name = str(getattr(key, "name", "uploads and downloads"))
            events.append({"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}})
        events += [*slices.values(), *self._arrows(slices), *self._marks(slices)]
        return {
            "displayTimeUnit": "ns",
            "otherData": {"unfinished or failed": len(self._works) - len(slices)},
            "traceEvents": [{"pid": 1, "tid": 0} | event for event in events],
        }


@contextlib.contextmanager
def record(engine: Engine, path: str | os.PathLike[str], title: str) -> Iterator[None]:
    engine.check_open()
    if engine.traced:
        raise RuntimeError("this device is already being traced")
    error: BaseException | None = None
    with replacing(path) as file:  # opened first, so that a wrong path wastes no run
        engine.observers.append(recorder := Recorder(title))
        engine.traced = True
        engine.queues.update()
        try:
            yield
        except BaseException as raised:  # the trace of a run that failed is worth the most
            error = raised
        engine.observers.remove(recorder)
        engine.traced = False
        engine.queues.update()
        engine.queues.reap()
        json.dump(recorder.document(), file)
    if error is not None:
        raise error
