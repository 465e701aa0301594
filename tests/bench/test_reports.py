"""Benchmark reports: their statistics, files and comparison."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hsastream as hs
from hsastream import cli
from hsastream.bench import Report, Result

STORED = Path(__file__).with_name("reports") / "version-1.json"
HOSTILE = '=cmd("[bold]$\\é",\n<b>$)'


def row(median, name="k", wobble=0.01, **params):
    rounds = tuple((median * (1 + wobble * step / 5),) for step in range(-5, 6))
    return Result(name=name, params=params, rounds=rounds, bytes=1e3, registers=8, spills=0)


def test_the_interval_covers_the_true_median_though_rounds_drift():
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        rounds = 10 + random.normal(0, 1, (20, 1)) + random.normal(0, 0.1, (20, 8))
        low, high = Result(name="", rounds=tuple(map(tuple, rounds))).interval
        covered += low <= 10 <= high
        assert high - low < 3
    assert covered >= 0.94 * 400


def test_version_1_opens_whole(tmp_path):
    report = Report.load(STORED)
    assert (report[0].median, report[0].gb_per_second, report[1].error) == (
        2e-6,
        0.016,
        "CompileError: no",
    )
    report.save(tmp_path / "again.json")
    again, stored = (json.loads(path.read_bytes()) for path in (tmp_path / "again.json", STORED))
    added = {"device": "A processor (x86_64)", "driver": None, "compiler": None}
    added |= {"fingerprint": None, "stale": False}
    first, second = stored["rows"]  # the sweep timed out before the first had converged
    rows = [first | added | {"pending": True}, second | added | {"pending": False}]
    assert again == stored | {"version": 3, "rows": rows}


@pytest.mark.parametrize("version", [2, 3])
def test_later_versions_open_whole(tmp_path, version):
    path = STORED.with_name(f"version-{version}.json")
    Report.load(path).save(tmp_path / "again.json")
    again, stored = (json.loads(each.read_bytes()) for each in (tmp_path / "again.json", path))
    rows = [{"fingerprint": None, "stale": False} | each for each in stored["rows"]]
    assert again == stored | {"version": 3, "rows": rows}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_by_an_editor_loads(tmp_path, encoding):
    (tmp_path / "é r.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert Report.load(tmp_path / "é r.json") == Report.load(STORED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "", "not JSON"),
        ("hsastream-report", "other", "not a benchmark report"),
        ('"version": 1', '"version": 4', "upgrade"),
        ("2e-06", "NaN", "not a time"),
        (": 12", ': "12"', "registers"),
        ('"title"', '"name"', "title"),
    ],
)
def test_a_damaged_report_is_refused(tmp_path, old, new, message):
    (tmp_path / "r.json").write_text(STORED.read_text().replace(old, new, 1))
    with pytest.raises(hs.LoadError, match=message):
        Report.load(tmp_path / "r.json")


def test_a_failed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "r.json").write_text("old")
    with pytest.raises(TypeError):
        Report(rows=[row(1, bad=object())]).save(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("r.json", "old")]


@pytest.mark.parametrize("numeric", [True, False])
def test_users_text_stays_text(tmp_path, numeric):
    rows = [row(n * 1e-6, HOSTILE, size=n if numeric else f"s{n}", kind=HOSTILE) for n in (1, 20)]
    report = Report(HOSTILE, [*rows, Result(name=HOSTILE, error="[red]oops")])
    assert all(text in str(report) for text in ("[bold]", "[red]oops", "20.00 µs", "registers"))
    for suffix in ("csv", "svg", "png"):
        report.save(tmp_path / f"r.{suffix}")
    with (tmp_path / "r.csv").open(newline="", encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    assert (first["kind"], first["median_s"]) == ("'" + HOSTILE, "1e-06")
    assert "<b>" not in (tmp_path / "r.svg").read_text()
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("new", "verdict", "status"),
    [
        (row(1.2), "slower", 1),
        (row(0.8), "faster", 0),
        (row(1.02, wobble=0), None, 0),
        (row(1.2, wobble=0.5), None, 0),
        (Result(name="k", error="no"), "now fails", 1),
        (Result(name="k"), "not measured", 0),
    ],
)
def test_compare(tmp_path, capsys, new, verdict, status):
    paths = [str(tmp_path / name) for name in ("old.json", "new.json")]
    Report(rows=[row(1), row(2, "steady")]).save(paths[0])
    Report(rows=[row(2, "steady"), new]).save(paths[1])
    assert cli.main(["compare", *paths]) == status
    output = capsys.readouterr().out
    assert (verdict or "2 the same") in output
    assert "steady" not in output


def test_best_by_gives_the_fastest_row_for_each_value():
    def row(shape, block, *seconds):
        params = {"shape": shape, "block": block}
        return hs.bench.Result(name="k", params=params, rounds=tuple((s,) for s in seconds))

    rows = [row([1, 2], 64, 3.0), row([1, 2], 128, 2.0), row(4, 64, 5.0), row(4, 128), row(8, 64)]
    report = hs.bench.Report(rows=rows)
    assert report.best_by("shape") == {(1, 2): rows[1], 4: rows[2]}
    assert report.best_by("block") == {64: rows[0], 128: rows[1]}
    with pytest.raises(hs.ArgumentError, match=r"no axis 'n': its axes are \['shape', 'block'\]"):
        report.best_by("n")


def test_a_merge_keeps_only_the_later_stop_of_one_sweep():
    def stopped(*samples):
        rounds = tuple((each,) for each in samples)
        return Report(rows=[Result(name="k", rounds=rounds, pending=True)])

    first, later, apart = stopped(1.0), stopped(1.0, 2.0), stopped(3.0)
    assert Report.merge(stopped(), first, later, apart, first).rows == [later[0], apart[0]]


def test_reports_merge_and_rank_only_within_a_model(tmp_path, capsys):
    def on(device, median, n, **changes):
        return replace(row(median, n=n), device=device, **changes)

    waiting = [Result(name="k", params={"n": n}, pending=True) for n in (2, 3)]
    one = Report(
        "k", [on("A", 2, 1), *waiting], {"name": "A"}, {"numpy": "2.1"}, stopped="timed out"
    )
    two = Report("k", [on("A", 2, 1), on("A", 3, 2), on("B", 1, 1)], {}, {"numpy": "2.2"})
    paths = [str(tmp_path / f"{name}.json") for name in ("one", "two", "both", "later")]
    one.save(paths[0]), two.save(paths[1])
    assert cli.main(["merge", *paths[:2], "-o", paths[2], "-o", str(tmp_path / "both.svg")]) == 0
    assert "device" in capsys.readouterr().out
    both = Report.load(paths[2])
    assert both.rows == [one[0], waiting[1], two[1], two[2]]
    assert (both.device, both.versions, both.stopped) == ({}, {"numpy": "2.1, 2.2"}, "timed out")
    assert {model: part.best for model, part in both.by_device().items()} == {
        "A": one[0],
        "B": two[2],
    }
    for rank in (lambda: both.best, lambda: both.best_by("n")):
        with pytest.raises(hs.ArgumentError, match=r"different devices \(A, B\)"):
            rank()
    changes = hs.bench.compare(both, Report(rows=[on("B", 2, 1)]))
    assert [(each.old.device, each.verdict) for each in changes if each.new] == [("B", "slower")]
