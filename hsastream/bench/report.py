"""Rows of results, with where and when they were measured."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from rich.table import Table

from hsastream.bench import plots, storage, tables
from hsastream.bench.result import Result
from hsastream.device import Device
from hsastream.errors import ArgumentError


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for package in ("hsastream", "numpy", "trio"):
        for distribution in metadata.distributions(name=package):  # none in a bare checkout
            found.setdefault(package, distribution.version)
    return found


@dataclass
class Report:
    title: str = ""
    rows: list[Result] = field(default_factory=list)
    device: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    created: str = ""
    stopped: str | None = None  # why it is incomplete

    def describe(self, title: str, device: Device) -> None:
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

    @property
    def heading(self) -> str:
        where = f" on {self.device['name']}" if "name" in self.device else ""
        return self.title + where + (f" ({self.stopped})" if self.stopped else "")

    def __rich__(self) -> Table:
        return tables.results(self.heading, self.rows)

    def __str__(self) -> str:
        return tables.as_text(self.__rich__())

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """By its suffix: `.json` holds all and loads again, `.csv` has the table, and `.png` or
        `.svg` a plot. The file is replaced whole or not at all."""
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
        return cls(**storage.load_json(path))


def check_suffix(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".json", ".csv", ".png", ".svg"):
        raise ArgumentError(f"a report is saved as .json, .csv, .png or .svg, not as {path}")
    return suffix
