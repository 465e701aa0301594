"""Times on the host's clock, for what the device's cannot see: launchers and whole pipelines."""

from __future__ import annotations

import random
import time
from collections.abc import Awaitable, Callable, Mapping

from hsastream import Device
from hsastream.bench.origin import Origin
from hsastream.bench.report import Report
from hsastream.bench.result import Result

# Does the operation this many times. It may return the seconds that count, if not all of them do.
Contender = Callable[[int], Awaitable[float | None]]


async def race(
    device: Device, title: str, contenders: Mapping[str, Contender], *, count: int, rounds: int = 15
) -> Report:
    """Times async functions on the host's clock, and returns a `Report` of seconds an operation.

    Args:
      device: The device to name in the report.
      title: The report's title.
      contenders: By name, functions that take `count` and do their operation that many times. One
        may return the seconds that count, if not all of them do.
      count: The operations in one call.
      rounds: The calls of each, after one to warm up. Each round has a new order.
    """
    samples: dict[str, list[tuple[float, ...]]] = {name: [] for name in contenders}
    order, chance = list(contenders), random.Random(0)
    for _ in range(rounds + 1):
        chance.shuffle(order)
        for name in order:
            start = time.perf_counter()
            seconds = await contenders[name](count)
            elapsed = time.perf_counter() - start
            samples[name].append(((elapsed if seconds is None else seconds) / count,))
    stamp, report = (await Origin.of(device)).stamp, Report()
    report.rows += [stamp(Result(name=name, rounds=tuple(samples[name][1:]))) for name in samples]
    report.describe(title, device)
    return report
