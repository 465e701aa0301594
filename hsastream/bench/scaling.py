"""Throughput and latency against the number of streams and of launches in flight."""

from __future__ import annotations

import inspect
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hsastream import ArgumentError, Device, Future
from hsastream.bench.origin import Origin
from hsastream.bench.report import Report
from hsastream.bench.sampling import LEAST_ROUNDS, Target, blank_result
from hsastream.runtime import loops

_MOST_SAMPLES = 10_000


async def _drive(device: Device, target: Target, depth: int, end: float, seen: list[float]) -> None:
    pending: deque[tuple[float, Future]] = deque()
    async with device.open_stream() as stream:
        while True:
            while len(pending) < depth and ((now := time.perf_counter()) < end or not seen):
                pending.append((now, await stream.launch(target)))
            if not pending:
                return
            start, future = pending.popleft()
            await future
            seen.append(time.perf_counter() - start)


async def _run(
    device: Device, targets: list[Target], depth: int, seconds: float
) -> tuple[list[float], float]:
    latencies: list[float] = []
    start = time.perf_counter()
    end = start + seconds
    drivers = (partial(_drive, device, target, depth, end, latencies) for target in targets)
    await loops.current().run_all(drivers)
    return latencies, len(latencies) / (time.perf_counter() - start)


async def concurrency(
    device: Device,
    make: Target | Callable[[], Any],
    *,
    streams: Iterable[int] = (1, 2, 4, 8),
    in_flight: Iterable[int] = (1, 4, 16),
    duration: float = 0.25,
) -> Report:
    """A `Report` of throughput and latency, by the number of streams and of launches in flight.

    Latency is the host's, from `Stream.launch` until the wait for its future returns.

    Args:
      device: The device that it runs on.
      make: A plain or async function that returns a `Bound`, an `External` or a `Graph` for one
        stream. Give each its own outputs, or they will run in turn.
      streams: The numbers of streams to try.
      in_flight: The numbers of launches for each stream to keep in flight.
      duration: Seconds for each row.

    Raises:
      ArgumentError: if a count is not a positive integer.
    """
    counts, depths = list(streams), list(in_flight)
    if not (counts and depths and all(isinstance(n, int) and n > 0 for n in counts + depths)):
        raise ArgumentError(f"expected lists of positive counts, not {counts} and {depths}")
    targets = []
    for _ in range(max(counts)):
        made = make() if callable(make) else make
        targets.append(await made if inspect.isawaitable(made) else made)
    blank, report = (await Origin.of(device)).stamp(blank_result(targets[0])), Report()
    report.describe(f"{blank.name}: latency and throughput", device)
    await _run(device, targets, 1, duration / 5)
    for count, depth in itertools.product(counts, depths):
        latencies, throughput = await _run(device, targets[:count], depth, duration)
        kept = latencies[:: -(-len(latencies) // _MOST_SAMPLES)]
        rounds = tuple(
            tuple(part.tolist()) for part in np.array_split(kept, LEAST_ROUNDS) if len(part)
        )
        params = {"streams": count, "in_flight": depth}
        report.rows.append(replace(blank, params=params, rounds=rounds, throughput=throughput))
    return report
