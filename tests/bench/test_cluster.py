"""Sweeps on a real Ray. Every node is started as a user's local one is, on loopback alone."""

import contextlib
import ctypes
import ipaddress
import os
import pty
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import hsastream as hs
from hsastream import cli
from hsastream.bench import Report
from tests import loops
from tests.conftest import require
from tests.kit import ROOT, run_script
from tests.optional import need, needs

QUICK = {"warmup": 0, "max_time": 0}
SOURCE = """extern "C" __global__ void act(volatile int* flag, int spin, int trap) {
    while (spin && !*flag) {}
    if (trap) __trap();
}"""


def cases():
    """Made in a function, so that they are pickled whole, and no worker imports this file."""

    async def act(device, how="pass"):
        if how == "exit":
            os._exit(1)
        if how == "native":
            ctypes.PyDLL(None).pause()  # which keeps the interpreter's lock
        kernel, flag = (await device.compile(SOURCE))["act"], device.zeros(1, np.int32)
        return kernel.bind(flag, int(how == "spin"), int(how == "trap"), grid=1, block=1)

    def visit(folder, name):
        """Records the process, and gives how many times this has been done."""
        with (folder / str(name)).open("a") as file:
            print(os.getpid(), file=file)
        return len((folder / str(name)).read_text().split())

    async def meet(folder):
        """Holds a worker until a second has come."""
        (folder / f"met-{os.getpid()}").touch()
        while len(list(folder.glob("met-*"))) < 2:
            await anyio.sleep(0.01)

    return act, visit, meet


act, visit, meet = cases()


def visitors(folder, name):
    path = folder / str(name)
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


async def until(condition):
    while not condition():
        await anyio.sleep(0.01)


def errors(report):
    return {next(iter(row.params.values())): row.error for row in report if row.error}


def descendants(pid=None):
    needs("ray")  # which brings psutil
    return needs("psutil").Process(pid).children(recursive=True)


