"""Rows of results, with where and when they were measured."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, final

from rich.table import Table

from hsastream import ArgumentError, Device
from hsastream.bench import plots, storage, tables
from hsastream.bench.result import Result


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for package in ("hsastream", "numpy", "trio"):
        for distribution in metadata.distributions(name=package):  # none in a bare checkout
            found.setdefault(package, distribution.version)
    return found


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


@final
@dataclass
class Report:
    """Results that print as a table. It can be iterated and indexed, as its `rows` can.

    Attributes:
      title: What was measured.
      rows: A `Result` for each case.
      device: The ``backend``, ``name`` and ``arch`` of the device.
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

    def describe(self, title: str, device: Device) -> None:
        """Sets the title, and records the device, the versions and the time."""
        self.title, self.versions = title, _versions()
        self.device = {"backend": device.backend, "name": device.name, "arch": device.arch}
        self.created = datetime.now(UTC).isoformat(timespec="seconds")

    def __iter__(self) -> Iterator[Result]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Result:
        return self.rows[index]

    @property
    def best(self) -> Result | None:
        """The fastest row that has samples."""
        return min((row for row in self if row.samples), key=lambda row: row.median, default=None)

    def best_by(self, axis: str) -> dict[Any, Result]:
        """For each value of an axis, the fastest of its rows that have samples.

        A value whose cases all failed is left out. One that is a list becomes a tuple.

        Raises:
          ArgumentError: if no row has that axis.
        """
        axes = list(dict.fromkeys(name for row in self for name in row.params))
        if axis not in axes:
            raise ArgumentError(f"the report has no axis {axis!r}: its axes are {axes}")
        best: dict[Any, Result] = {}
        for row in self:
            if row.samples and axis in row.params:
                value = _hashable(row.params[axis])
                if value not in best or row.median < best[value].median:
                    best[value] = row
        return best

    @property
    def heading(self) -> str:
        """The title, with the device's name and any reason for stopping."""
        where = f" on {self.device['name']}" if "name" in self.device else ""
        return self.title + where + (f" ({self.stopped})" if self.stopped else "")

    def __rich__(self) -> Table:
        return tables.results(self.heading, self.rows)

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
            plots.save(path, self.heading, self.rows)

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
