"""Reports as tables. Every cell is `Text`, so that no name or error is read as markup."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hsastream.bench.result import Result, duration

_LONGEST_NOTE = 160


def _figure(value: float | None, digits: int = 0, scale: float = 1) -> str:
    return "" if value is None else f"{value / scale:,.{digits}f}"


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "median": lambda row: duration(row.median),
    "noise": lambda row: f"±{row.noise:.1%}" if row.samples else "",
    "p99": lambda row: duration(row.p99) if row.throughput else "",
    "launches/s": lambda row: _figure(row.throughput),
    "GB/s": lambda row: _figure(row.gb_per_second, 1),
    "GFLOP/s": lambda row: _figure(row.flop_per_second, 1, 1e9),
    "registers": lambda row: _figure(row.registers),
    "spills": lambda row: _figure(row.spills),
}


def make(title: str, columns: Mapping[str, Sequence[str]], left: Sequence[str]) -> Table:
    """Leaves out the columns that are empty."""
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    table = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    for name in shown:
        if name in left:
            table.add_column(Text(name), overflow="fold")
        else:
            table.add_column(Text(name), justify="right", no_wrap=True)
    for cells in zip(*shown.values(), strict=True):
        table.add_row(*map(Text, cells))
    table.min_width = len(title)
    return table


def brief(note: str) -> str:
    """A compiler's log is long, and its first error is what matters. The report keeps it all."""
    lines = note.splitlines() or [""]
    line = next((line for line in lines if "error" in line), " ".join(lines))
    return textwrap.shorten(line, _LONGEST_NOTE, placeholder=" ...")


def results(title: str, rows: Sequence[Result]) -> Table:
    axes = dict.fromkeys(axis for row in rows for axis in row.params)
    several = len({row.name for row in rows}) > 1 or not axes
    columns = {"name": [row.name * several for row in rows]}
    # The space keeps an axis apart from a column of ours with the same name.
    columns |= {f" {axis}": [str(row.params.get(axis, "")) for row in rows] for axis in axes}
    columns |= {name: list(map(cell, rows)) for name, cell in _COLUMNS.items()}
    columns["note"] = [brief(row.note) for row in rows]
    return make(title, columns, left=["name", "note"])


def as_text(table: Table) -> str:
    console = Console(
        file=(text := io.StringIO()), width=10_000, color_system=None, force_jupyter=False
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
