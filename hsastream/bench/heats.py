"""Races against other launchers, in which a peer that fails is a row with its error."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from numpy.typing import NDArray

from hsastream import Device
from hsastream.bench.racing import Contender, race
from hsastream.bench.report import Report

Action = Callable[[], object]


class Peer(Protocol):
    """Another launcher, with the kernels of `workload` on one stream.

    All methods but `wait` prepare what they can, and return the part that is to be timed.
    """

    name: str
    method: str  # its version, and how it is called
    upload_ways: tuple[str, ...]

    def wait(self) -> object:
        """Blocks until the stream is idle."""

    def spin(self, ticks: int) -> Action:
        """Queues one kernel."""

    def chain(self, length: int, ticks: int) -> Callable[[int], object]:
        """Queues the kernels of the step that it is given."""

    def graph(self, length: int, ticks: int) -> Action:
        """Queues step 0 of that chain, as a graph."""

    def upload(self, array: NDArray[Any], way: str) -> Action:
        """Returns when the bytes have arrived."""

    def download(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        """Gives a new array, from a copy of this one on the device."""


class Attempt:
    """A peer's contender. It is made in the round that warms up, and stops at its first error."""

    def __init__(self, make: Callable[..., Contender], *args: object) -> None:
        self._make, self._args = make, args
        self._contender: Contender | None = None
        self.error: str | None = None

    async def __call__(self, count: int) -> float | None:
        if self.error is None:
            try:
                self._contender = self._contender or self._make(*self._args)
                return await self._contender(count)
            except Exception as error:
                self.error = f"{type(error).__name__}: {error}"
        return None


def repeating(action: Action, wait: Action | None = None, *, each: bool = True) -> Contender:
    """A blocking peer's loop, which waits after each action or else after the last."""

    async def contender(count: int) -> None:
        for _ in range(count):
            action()
            if wait and each:
                wait()
        if wait and not each:
            wait()

    return contender


def divided(contender: Contender, parts: int) -> Contender:
    """Counts the time of one of the equal parts of each operation."""

    async def part(count: int) -> float:
        start = time.perf_counter()
        await contender(count)
        return (time.perf_counter() - start) / parts

    return part


@dataclass(frozen=True)
class Heat:
    """One race: the arguments of `race`, and a limit on the rounds of a slow one."""

    title: str
    contenders: Mapping[str, Contender]
    count: int
    most_rounds: int | None = None

    async def run(self, device: Device, rounds: int) -> Report:
        rounds = min(rounds, self.most_rounds or rounds)
        report = await race(device, self.title, self.contenders, count=self.count, rounds=rounds)
        for index, contender in enumerate(self.contenders.values()):
            if isinstance(contender, Attempt) and contender.error is not None:
                report.rows[index] = replace(report[index], rounds=(), error=contender.error)
        return report


def with_ratios(report: Report) -> str:
    first = report[0].median
    ratios = [f"{row.median / first:.2f}" if row.samples and first > 0 else "-" for row in report]
    against = f"Against the first: {', '.join(ratios)}\n" if len(report) > 1 else ""
    return f"{report}\n{against}"