def running(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(needs("psutil").NoSuchProcess):
            alive += [process] if process.status() != "zombie" else []
    return alive


def is_raylet(process):
    with contextlib.suppress(needs("psutil").NoSuchProcess):
        return process.name() == "raylet"
    return False


def assert_loopback_only(processes):
    sockets = []
    for process in processes:
        with contextlib.suppress(needs("psutil").Error):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            sockets += process.net_connections()
    assert sum(each.status == "LISTEN" for each in sockets) >= 3
    for end in (end for each in sockets for end in (each.laddr, each.raddr) if end):
        assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, end


@pytest.fixture(scope="module", autouse=True)
def _token():
    """Or Ray would write one into the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield


@pytest.fixture(scope="module")
def two_nodes(_token):
    """This process has joined it, as after a user's own `ray.init`."""
    need("ray")
    from hsastream.bench.cluster.connection import connected, local_node

    before = set(descendants())
    with local_node("cpu") as address, local_node("cpu", address), connected(address, "cpu"):
        yield SimpleNamespace(address=address, ours=lambda: set(descendants()) - before)


@pytest.mark.loops("trio")
async def test_workers_and_nodes_killed_mid_sweep_cost_no_row(two_nodes, tmp_path):
    from hsastream.bench.cluster.connection import local_node

    async def case(device, number):
        if visit(tmp_path, number) == 1 and number < 3:
            await anyio.sleep_forever()
        return await act(device)

    async def kill():
        await until(lambda: all(visitors(tmp_path, number) for number in range(3)))
        workers = [needs("psutil").Process(visitors(tmp_path, number)[0]) for number in range(3)]
        for raylet in [each for each in running(added) if is_raylet(each)]:
            raylet.terminate()  # Ray would take a quarter of a minute to miss one that was killed
            await until(lambda: len(running(workers)) == 2)
        survivors = running(workers)
        assert len(survivors) == 2
        for worker in survivors:
            worker.kill()

    before = two_nodes.ours()
    with local_node("cpu", two_nodes.address):
        added = two_nodes.ours() - before
        async with hs.bench.open_cluster() as cluster, loops.task_group() as group:
            assert len(cluster) == 3
            group.start_soon(kill)
            report = await hs.bench.sweep(cluster, case, axes={"number": range(5)}, **QUICK)
    assert (report.stopped, errors(report)) == (None, {})
    assert all(row.samples for row in report)
    assert all(len(set(visitors(tmp_path, number))) > 1 for number in range(3))
    await until(lambda: sum(node["Alive"] for node in needs("ray").nodes()) == 2)


async def test_a_case_that_faults_hangs_or_exits_costs_its_own_row(two_nodes):
    async with hs.bench.open_cluster(two_nodes.address, "cpu") as cluster:
        axes = {"how": ["first", "exit", "trap", "last"]}
        report = await hs.bench.sweep(cluster, act, axes=axes, **QUICK)
        assert_loopback_only(two_nodes.ours())
    assert errors(report).keys() == {"exit", "trap"}
    assert "died twice" in errors(report)["exit"]
    assert "KernelFault" in errors(report)["trap"]
    assert (report.stopped, report.device["backend"]) == (None, "cpu")
    # The kernel is in the cache by now, so the limit is ample for the case that passes.
    async with hs.bench.open_cluster(case_timeout=4) as cluster:
        report = await hs.bench.sweep(cluster, act, axes={"how": ["spin", "native", "pass"]})
    assert errors(report).keys() == {"spin", "native"}
    assert all("case_timeout" in error for error in errors(report).values())
    assert (report.best.params, needs("ray").is_initialized()) == ({"how": "pass"}, True)


async def test_each_models_finalists_are_raced_on_one_worker(two_nodes, tmp_path):
    async def case(device, number):
        await meet(tmp_path)
        if visit(tmp_path, number) == 2 and number == 0:
            raise ValueError("flaky")
        return await act(device)

    async with hs.bench.open_cluster() as cluster:
        axes = {"number": range(4)}
        report = await hs.bench.sweep(cluster, case, axes=axes, **QUICK)
        first, second = zip(*(visitors(tmp_path, number) for number in range(4)), strict=True)
        assert (len(set(first)), len(set(second))) == (2, 1)
        assert errors(report) == {0: "in the final race: ValueError: flaky"}
        assert report[0].samples
        assert report.best.error is None

        # All these seem faster than they can be, so none may win without having been raced.
        rows = [replace(report[1], params={"number": n}, rounds=((n * 1e-15,),)) for n in range(7)]
        rows[0] = replace(rows[0], device="another model")
        options = {"axes": {"number": range(7)}, "resume": Report(rows=rows), **QUICK}
        report = await hs.bench.sweep(cluster, case, **options)
    assert report[0] == rows[0]
    assert all(row.median > 1e-12 for row in report.rows[1:])
    assert (len(report.by_device()), report.device) == (2, {})


@loops.each
async def test_a_cancelled_race_keeps_the_samples_and_frees_its_worker(two_nodes, tmp_path):
    async def case(device, number):
        if visit(tmp_path, number) == 2 and number == 0:
            await anyio.sleep_forever()
        return await act(device)

    async def cancel():
        await until(lambda: len(visitors(tmp_path, 0)) == 2)
        with pytest.raises(hs.ArgumentError, match="another sweep"):
            await hs.bench.sweep(cluster, case, **options)
        scope.cancel()

    options = {"axes": {"number": range(3)}, "where": lambda number: number < 2, **QUICK}
    async with hs.bench.open_cluster() as cluster:
        async with loops.task_group() as group, loops.cancel_scope() as scope:
            group.start_soon(cancel)
            await hs.bench.sweep(cluster, case, into=(report := Report()), **options)
        assert (report.stopped, [bool(row.samples) for row in report]) == ("cancelled", [True] * 2)
        await until(lambda: not Path(f"/proc/{visitors(tmp_path, 0)[1]}").exists())
        if loops.current() == "asyncio":  # it is built once to compare it, and once to race
            report = await hs.bench.sweep(cluster, case, resume=report, **options)
            assert (report.stopped, errors(report), len(visitors(tmp_path, 0))) == (None, {}, 4)


async def test_what_a_cluster_cannot_do_is_refused(two_nodes):
    class Unloadable:
        def __reduce__(self):
            return __import__, ("a_module_of_the_driver",)

    with pytest.raises(hs.DeviceUnavailable, match="no GPU"):
        async with hs.bench.open_cluster(device="cuda"):
            pass
    with pytest.raises(hs.ArgumentError, match="has joined"):
        async with hs.bench.open_cluster("127.0.0.1:1"):
            pass
    async with hs.bench.open_cluster() as cluster, hs.open_device("cpu") as device:
        for held in (device, device.zeros(1, np.int32)):
            with pytest.raises(hs.ArgumentError, match=f"use a {type(held).__name__} of this"):
                await hs.bench.sweep(cluster, lambda x, held=held: held, axes={"x": [1]})
        with pytest.raises(hs.DeviceUnavailable, match="a_module_of_the_driver"):
            await hs.bench.sweep(cluster, act, axes={"x": [Unloadable()]})
        report = await hs.bench.sweep(cluster, act, axes={"how": ["spin"]}, timeout=0.5)
        assert (report.stopped, report[0].pending) == ("timed out", True)
    with pytest.raises(hs.ClosedResourceError):
        await hs.bench.sweep(cluster, act, axes={"x": [1]})


def sweep_file(folder, hows):
    """It imports a module, and reads a kernel, from beside itself."""
    (folder := folder / "süß").mkdir()
    (folder / "act.hip").write_text(SOURCE)
    (folder / "sibling.py").write_text(
        "def flags(how):\n    return int(how == 'spin'), int(how == 'trap')"
    )
    (path := folder / "acts.py").write_text(f"""
from pathlib import Path
import sibling

axes, settings = {{"how": {hows}}}, {QUICK}

async def case(device, how):
    Path(how).touch()
    module = await device.compile(Path(__file__).with_name("act.hip").read_text())
    return module["act"].bind(device.zeros(1, "int32"), *sibling.flags(how), grid=1, block=1)
""")
    return path


def command(*arguments):
    return [sys.executable, "-m", "hsastream", "bench", *map(str, arguments)]


def test_ctrl_c_saves_the_rows_and_leaves_nothing_of_a_local_ray(tmp_path):
    need("ray")
    path, (screen, terminal) = sweep_file(tmp_path, ["pass", "spin"]), pty.openpty()
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]  # so one row to a batch
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        address = f"127.0.0.1:{decoy.getsockname()[1]}"
        elsewhere = dict.fromkeys(["RAY_ADDRESS", "RAY_REDIS_ADDRESS"], address)
        # Ray asks metadata servers through `requests`, which would come to this proxy.
        proxies = {"http_proxy": f"http://{address}", "https_proxy": f"http://{address}"}
        with subprocess.Popen(
            [*one_core, *command(path, "--ray", "--device", "cpu", "-o", "out.json")],
            cwd=tmp_path,
            env={**os.environ, **elsewhere, **proxies, "no_proxy": "", "TERM": "xterm"},
            stdout=subprocess.PIPE,
            stderr=terminal,
            start_new_session=True,
        ) as driver:
            try:
                while not (tmp_path / "spin").exists():
                    assert driver.poll() is None, os.read(screen, 1 << 16)
                    time.sleep(0.01)
                started = descendants(driver.pid)
                assert_loopback_only([started[0].parent(), *started])
                os.killpg(driver.pid, signal.SIGINT)
                assert driver.wait() == 130
            finally:
                driver.kill()
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()
    assert running(started) == []
    report = Report.load(tmp_path / "out.json")
    assert (report.stopped, [row.pending for row in report]) == ("interrupted", [False, True])
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", os.read(screen, 1 << 16).decode(errors="ignore"))
    os.close(screen)
    os.close(terminal)
    assert set(re.findall("[A-Za-z]+", shown)) == {"compiling", "checking", "timing"}


