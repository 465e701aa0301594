"""The harness on each backend. Nothing here depends on how long a launch takes."""

import asyncio
import os
import pty
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream import cli
from hsastream.bench import sampling, workload
from hsastream.bench.chain import Chain
from hsastream.bench.heats import Attempt, Heat, repeating
from tests import loops
from tests.kit import ONE, ROOT
from tests.optional import needs

QUICK = {"warmup": 0, "max_time": 0}


@pytest.mark.parametrize("cache", ["hot", "cold"])
async def test_measure_stops_at_its_noise_target(kit, cache, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_TO_FLUSH", 1 << 16)
    bound = kit["add"].bind(await kit.ints(64), 1, 64, grid=1, block=64)
    options = {"cache": cache, "warmup": 0, "noise": 1e9, "max_time": 60, "bytes": 512, "flops": 64}
    for target in (bound, kit.device.graph([bound] * 3)):
        result = await hs.bench.measure(kit.device, target, **options)
        assert (result.converged, len(result.rounds), result.name) == (True, 10, "add")
        assert 0 < result.interval[0] <= result.median <= result.interval[1]
        assert result.gb_per_second == pytest.approx(512e-9 / result.median)
        assert result.flop_per_second == pytest.approx(64 / result.median)


async def test_measure_says_when_it_ran_out_of_time(kit):
    result = await hs.bench.measure(kit.device, kit["nothing"].bind(**ONE), **QUICK)
    assert result.samples
    assert not result.converged
    assert "missed the noise target" in str(result)
    for bad in ({"cache": "warm"}, {"noise": -1}, {"bytes": "many"}):
        with pytest.raises(hs.ArgumentError):
            await hs.bench.measure(kit.device, kit["nothing"].bind(**ONE), **bad)
    with pytest.raises(hs.ArgumentError, match="bind"):
        await hs.bench.measure(kit.device, kit["nothing"])


async def test_a_sweep_checks_poisoned_outputs_and_keeps_failures_as_rows(kit):
    out = await kit.device.upload(np.full(8, 5, np.int32))  # right already, were it not poisoned

    async def case(device, written, value):
        if value == "broken":
            await device.compile("not C++")
        return hs.bench.Case(kit["store"].bind(out, value, written, grid=1, block=8), poison=True)

    axes = {"written": [8, 7], "value": [5, "broken"]}
    report = await hs.bench.sweep(kit.device, case, axes=axes, check=lambda got: got == 5, **QUICK)
    assert [(row.error or "").partition(":")[0] for row in report] == [
        *("", "CompileError", "AssertionError", "CompileError")
    ]
    assert (report.best.params, report.stopped) == ({"written": 8, "value": 5}, None)
    assert [bool(row.samples) for row in report] == [True, False, False, False]


GATHER = """extern "C" __global__ void gather(int* index, int* from, int* total, int count) {
    for (int i = 0; i < count; i++) total[i] += from[index[i]];
}"""


async def test_a_sweep_gives_each_case_the_users_data_and_leaves_it_as_it_was(device):
    """No pointer is const, one holds indices, and one is updated in place."""
    gather = (await device.compile(GATHER))["gather"]
    given = [[2, 0, 1], [10, 20, 30], [1, 2, 3]]
    buffers = [await device.upload(np.array(each, np.int32)) for each in given]

    def check(*arrays):
        return [array.tolist() for array in arrays] == [*given[:2], [31, 12, 23]]

    def case(count):
        return gather.bind(*buffers, count, **ONE)

    report = await hs.bench.sweep(device, case, axes={"count": [3, 2, 3]}, check=check, **QUICK)
    assert [row.error for row in report] == [None, "AssertionError: the check failed", None]
    assert [(await buffer.download()).tolist() for buffer in buffers] == given


async def test_what_fills_a_graphs_placeholder_is_checked_and_put_back(kit):
    out = await kit.device.upload(np.int32([7]))
    graph = kit.device.graph([kit["store"].bind(hs.placeholder("out"), 5, 1, **ONE)])
    options = {"axes": {}, "check": lambda got: got == 5, **QUICK}
    report = await hs.bench.sweep(kit.device, lambda: graph.bind(out=out), **options)
    assert (report[0].error, await out.download()) == (None, [7])
    assert "placeholders" in (await hs.bench.sweep(kit.device, lambda: graph, **options))[0].error


@loops.each
@pytest.mark.parametrize("poison", [False, True])
async def test_a_cancelled_sweep_puts_back_what_it_wrote(kit, poison):
    out = await kit.device.upload(np.arange(8, dtype=np.int32))
    case = hs.bench.Case(kit["store"].bind(out, 5, 8, grid=1, block=8), poison=poison)
    async with loops.cancel_scope() as scope:
        await hs.bench.sweep(kit.device, lambda: case, axes={}, check=lambda _: scope.cancel())
    assert scope.cancelled_caught
    assert (await out.download()).tolist() == list(range(8))


async def test_copies_fills_and_external_calls_are_timed_as_kernels_are(kit):
    device, calls = kit.device, []
    source, out = await kit.device.upload(np.full(8, 5, np.int32)), await kit.ints(8)

    def library(native):
        calls.append(native)

    store = kit["store"].bind(out, 5, 8, grid=1, block=8)
    external = device.external(library, writes=[out])
    copy, fill = device.bind_copy(out, source), device.bind_fill(out, 5)
    targets = {"store": store, "copy": copy, "fill": fill, "library": external}
    targets["fill+library+copy+store"] = device.graph([fill, external, copy, store])
    for name, target in targets.items():
        result = await hs.bench.measure(device, target, **QUICK)
        assert (result.name, result.median >= 0) == (name, True)
    assert calls
    await device.open_stream().fill(out, 0)
    options = {"axes": {"by": targets}, "check": lambda got: got == 5, **QUICK}
    report = await hs.bench.sweep(device, lambda by: targets[by], **options)
    assert list(report.best_by("by")) == [name for name in targets if name != "library"]
    assert report[3].error == "AssertionError: the check failed"  # it writes nothing


async def test_a_torch_baseline_stands_beside_a_kernel(backend):
    torch = needs("torch")
    name, place = (backend, "cuda") if torch.cuda.is_available() else ("cpu", "cpu")
    given = [[2, 0, 1], [10, 20, 30], [1, 2, 3]]
    index, source, total = (torch.tensor(each, dtype=torch.int32, device=place) for each in given)

    async def case(device, by):
        if by == "torch":
            reads = [index, source]
            return device.external(lambda _: total.add_(source[index]), reads=reads, writes=[total])
        gather = (await device.compile(GATHER))["gather"]
        return hs.bench.Case(gather.bind(index, source, total, 3, **ONE), outputs=[total])

    async with hs.open_device(name) as device:
        options = {"axes": {"by": ["torch", "kernel"]}, "check": lambda got: got == [31, 12, 23]}
        report = await hs.bench.sweep(device, case, **options, **QUICK)
    assert [(row.error, row.median > 0) for row in report] == [(None, True)] * 2
    assert [each.tolist() for each in (index, source, total)] == given


async def test_cases_are_built_together_and_timed_in_changing_order(kit, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    order, everyone, take_round = [], kit.device.signal(3), sampling.Sampler.take_round

    async def case(number):
        everyone.add(-1)
        await everyone.wait(eq=0)
        return kit["nothing"].bind(**ONE)

    async def recorded(self):
        order.append(self.result.params["number"])
        await take_round(self)

    monkeypatch.setattr(sampling.Sampler, "take_round", recorded)
    await hs.bench.sweep(
        kit.device, case, axes={"number": range(3)}, warmup=0, noise=1e9, max_time=60
    )
    rounds = [tuple(order[start : start + 3]) for start in range(0, 30, 3)]
    assert all(sorted(turns) == [0, 1, 2] for turns in rounds)
    assert {turns[0] for turns in rounds} == {0, 1, 2}


@loops.each
@pytest.mark.parametrize("how", ["timed out", "interrupted", "cancelled"])
async def test_a_sweep_that_is_stopped_keeps_its_rows(kit, how, monkeypatch):
    take_round, report = sampling.Sampler.take_round, hs.bench.Report()

    async def stopping(self):
        if self.result.rounds:
            if how == "interrupted":
                raise KeyboardInterrupt
            outer.cancel() if how == "cancelled" else expire()
        await take_round(self)

    if loops.current() == "trio":
        library, name, timeout = trio, "move_on_after", trio.move_on_after(999)  # noqa: TID251
        expire = timeout.cancel
    else:
        library, name, timeout = asyncio, "timeout", asyncio.timeout(999)
        expire = partial(timeout.reschedule, 0)
    real = getattr(library, name)
    monkeypatch.setattr(library, name, lambda s, **k: timeout if s == 999 else real(s, **k))
    monkeypatch.setattr(sampling.Sampler, "take_round", stopping)
    async with loops.cancel_scope() as outer:
        bound = kit["nothing"].bind(**ONE)
        options = {"warmup": 0, "timeout": 999, "into": report}
        await hs.bench.sweep(kit.device, lambda: bound, axes={"n": [1, 2]}, **options)
    assert (report.stopped, [len(row.rounds) for row in report]) == (how, [1, 1])


async def test_concurrency_has_a_row_for_each_load(kit):
    async def make():
        return kit["tally"].bind(await kit.ints(), 0, **ONE)

    report = await hs.bench.concurrency(
        kit.device, make, streams=[1, 3], in_flight=[1, 2], duration=0
    )
    assert [tuple(row.params.values()) for row in report] == [(1, 1), (1, 2), (3, 1), (3, 2)]
    assert all(row.throughput > 0 and row.p99 >= row.p50 > 0 for row in report)


def test_the_command_reports_on_the_machine(backend, tmp_path):
    """It has a process to itself, as HIP cannot be unloaded."""
    command = ["bench", f"--device={backend}", "--quick", "--rounds=1", "-o", tmp_path / "a.json"]
    output = subprocess.check_output(
        [sys.executable, "-m", "hsastream", *command], cwd=ROOT, encoding="utf-8"
    )
    report = hs.bench.Report.load(tmp_path / "a.json")
    assert (report.device["backend"], report.stopped) == (backend, None)
    assert all(row.samples for row in report)
    names = {row.name for row in report}
    assert len(names) == len(report) and "launch and await" in names
    for title, peer in [
        ("A kernel of 8 µs in a chain of 77", "HIP, a fixed graph"),
        ("Launch and await a kernel of 1,000 µs", "HIP, blocking"),
        ("Download 256 bytes", "HIP"),
    ]:
        assert title in output and f"{title}: hsastream" in names
        assert (f"{title}: {peer}" in names) == (backend == "hsa")
    assert "A request of 1 KiB, with 2 clients: hsastream, a graph" in names
    assert "The event loop's processor time" in output
    assert ("hipModuleLaunchKernel" if backend == "hsa" else "HIP is left out") in output
    assert "for streams" in output  # from `devices --verbose`


GOOD = "axes = {'n': [1]}\ndef case(n): ...\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, ": No such file"),
        ("\n\ndef case(:\n", ":3: SyntaxError"),
        ("\nreturn\n", ":2: SyntaxError"),
        ("\0", "null bytes"),
        ("axes = {}\n", "it lacks `case`"),
        (GOOD + "import no_such_module\n", ":3: ModuleNotFoundError"),
        (GOOD + "def f():\n    1 / 0\nf()\n", ":4: ZeroDivisionError"),
        (GOOD + "import hsastream\nhsastream.cover(-1)\n", ":4: GeometryError"),
        (GOOD + "raise SystemExit(0)\n", ":3: SystemExit"),
        (GOOD + "case = 3\n", ":3: `case` must be a function, not int"),
        (GOOD + "check = 'yes'\n", ":3: `check` must be a function, not str"),
        (GOOD + "axes = [1]\n", ":3: `axes` must be a dict"),
        (GOOD + "axes = {'n': 1}\n", ":3: axis 'n' must be a list"),
        (GOOD + "axes = {1: [1]}\n", ":3: an axis is named by a string"),
        (GOOD + "axes = {'n': (1 / n for n in [0])}\n", ":3: ZeroDivisionError"),
        (GOOD + "settings = 3\n", ":3: `settings` must be a dict"),
        (GOOD + "settings = {'maxtime': 1}\n", ":3: there is no setting 'maxtime'"),
        (GOOD + "settings = {'noise': 'low'}\n", ":3: noise must be a number"),
        (GOOD + "settings = {'timeout': None}\n", ":3: timeout must be a number"),
    ],
)
def test_a_bad_file_gets_a_message_with_its_line(tmp_path, capsys, monkeypatch, text, message):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    path = tmp_path / "sweep.py"
    if text is not None:
        path.write_text(text)
    assert cli.main(["bench", "--device=cpu", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(path) in line and message in line


def test_a_sweep_refuses_the_options_of_the_races(capsys):
    assert cli.main(["bench", "--quick", "sweep.py"]) == 2
    assert "do not apply to a sweep" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["steps", "steps_keeping_futures", "graph"])
async def test_each_kernel_of_the_chain_reads_the_one_before(device, way):
    chain, expected = Chain(await workload.Workload.make(device), 9, ticks=1), 0.0
    await (chain.stream.run(chain.graph()) if way == "graph" else getattr(chain, way)(1))
    for place in range(9):
        expected = workload.GAIN * expected + workload.OFFSET * (place % 7) - place
    np.testing.assert_array_equal(await chain.buffers[1].download(), expected)


async def test_a_peer_that_fails_is_a_row_with_its_error(device):
    calls = []
    contenders = {
        "ours": repeating(lambda: calls.append(1)),
        "missing": Attempt(__import__, "no_such_launcher"),
        "broken": Attempt(repeating, lambda: 1 / 0),
    }
    report = await Heat("race", contenders, 2).run(device, 3)
    errors = [(row.error or "").partition(":")[0] for row in report]
    assert errors == ["", "ModuleNotFoundError", "ZeroDivisionError"]
    assert ([len(row.samples) for row in report], len(calls)) == ([3, 0, 0], 8)


def test_a_terminal_shows_progress_and_ctrl_c_saves_the_rows(tmp_path):
    sweep = (ROOT / "examples/sweep_saxpy.py").read_text() + "settings = dict(noise=0, max_time=99)"
    (tmp_path / "mé sweep.py").write_bytes(b"\xef\xbb\xbf" + sweep.replace("\n", "\r\n").encode())
    command = ["bench", "--device=cpu", tmp_path / "mé sweep.py", "-o", tmp_path / "out.json"]
    reader, terminal = pty.openpty()
    options = {"stdout": subprocess.PIPE, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen(
        [sys.executable, "-m", "hsastream", *command], cwd=ROOT, **options
    ) as process:
        os.close(terminal)
        shown = b""
        while shown.count(b"timing") < 25:  # it is drawn again after each round
            shown += os.read(reader, 4096)
        process.send_signal(signal.SIGINT)
        assert b"(interrupted)" in process.communicate()[0]
    os.close(reader)
    assert process.returncode == 130
    assert all(row.samples for row in hs.bench.Report.load(tmp_path / "out.json"))
