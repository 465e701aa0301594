"""One row of a report, and the statistics of its samples."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, final

import numpy as np

from hsastream.stable import without_addresses

_Z95 = 1.96
FEWEST_ROUNDS = 6  # with fewer, not even their extremes bound the median at 95%


def plain(value: object) -> Any:
    """A parameter as JSON holds it, so that a report is the same once saved and loaded."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple | list):
        return [plain(part) for part in value]
    if (
        value is None
        or isinstance(value, int | str)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    return getattr(value, "__name__", None) or without_addresses(str(value))


@final
@dataclass(frozen=True, kw_only=True)
class Result:
    """One row of a `Report`. Times are in seconds, and are NaN in a row without samples.

    Attributes:
      name: What was measured.
      params: The case's value on each axis.
      rounds: The samples, in the bursts that they were taken in.
      noise_target: The `noise` at which sampling was to stop.
      cache: ``"hot"`` or ``"cold"``.
      bytes: What one launch moves.
      flops: The floating-point operations of one launch.
      throughput: Launches a second, from `concurrency`.
      registers: Those of a work-item, where the binary or the driver tells.
      spills: The registers spilled, where the binary or the driver tells.
      error: Why the case failed, or None.
      pending: Whether its sweep stopped before it was finished. Resuming goes on with it.
      device: The model that it ran on: the name and, in brackets, the architecture.
      driver: The version of that device's driver.
      compiler: The version of its compiler.
      fingerprint: A hash of a sweep's case: its kernels, their arguments, `case` and `check`.
      stale: Whether it comes from a report that was resumed, and may be of other code than the
        rest. It is not ranked.
    """

    name: str
    params: Mapping[str, Any] = field(default_factory=dict)
    rounds: tuple[tuple[float, ...], ...] = ()
    noise_target: float | None = None
    cache: str | None = None
    bytes: float | None = None
    flops: float | None = None
    throughput: float | None = None
    registers: int | None = None
    spills: int | None = None
    error: str | None = None
    pending: bool = False
    device: str | None = None
    driver: str | None = None
    compiler: str | None = None
    fingerprint: str | None = None
    stale: bool = False

    @cached_property
    def samples(self) -> tuple[float, ...]:
        """Every sample, in the order taken."""
        return tuple(sample for burst in self.rounds for sample in burst)

    def percentile(self, rank: float) -> float:
        """The time below which `rank` percent of the samples lie."""
        return float(np.percentile(self.samples, rank)) if self.samples else math.nan

    @cached_property
    def median(self) -> float:
        """The median sample."""
        return self.percentile(50)

    @property
    def p50(self) -> float:
        """The same as `median`."""
        return self.median

    @property
    def p99(self) -> float:
        """The 99th percentile."""
        return self.percentile(99)

    @property
    def spread(self) -> float:
        """The interquartile range."""
        return self.percentile(75) - self.percentile(25)

    @cached_property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval for the median, which assumes no distribution.

        It comes from the rounds' medians, since samples taken together share their luck.
        """
        medians = sorted(statistics.median(burst) for burst in self.rounds if burst)
        if len(medians) < FEWEST_ROUNDS:
            return self.percentile(0), self.percentile(100)
        outside = max(int((len(medians) - _Z95 * math.sqrt(len(medians)) - 1) / 2), 0)
        return min(medians[outside], self.median), max(medians[-1 - outside], self.median)

    @property
    def noise(self) -> float:
        """How far the interval reaches from the median, as a fraction of it."""
        low, high = self.interval
        return max(high - self.median, self.median - low) / self.median if self.median else 0.0

    @property
    def converged(self) -> bool:
        """False if the time ran out before the noise came down to its target."""
        target = math.inf if self.noise_target is None else self.noise_target
        return len(self.rounds) >= FEWEST_ROUNDS and self.noise <= target

    @property
    def gb_per_second(self) -> float | None:
        """`bytes` over the median, in units of 10⁹, or None if it was not given."""
        return self.bytes / self.median / 1e9 if self.bytes and self.median > 0 else None

    @property
    def flop_per_second(self) -> float | None:
        """`flops` over the median, or None if it was not given."""
        return self.flops / self.median if self.flops and self.median > 0 else None

    @property
    def label(self) -> str:
        """The name, followed by the parameters."""
        return " ".join([self.name, *(f"{key}={value}" for key, value in self.params.items())])

    @property
    def note(self) -> str:
        """The error, or a warning about the measurement, or else an empty string."""
        if self.stale:
            return f"stale: {self.error or 'from an earlier run'}"
        if self.error is not None or not self.samples:
            return self.error or "not measured"
        if self.pending:
            return "unfinished"
        missed = self.noise_target is not None and not self.converged
        return f"missed the noise target of {self.noise_target:.1%}" if missed else ""

    def __str__(self) -> str:
        if not self.samples:
            return f"{self.label}: {self.note}"
        parts = [f"{self.label}: {duration(self.median)} ± {self.noise:.1%}"]
        parts += [f"{self.gb_per_second:,.1f} GB/s"] if self.gb_per_second else []
        parts += [f"{self.flop_per_second / 1e9:,.1f} GFLOP/s"] if self.flop_per_second else []
        return ", ".join([*parts, f"{len(self.samples)} samples", *filter(None, [self.note])])

    __repr__ = __str__


def case_of(row: Result) -> str:
    """The same for each measurement of one case."""
    return json.dumps([row.name, row.params], sort_keys=True)


def model_of(name: str, arch: str) -> str:
    return f"{name} ({arch})"


def time_unit(seconds: float) -> tuple[float, str]:
    units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")]
    return next((unit for unit in units if seconds >= unit[0]), (1e-9, "ns"))


def duration(seconds: float) -> str:
    scale, unit = time_unit(seconds)
    return (
        ""
        if math.isnan(seconds)
        else f"{seconds / scale:.{2 if seconds < 100 * scale else 1}f} {unit}"
    )
