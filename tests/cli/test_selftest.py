"""`hsastream selftest`. The async functions here stand in for checks, in processes of their own."""

import ctypes
import io
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trio

import hsastream as hs
from hsastream import backends, cli
from hsastream.backends import report
from hsastream.cli.selftest import command, identity
from hsastream.cli.selftest.isolation import run_isolated
from hsastream.cli.selftest.privacy import anonymous
from hsastream.cli.selftest.trial import Failed, Trial, describe, expect
from tests.kit import script_command, script_options

ROWS = ["open", "launches", "copies", "fences", "waits", "printf", "warps", "trap"]


def verdicts(text):
    return dict(re.findall(r"^(\w+) +(ok|FAILED) +\d+\.\d s", text, re.MULTILINE))


def test_a_working_device_passes(backend, capsys):
    status = cli.main(["selftest", "--device", backend, "--load", "0", "--timeout", "100"])
    text = capsys.readouterr().out
    assert (status, verdicts(text)) == (0, dict.fromkeys(ROWS, "ok")), text
    assert f"{backend}:0" in text and os.uname().release in text
    assert ("lost the device" in text) == (backend == "cuda")


def test_a_trap_is_expected_to_lose_the_fake_gpu(fake_driver):
    outcome = run_isolated(command.CHECKS["trap"], fake_driver, 100, 0)
    assert outcome.problems == [] and "lost the device" in outcome.told["summary"]


async def passes(trial):
    return "fine"


async def miscounts(trial):
    trial.step("counting")
    print(f"read {Path.home()}/kernels", flush=True)
    expect("sums", [1, 2, 4], [1, 2, 3])


async def crashes(trial):
    trial.step("falling")
    os.abort()


async def leaves(trial):
    os._exit(0)


async def hangs(trial):
    """With the GIL held, and with a child, as a compiler would be."""
    helper = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    trial.step("hanging")
    notes = Path(os.environ["PIDS"])
    notes.with_suffix(".part").write_text(f"{os.getpid()} {helper.pid}")
    notes.with_suffix(".part").rename(notes)
    ctypes.PyDLL(None).pause()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


@pytest.fixture
def pids(tmp_path, monkeypatch):
    """The file in which `hangs` names its processes."""
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    return tmp_path / "pids"


def test_a_failure_costs_its_own_row_and_says_why(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # for any core file
    monkeypatch.setenv("HOME", str(tmp_path))
    checks = {each.__name__: each for each in (miscounts, crashes, leaves, passes)}
    monkeypatch.setattr(command, "CHECKS", checks)
    assert cli.main(["selftest", "--device", "cpu"]) == 1
    text = capsys.readouterr().out
    assert verdicts(text) == dict.fromkeys(checks, "FAILED") | {"open": "ok", "passes": "ok"}
    assert re.search(r"sums: 1 of 3 .* item 2 is 4, and should be 3\s+while counting", text)
    assert re.search(r"crashed with signal 6 .*\s+while falling", text)
    assert "exited with status 0" in text and "| read ~/kernels" in text
    assert text.endswith("FAILED: miscounts, crashes, leaves\n")


def test_a_hang_is_ended_with_all_that_it_started(pids, monkeypatch):
    # The clock stands still until the check has reached its hang.
    ticks = iter(range(0, 10**6, 100))
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: next(ticks) if pids.exists() else -100)
        outcome = run_isolated(hangs, "cpu", 30, 0)
    assert outcome.problems == ["timed out after 30 s", "while hanging"]
    wait_until(lambda: all(map(ended, pids.read_text().split())))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_check_outlives_the_command(pids, number):
    script = f"""
        from hsastream import cli
        from {__name__} import command, hangs, identity
        identity.identify = hangs
        sys.exit(cli.main(["selftest", "--timeout", "100"]))"""
    with subprocess.Popen(script_command(script), **script_options("cpu")) as parent:
        wait_until(pids.exists)
        parent.send_signal(number)
    check, helper = map(int, pids.read_text().split())
    if number == signal.SIGKILL:
        os.kill(helper, number)  # a compiler would end by itself
    assert parent.returncode == (130 if number == signal.SIGINT else -number)
    wait_until(lambda: ended(check) and ended(helper))


def test_nothing_more_is_tried_without_a_device(capsys):
    assert cli.main(["selftest", "--device", "tpu"]) == 1
    text = capsys.readouterr().out
    assert verdicts(text) == {"open": "FAILED"} and "no device is named 'tpu'" in text


def failure(check, device="cpu"):
    with pytest.raises((Failed, ExceptionGroup)) as caught:
        trio.run(check, Trial(device, 0, io.StringIO()))
    return describe(caught.value)


def test_the_cpu_does_not_pass_for_a_gpu_that_is_unusable(monkeypatch):
    real = backends.availability

    def broken(name):
        return real(name) if name == "cpu" else backends.Availability(name, (), "no access")

    monkeypatch.setattr(backends, "availability", broken)
    monkeypatch.setattr(report, "software", lambda name: {"ROCr": "1"} if name == "hsa" else {})
    assert failure(identity.identify, None).startswith("hsa is unavailable: no access\n--device")
    assert "compute units" in trio.run(identity.identify, Trial("cpu", 0, io.StringIO()))


@pytest.mark.parametrize(
    ("name", "right", "wrong", "complaint"),
    [
        ("launches", "z << 16", "z << 17", "coordinates: 1,440 of 1,920"),
        ("fences", "if (INDEX < n) out", "if (INDEX < n && salt < 2) out", "round 2 of"),
        ("waits", "while (!flags[0])", "if (!flags[0])", "ended while its kernel was held"),
        ("printf", "printf(", "if (i != 7) printf(", "1 are missing"),
        ("warps", "warpSize - 1", "warpSize - 2", "shfl: 256 of 256"),
        ("trap", "if (out)", "if (!out)", "should have raised KernelFault"),
    ],
    ids=lambda value: value if value in ROWS else "",
)
def test_each_check_notices_a_wrong_kernel(monkeypatch, name, right, wrong, complaint):
    real = hs.Device.compile

    async def spoiled(device, path, **options):
        return await real(device, path.read_text().replace(right, wrong), **options)

    monkeypatch.setattr(hs.Device, "compile", spoiled)
    assert complaint in failure(command.CHECKS[name])


def test_a_copy_that_stops_short_is_noticed(monkeypatch):
    real = hs.Stream.copy
    monkeypatch.setattr(hs.Stream, "copy", lambda s, to, data: real(s, to[:16384], data[:16384]))
    assert "copy: 1 of 16,391 values" in failure(command.CHECKS["copies"])


def test_lost_wake_ups_are_noticed(monkeypatch):
    """Only a timer rouses the event loop."""
    monkeypatch.setattr(trio.lowlevel, "wait_readable", lambda _: trio.sleep(0.1))
    assert "wake-ups are lost or late" in failure(command.CHECKS["waits"])


def test_a_report_has_no_name_or_home(monkeypatch):
    monkeypatch.setenv("HOME", "/data/people/ada/")
    monkeypatch.setenv("USER", "ada")
    text = "/data/people/ada/lib/x.so /home/grace/y /tmp/cache-of-ada/z adapter"
    assert anonymous(text) == "~/lib/x.so ~/y /tmp/cache-of-USER/z adapter"
