"""Reports on disk. Every version of the JSON format must load in every later release."""

from __future__ import annotations

import csv
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from hsastream import LoadError
from hsastream.bench.result import Result, model_of
from hsastream.files import replacing

FORMAT, VERSION = "hsastream-report", 3

_NUMBER = (int, float, type(None))
_TEXT = (str, type(None))
_ROW_TYPES: dict[str, Any] = {
    "name": str,
    "params": dict,
    "rounds": list,
    "cache": _TEXT,
    "error": _TEXT,
    "pending": bool,
    "device": _TEXT,
    "driver": _TEXT,
    "compiler": _TEXT,
    "fingerprint": _TEXT,
    "stale": bool,
}
_ADDED_IN_VERSION_3 = {"fingerprint": None, "stale": False}
_REPORT_TYPES: dict[str, Any] = {
    "title": str,
    "device": dict,
    "versions": dict,
    "created": str,
    "stopped": _TEXT,
}
_CSV_COLUMNS = {
    "median_s": "median",
    "spread_s": "spread",
    "p99_s": "p99",
    "noise": "noise",
    "gb_per_second": "gb_per_second",
    "flop_per_second": "flop_per_second",
    "launches_per_second": "throughput",
    "registers": "registers",
    "spills": "spills",
    "note": "note",
    "device": "device",
    "driver": "driver",
    "compiler": "compiler",
}


def save_json(path: str | os.PathLike[str], report: Mapping[str, Any]) -> None:
    rows = [{f.name: getattr(row, f.name) for f in fields(Result)} for row in report["rows"]]
    with replacing(path) as file:
        document = {"format": FORMAT, "version": VERSION, **report, "rows": rows}
        json.dump(document, file, allow_nan=False)
        file.write("\n")


def _checked(record: Any, types: Mapping[str, Any]) -> dict[str, Any]:
    for key, kind in types.items():
        if not isinstance(record[key], kind):
            raise TypeError(f"{key} is {record[key]!r}")
    return {key: record[key] for key in types}


def _row(record: Any) -> Result:
    values = _checked(record, {f.name: _ROW_TYPES.get(f.name, _NUMBER) for f in fields(Result)})
    values["rounds"] = tuple(tuple(map(float, burst)) for burst in values["rounds"])
    row = Result(**values)
    if not all(0 <= sample < math.inf for sample in row.samples):
        raise ValueError(f"a sample of {row.name} is not a time")
    return row


def _rows_of_version_1(document: dict[str, Any]) -> list[Result]:
    """They ran on the report's device. If it stopped early, those short of their target go on."""
    device, rows = document["device"], []
    model = model_of(device["name"], device["arch"]) if {"name", "arch"} <= set(device) else None
    added = {"pending": False, "device": model, "driver": None, "compiler": None}
    for row in (_row(record | added | _ADDED_IN_VERSION_3) for record in document["rows"]):
        short = not row.samples or (row.noise_target is not None and not row.converged)
        rows.append(replace(row, pending=bool(document["stopped"] and short and not row.error)))
    return rows


def load_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise LoadError(f"cannot read the report: {error}") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(
            f"{path} is not JSON ({error}): only a report saved as .json loads"
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise LoadError(f'{path} is not a benchmark report: it lacks "format": "{FORMAT}"')
    if (version := document.get("version")) not in range(1, VERSION + 1):
        raise LoadError(
            f"{path} has format version {version!r}, and this release reads 1 to {VERSION}: "
            "upgrade hsastream"
        )
    try:
        report = _checked(document, _REPORT_TYPES)
        if version == 1:
            return report | {"rows": _rows_of_version_1(document)}
        added = _ADDED_IN_VERSION_3 if version == 2 else {}
        return report | {"rows": [_row(record | added) for record in document["rows"]]}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise LoadError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def _cell(value: object) -> object:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@"):
        return "'" + value
    return "" if isinstance(value, float) and math.isnan(value) else value


def save_csv(path: str | os.PathLike[str], rows: Sequence[Result]) -> None:
    axes = list(dict.fromkeys(axis for row in rows for axis in row.params))
    with replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, ["name", *axes, "samples", "low_s", "high_s", *_CSV_COLUMNS]))
        for row in rows:
            figures = (getattr(row, attribute) for attribute in _CSV_COLUMNS.values())
            cells = [
                row.name,
                *map(row.params.get, axes),
                len(row.samples),
                *row.interval,
                *figures,
            ]
            writer.writerow(map(_cell, cells))
