"""Rows of results, with where and when they were measured."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, final

from rich.table import Table

from hsastream import ArgumentError, Device, DeviceInfo
from hsastream.bench import plots, storage, tables
from hsastream.bench.result import Result, case_of


def _versions() -> dict[str, str]:
    from importlib import metadata  # slow to import, and `tune` does without

    found = {"python": platform.python_version(), "platform": platform.platform()}
    for package in ("hsastream", "numpy", "trio"):
        for distribution in metadata.distributions(name=package):  # none in a bare checkout
            found.setdefault(package, distribution.version)
    return found


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _listed(values: Iterable[str | None]) -> str:
    return ", ".join(dict.fromkeys(filter(None, values)))


def _outdates(row: Result, pending: Result) -> bool:
    if row.stale or row.cache != pending.cache or pending.device not in (row.device, None):
        return False
    count = len(pending.rounds)
    return not row.pending or (len(row.rounds) > count and row.rounds[:count] == pending.rounds)


@final
@dataclass
class Report:
    """Results that print as a table. It can be iterated and indexed, as its `rows` can.

    Attributes:
      title: What was measured.
      rows: A `Result` for each case.
      device: The ``backend``, ``name`` and ``arch`` of the device, if there was only one model.
      versions: Those of Python, the platform, hsastream, NumPy and trio.
      created: When it was made, in ISO 8601 form.
      stopped: Why it is incomplete, or None.
    """

    title: str = ""
    rows: list[Result] = field(default_factory=list)
    device: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    created: str = ""
    stopped: str | None = None

    def describe(self, title: str, device: Device | DeviceInfo | None) -> None:
        """Sets the title, and records the device, the versions and the time."""
        self.title, self.versions = title, _versions()
        facts = ("backend", "name", "arch") if device is not None else ()
        self.device = {fact: getattr(device, fact) for fact in facts}
        self.created = datetime.now(UTC).isoformat(timespec="seconds")

    def __iter__(self) -> Iterator[Result]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Result:
        return self.rows[index]

    @property
    def best(self) -> Result | None:
        """The fastest row that has samples, has not failed, and is not stale.

        Raises:
          ArgumentError: if the rows ran on several models of device: see `by_device`.
        """
        return min(self._ranked(), key=lambda row: row.median, default=None)

    @property
    def models(self) -> list[str | None]:
        """The `Result.device` of the rows that have samples, each once."""
        return list(dict.fromkeys(row.device for row in self if row.samples))

    def _ranked(self) -> list[Result]:
        if len(models := self.models) > 1:
            raise ArgumentError(
                f"the rows ran on different devices ({_listed(models)}), so they cannot be ranked "
                "together: take each of report.by_device()"
            )
        current = (row for row in self if row.samples and not row.stale)
        return [row for row in current if row.pending or row.error is None]

    def by_device(self) -> dict[str | None, Report]:
        """For each of its `models`, a report of the rows that ran there."""
        return {
            model: replace(self, rows=[row for row in self if row.device == model])
            for model in self.models
        }

    @classmethod
    def merge(cls, *reports: Report) -> Report:
        """One report with the rows of all these.

        A row that is in several of them comes once, and a pending one is left out if another report
        has finished its case, or gone on from it. Every other row is kept.
        """
        rivals: dict[str, list[Result]] = {}
        for report in reports:
            for row in report:
                rivals.setdefault(case_of(row), []).append(row)
        rows: list[Result] = []
        earlier: dict[str, list[Result]] = {}
        for report in reports:
            cases = [(case_of(row), row) for row in report]
            rows += [
                row
                for case, row in cases
                if row not in earlier.get(case, ())
                and not (row.pending and any(_outdates(each, row) for each in rivals[case]))
            ]
            for case, row in cases:
                earlier.setdefault(case, []).append(row)
        names = dict.fromkeys(name for report in reports for name in report.versions)
        alike = reports and all(report.device == reports[0].device for report in reports)
        stopped = _listed(report.stopped for report in reports)
        return cls(
            _listed(report.title for report in reports),
            rows,
            dict(reports[0].device) if alike else {},
            {name: _listed(report.versions.get(name) for report in reports) for name in names},
            max((report.created for report in reports), default=""),
            stopped if stopped and any(row.pending for row in rows) else None,
        )

    def best_by(self, axis: str) -> dict[Any, Result]:
        """For each value of an axis, the fastest of its rows that have samples.

        A value whose cases all failed is left out. One that is a list becomes a tuple.

        Raises:
          ArgumentError: if no row has that axis, or the rows ran on several models of device.
        """
        axes = list(dict.fromkeys(name for row in self for name in row.params))
        if axis not in axes:
            raise ArgumentError(f"the report has no axis {axis!r}: its axes are {axes}")
        best: dict[Any, Result] = {}
        for row in self._ranked():
            if axis in row.params:
                value = _hashable(row.params[axis])
                if value not in best or row.median < best[value].median:
                    best[value] = row
        return best

    @property
    def heading(self) -> str:
        """The title, with the device's name and any reason for stopping."""
        where = f" on {self.device['name']}" if "name" in self.device else ""
        return self.title + where + (f" ({self.stopped})" if self.stopped else "")

    def _shown(self) -> list[Result]:
        """With several models, the device is one more axis."""
        if len(self.models) < 2:
            return self.rows
        return [replace(row, params={**row.params, "device": row.device or ""}) for row in self]

    def __rich__(self) -> Table:
        return tables.results(self.heading, self._shown())

    def __str__(self) -> str:
        return tables.as_text(self.__rich__())

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file, which is replaced whole or not at all.

        Args:
          path: Its suffix chooses the form. ``.json`` holds all and loads again, ``.csv`` has the
            table, and ``.png`` or ``.svg`` a plot.

        Raises:
          ArgumentError: if it has another suffix.
        """
        suffix = check_suffix(path)
        if suffix == ".json":
            storage.save_json(path, vars(self))
        elif suffix == ".csv":
            storage.save_csv(path, self.rows)
        else:
            plots.save(path, self.heading, self._shown())

    plot = save

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Reads a ``.json`` report that this release or an earlier one saved.

        Raises:
          LoadError: if the file is no such report.
        """
        return cls(**storage.load_json(path))


def check_suffix(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".json", ".csv", ".png", ".svg"):
        raise ArgumentError(f"a report is saved as .json, .csv, .png or .svg, not as {path}")
    return suffix
