"""What changed between two reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, final

from rich.table import Table

from hsastream.bench import tables
from hsastream.bench.report import Report
from hsastream.bench.result import Result, case_of, duration

THRESHOLD = 0.03

Verdict = Literal["same", "faster", "slower", "now fails", "now works", "added", "not measured"]


@final
@dataclass(frozen=True)
class Change:
    """How one case differs between two reports, as `compare` gives it.

    Attributes:
      old: Its `Result` in the old report, if it has one.
      new: Its `Result` in the new report, if it has one.
      verdict: ``"same"``, ``"faster"``, ``"slower"``, ``"now fails"``, ``"now works"``,
        ``"added"`` or ``"not measured"``.
    """

    old: Result | None
    new: Result | None
    verdict: Verdict

    @property
    def regression(self) -> bool:
        """Whether it got slower, or now fails."""
        return self.verdict in ("slower", "now fails")

    @property
    def ratio(self) -> float | None:
        """The new median over the old."""
        if self.old and self.new and self.old.median > 0 and self.new.samples:
            return self.new.median / self.old.median
        return None


def _keyed(report: Report, by_device: bool) -> dict[Hashable, Result]:
    """A configuration that is listed twice is matched in order."""
    seen = Counter[Hashable]()
    rows: dict[Hashable, Result] = {}
    for row in report:
        seen[key := (case_of(row), row.cache, by_device and row.device)] += 1
        rows[key, seen[key]] = row
    return rows


def _verdict(old: Result | None, new: Result | None, threshold: float) -> Verdict:
    if old is None:
        return "added"
    if new is None or not (new.error or (new.samples and not new.stale)):
        return "not measured"
    if new.error is not None:
        return "same" if old.error is not None else "now fails"
    if not old.samples:
        return "now works"
    if new.interval[0] > old.interval[1] and new.median > old.median * (1 + threshold):
        return "slower"
    if new.interval[1] < old.interval[0] and old.median > new.median * (1 + threshold):
        return "faster"
    return "same"


def compare(old: Report, new: Report, *, threshold: float = THRESHOLD) -> list[Change]:
    """A `Change` for each case of either report.

    If either has rows from several models of device, a row is compared only with its own model's.

    Args:
      old: The report to compare against.
      new: The later report.
      threshold: The fraction by which medians must differ to count. The confidence intervals must
        also be apart.
    """
    by_device = max(len(old.models), len(new.models)) > 1
    before, after = _keyed(old, by_device), _keyed(new, by_device)
    pairs = ((before.get(key), after.get(key)) for key in before | after)
    return [Change(*pair, _verdict(*pair, threshold)) for pair in pairs]


def table(changes: Sequence[Change]) -> Table:
    rows = [row for change in changes if (row := change.new or change.old)]
    several = len({row.device for row in rows}) > 1
    columns: dict[str, list[str]] = {
        "case": [row.label for row in rows],
        "device": [(row.device or "") * several for row in rows],
        "old": [duration(change.old.median) if change.old else "" for change in changes],
        "new": [duration(change.new.median) if change.new else "" for change in changes],
        "change": [f"{change.ratio - 1:+.1%}" if change.ratio else "" for change in changes],
        "verdict": [change.verdict for change in changes],
    }
    return tables.make("", columns, left=["case", "device", "verdict"])
