"""Clients that each send their next frame as soon as the last is answered, and their score."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray

from hsastream.bench.frames import Frame
from hsastream.bench.racing import Contender
from hsastream.runtime import loops

Handler = Callable[[NDArray[Any]], Awaitable[NDArray[Any]]]


@dataclass(frozen=True)
class Load:
    """The frames that the clients take turns with, and how long a round admits new requests."""

    frames: Sequence[Frame]
    clients: int
    seconds: float

    @property
    def longest(self) -> int:
        return max(len(frame.array) for frame in self.frames)

    @property
    def one_length(self) -> bool:
        return all(len(frame.array) == len(self.frames[0].array) for frame in self.frames)


class Round:
    """Timed from the first request to the last answer, so that starting tasks is left out."""

    def __init__(self, load: Load, number: int) -> None:
        self._load, self._number = load, number
        self._start = self._end = 0.0
        self.answered = self.wrong = 0

    def frames(self, client: int) -> Iterator[Frame]:
        """At least one. Each differs from the last, so that a stale answer is a wrong one."""
        frames, turn = self._load.frames, client + self._number
        self._start = self._start or time.perf_counter()
        closing = self._start + self._load.seconds
        while True:
            yield frames[turn % len(frames)]
            turn += 1
            if self._end >= closing:
                return

    def check(self, frame: Frame, summary: NDArray[Any]) -> None:
        self.answered += 1
        self.wrong += summary.tobytes() != frame.answer
        self._end = time.perf_counter()

    def seconds_a_request(self) -> float:
        if self.wrong:
            raise ValueError(f"{self.wrong} of {self.answered} answers differ from NumPy's")
        return (self._end - self._start) / self.answered


async def run_clients(handlers: Sequence[Handler], score: Round) -> None:
    """A task for each handler."""
    loop = loops.current()

    async def client(index: int, handle: Handler) -> None:
        await loop.checkpoint()  # until all have started
        for frame in score.frames(index):
            score.check(frame, await handle(frame.array))

    await loop.run_all([partial(client, *each) for each in enumerate(handlers)])


def scored(load: Load, serve: Callable[[Round], Awaitable[None]]) -> Contender:
    """A contender for a count of 1, which gives the seconds of one request."""
    rounds = 0

    async def contender(count: int) -> float:
        nonlocal rounds
        rounds += 1
        await loops.current().sleep(0.001)  # on cuda, graphs are built while the device is idle
        try:
            await serve(score := Round(load, rounds))
        except ExceptionGroup as group:
            error: BaseException = group
            while isinstance(error, ExceptionGroup):  # a row has room for one cause
                error = error.exceptions[0]
            raise error from None
        return score.seconds_a_request()

    return contender
