"""Sweeps that leave combinations out, stop, and go on; and what their rows record."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import hsastream as hs
from hsastream.bench import Report, sampling
from tests.kit import ONE, ROOT

QUICK = {"warmup": 0, "max_time": 0}


async def test_where_leaves_rows_out_and_each_row_tells_its_origin(kit):
    bound, axes = kit["nothing"].bind(**ONE), {"a": range(200), "b": range(200)}
    options = {"axes": axes, "where": lambda a, b: a * b == 3, **QUICK}
    report = await hs.bench.sweep(kit.device, lambda: bound, **options)
    assert [row.params for row in report] == [{"a": 1, "b": 3}, {"a": 3, "b": 1}]
    for row in [*report, await hs.bench.measure(kit.device, bound, **QUICK)]:
        assert row.device == f"{kit.device.name} ({kit.device.arch})"
        assert any(map(str.isdigit, row.driver)) and "unavailable" not in row.driver
        assert row.compiler and not row.pending


@pytest.mark.parametrize(
    "source",
    [
        "__device__ int kept[2];\n__device__ int* place() { return kept; }",
        "static __device__ int kept[2];\n__device__ int* place() { return kept; }",
        "__device__ int* place() { static int kept[2]; return kept; }",
    ],
    ids=["global", "static", "local"],
)
async def test_no_case_passes_on_what_another_left_in_a_variable(device, source):
    source += """
    extern "C" __global__ void stage(int n) { if (threadIdx.x < n) place()[threadIdx.x] = 2; }
    extern "C" __global__ void fetch(int* out) { out[threadIdx.x] = place()[threadIdx.x]; }"""
    module, out = await device.compile(source), device.zeros(2, np.int32)
    fetch = module["fetch"].bind(out, grid=1, block=2)

    def case(count):
        return device.graph([module["stage"].bind(count, grid=1, block=2), fetch])

    options = {"axes": {"count": [2, 1]}, "check": lambda y: y == 2, **QUICK}
    report = await hs.bench.sweep(device, case, **options)
    assert [row.error for row in report] == [None, "AssertionError: the check failed"]
    await device.open_stream().run(fetch)
    assert not (await out.download()).any()


async def test_a_resumed_sweep_repeats_no_finished_row(kit, tmp_path, monkeypatch):
    take_round, checked = sampling.Sampler.take_round, []

    def check(n):
        checked.append(n)

    def case(n):
        return kit["nothing"].bind(grid=1, block=n)

    async def stopping(self):
        if self.result.params["n"] == 2 and len(self.result.rounds) == 3:
            raise KeyboardInterrupt
        await take_round(self)
        self.done |= self.result.params["n"] == 1

    options = {"axes": {"n": [1, 2, 4096]}, "warmup": 0, "noise": 1e9, "max_time": 60}
    options["check"] = check
    with monkeypatch.context() as patch:
        patch.setattr(sampling.Sampler, "take_round", stopping)
        first = await hs.bench.sweep(kit.device, case, **options)
    assert [row.pending for row in first] == [False, True, False]
    first.rows.append(other := replace(first[0], params={"n": 7}))
    first.save(path := tmp_path / "r.json")
    checked.clear()
    options["axes"]["n"].append(3)
    second = await hs.bench.sweep(kit.device, case, resume=path, **options)
    assert (checked, second.stopped) == ([2, 3], None)
    assert [second[0], second[2], second[4]] == [first[0], first[2], replace(other, stale=True)]
    assert (second[1].rounds[:3], len(second[1].rounds)) == (first[1].rounds, 10)
    rows = second.rows.copy()
    await hs.bench.sweep(kit.device, case, resume=second, into=second, **options)
    assert (checked, second.rows) == ([2, 3], rows)
    for changes, message in [({"cache": "cold"}, "cache='hot'"), ({"name": "k"}, "no case of")]:
        with pytest.raises(hs.ArgumentError, match=message):
            await hs.bench.sweep(kit.device, case, resume=path, **options | changes)


async def test_no_row_of_other_code_passes_for_a_current_one(device):
    out, report = device.zeros(1, np.int32), None
    given = {"body": "*out = n;", "n": 1, "wait": False}

    async def case():
        if given["wait"]:
            raise KeyboardInterrupt
        source = f"__global__ void put(int* out, int n) {{ {given['body']} }}"
        return (await device.compile(source))["put"].bind(out, given["n"], **ONE)

    async def resume(check=lambda got: got == 1, **changes):
        nonlocal report
        given.update(changes)
        report = await hs.bench.sweep(device, case, axes={}, check=check, resume=report, **QUICK)
        return report[0]

    first = await resume()
    assert await resume() == first == report.best
    assert (await resume(wait=True), report.best) == (replace(first, stale=True), None)
    assert await resume(wait=False) == first
    slip = await resume(body="not C++")
    assert (slip.rounds, slip.note[:19], report.best) == (first.rounds, "stale: CompileError", None)
    assert (await resume(body="*out = n;")).rounds[:1] == first.rounds and report.best
    assert "check failed" in (await resume(body="*out = 2 * n - 4;")).error
    assert (await resume(body="*out = n;")).error is None
    assert "check failed" in (await resume(n=2)).error
    assert (await resume(check=lambda got: got == 2)).error is None
    report.rows = [replace(first, fingerprint=None, rounds=((99.0,),))]  # as of version 2
    assert (await resume(n=1)).median < 99


def bench(*arguments, **options):
    command = [sys.executable, "-m", "hsastream", "bench", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, **options)


SWEEP = """
from tests.kit import ONE, SOURCE
settings = {"warmup": 0, "max_time": 0}
axes = {"name": ["nothing", "trap", "gate"], "n": [1, 2]}
def where(name, n): return name == "nothing" or (name, n) == ("trap", 1)
async def case(device, name): return (await device.compile(SOURCE))[name].bind(**ONE)
"""


def test_a_case_that_loses_the_device_leaves_the_rest_to_resume(fake_driver, tmp_path):
    (sweep := tmp_path / "sweep.py").write_text(SWEEP)
    with bench(sweep, "--device=cuda", "-o", path := tmp_path / "r.json") as process:
        process.communicate()
    report = Report.load(path)
    assert (report.stopped, [row.pending for row in report]) == ("device lost", [True, True, False])
    with bench(sweep, "--device=cuda", "--resume", path) as process:
        process.communicate()
    report = Report.load(path)
    assert (report.stopped, process.returncode) == (None, 1)
    assert [(bool(row.samples), row.error is None) for row in report] == [
        *[(True, True), (True, True), (False, False)]
    ]


def test_a_terminated_sweep_is_saved(tmp_path):
    endless = """
import trio
axes = {"name": ["nothing"], "n": [1]}
async def check():
    print("running", flush=True)
    await trio.sleep_forever()
"""
    (sweep := tmp_path / "sweep.py").write_text(SWEEP + endless)
    with bench(sweep, "--device=cpu", "-o", tmp_path / "r.json") as process:
        assert process.stdout.readline() == b"running\n"
        process.terminate()
        assert b"(cancelled)" in process.communicate()[0]
    assert process.returncode == 128 + signal.SIGTERM
    assert Report.load(tmp_path / "r.json")[0].pending


@pytest.mark.parametrize("output", ["ascii", "closed"])
def test_a_report_is_saved_whatever_becomes_of_the_table(tmp_path, output):
    (sweep := tmp_path / "sweep.py").write_text(SWEEP + 'axes["name"] = ["nothing"]')
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    with bench(sweep, "--device=cpu", "-o", tmp_path / "r.json", env=env) as process:
        if output == "closed":
            process.stdout.close()
        else:
            assert b"median" in process.communicate()[0]
    assert len(Report.load(tmp_path / "r.json")) == 2
