"""Reports as pictures: lines against the first numeric axis, or else bars."""

from __future__ import annotations

import io
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hsastream import ArgumentError, Error
from hsastream.bench.result import Result, time_unit
from hsastream.files import replacing


def _numeric_axis(rows: Sequence[Result]) -> str | None:
    for axis in rows[0].params:
        values = [row.params.get(axis) for row in rows]
        if all(type(value) in (int, float) for value in values) and len(set(values)) > 1:
            return axis
    return None


def _series(rows: Sequence[Result], axis: str) -> dict[str, list[Result]]:
    series = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.params[axis]):
        others = [f"{key}={value}" for key, value in row.params.items() if key != axis]
        series[", ".join(others) or row.name].append(row)
    return series


def _errors(rows: Sequence[Result], scale: float) -> list[list[float]]:
    return [[abs(row.interval[side] - row.median) / scale for row in rows] for side in (0, 1)]


def _lines(
    panel: Any,
    rows: Sequence[Result],
    axis: str,
    value: Callable[[Result], float],
    scale: float | None,
) -> None:
    """With a `scale`, the values are medians in that unit, and get their intervals."""
    for label, members in _series(rows, axis).items():
        xs, errors = [row.params[axis] for row in members], scale and _errors(members, scale)
        panel.errorbar(xs, list(map(value, members)), errors, marker="o", capsize=3, label=label)
    ticks, values = sorted({row.params[axis] for row in rows}), list(map(value, rows))
    if ticks[0] > 0 and ticks[-1] >= 8 * ticks[0]:
        panel.set_xscale("log", base=2)
    if len(ticks) <= 10:
        panel.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    if max(values) > 30 * min(values) > 0:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:,g}")
    else:
        panel.set_ylim(0, 1.1 * max(values))
    panel.set_xlabel(axis)
    panel.grid(alpha=0.3)


def _draw(figure: Any, rows: Sequence[Result]) -> None:
    scale, unit = time_unit(min(row.median for row in rows))
    if (axis := _numeric_axis(rows)) is None:
        figure.set_size_inches(8, min(1.5 + 0.35 * len(rows), 100))
        panel, places = figure.subplots(), range(len(rows))
        panel.barh(
            places, [row.median / scale for row in rows], xerr=_errors(rows, scale), capsize=3
        )
        panel.set_yticks(places, [row.label for row in rows])
        panel.invert_yaxis()
        panel.set_xlabel(f"median ({unit}), with 95% interval")
        return
    measures: dict[str, Callable[[Result], Any]] = {
        f"median ({unit}), with 95% interval": lambda row: row.median / scale,
        f"p99 ({unit})": lambda row: row.throughput and row.p99 / scale,
        "launches a second": lambda row: row.throughput,
        "GB/s": lambda row: row.gb_per_second,
        "GFLOP/s": lambda row: row.flop_per_second and row.flop_per_second / 1e9,
    }
    shown = {label: value for label, value in measures.items() if all(map(value, rows))}
    figure.set_size_inches(1.5 + 4.8 * len(shown), 4.2)
    panels = figure.subplots(1, len(shown), squeeze=False)[0]
    for panel, (label, value) in zip(panels, shown.items(), strict=True):
        _lines(panel, rows, axis, value, scale if label.startswith("median") else None)
        panel.set_ylabel(label)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")


def save(path: str | os.PathLike[str], title: str, rows: Sequence[Result]) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise Error('plots need matplotlib: pip install matplotlib, or the extra "plot"') from None
    if not (measured := [row for row in rows if row.median > 0 and not row.stale]):
        raise ArgumentError("the report has no measured row to plot")
    with matplotlib.rc_context({"text.parse_math": False}):
        figure, picture = Figure(layout="constrained"), io.BytesIO()
        figure.suptitle(title)
        _draw(figure, measured)
        figure.savefig(picture, format=Path(path).suffix[1:].lower(), dpi=110)
    with replacing(path) as file:
        file.buffer.write(picture.getvalue())