@pytest.mark.parametrize("gpu", ["cuda", "fake", "hsa"])
def test_a_fault_on_a_gpu_costs_one_row(gpu, request, tmp_path):
    need("ray")
    backend = request.getfixturevalue("fake_driver") if gpu == "fake" else require(gpu)
    path = sweep_file(tmp_path, ["first", "trap", "last"])
    arguments = command(path, "--ray", "--device", backend, "-o", "out.json")
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (1, "")
    report = Report.load(tmp_path / "out.json")
    assert (report.stopped, report.device["backend"]) == (None, backend)
    assert [bool(row.samples) for row in report] == [True, False, True]
    assert errors(report).keys() == {"trap"}
    assert "KernelFault" in errors(report)["trap"]


def test_the_manuals_program_runs_and_leaves_the_environment_alone():
    need("ray")
    page = (ROOT / "docs" / "cluster.md").read_text(encoding="utf-8")
    program = re.search(r"```py\n(.*?)```", page, re.DOTALL)[1]
    script = "before = os.environ | {'RAY_CLIENT_MODE': '0'}  # importing Ray sets that\n"
    script += f"exec({program!r}, {{}}); assert os.environ == before"
    result = run_script("cpu", script)
    assert (result.stdout[:11], result.stderr) == ("case block=", "")


def test_ray_is_not_imported_until_needed_and_its_absence_is_explained(tmp_path):
    script = f"""
    from hsastream import cli
    assert "ray" not in sys.modules
    sys.modules["ray"] = None
    sys.exit(cli.main(["bench", {str(sweep_file(tmp_path, ["pass"]))!r}, "--ray"]))
    """
    assert "pip install 'hsastream[cluster]'" in run_script("cpu", script, status=2).stderr


def test_an_address_that_leads_nowhere_is_refused():
    need("ray")
    script = """
    import socket
    (closed := socket.socket()).bind(("127.0.0.1", 0))

    async def main():
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "no port", "ray://127.0.0.1:1"):
            try:
                async with hs.bench.open_cluster(address):
                    pass
            except hs.Error as error:
                print(error)

    trio.run(main)
    """
    refused, *malformed = run_script("cpu", script).stdout.splitlines()
    assert refused.startswith("no Ray answers at 127.0.0.1:")
    assert ["HOST:PORT" in line for line in malformed] == [True, True]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--ray"], "name its file"),
        (["FILE", "--case-timeout", "1"], "needs --ray"),
        (["FILE", "--ray", "--case-timeout", "0"], "above 0"),
        (["FILE", "--ray", "--device", "cuda:1"], "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, complaint, tmp_path, capsys):
    (path := tmp_path / "empty.py").write_text("axes = {'x': [1]}\ndef case(x): pass")
    assert cli.main(["bench", *(str(path) if each == "FILE" else each for each in options)]) == 2
    assert complaint in capsys.readouterr().err
