"""The rig itself, driven by the real HIP runtime in subprocesses."""

import json
import os
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from . import RigError, environment, rocm_prefix
from .launcher import ROOT

Result = subprocess.CompletedProcess[str]
Scenario = Callable[..., Result]


@pytest.fixture(autouse=True, scope="module")
def _needs_rocm() -> None:
    try:
        rocm_prefix()
    except RigError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def python(*args: str, env: dict[str, str] | None = None, succeeds: bool = True) -> Result:
    result = subprocess.run(
        [sys.executable, *args], env=env, cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode == 0) == succeeds, result.stderr
    return result


@pytest.fixture(scope="module")
def scenario(tmp_path_factory: pytest.TempPathFactory) -> Scenario:
    code = str(tmp_path_factory.mktemp("rig") / "kernels.co")

    def run(*names: str, succeeds: bool = True, **settings) -> Result:
        program = "-m", "tests.vgpu.selftest.driver", code, *names
        return python(*program, env=environment(**settings), succeeds=succeeds)

    return run


@pytest.mark.parametrize(("arch", "level"), [("gfx942", "-O3"), ("gfx90a", "-O0")])
def test_kernels_agree_with_numpy(arch: str, level: str) -> None:
    result = python("-m", "tests.vgpu.selftest.kernels", level, env=environment(arch=arch))
    assert result.stdout == "item 1 of two: 1.50\n"


@pytest.mark.parametrize(("arch", "cases"), [("gfx942", 47), ("gfx90a", 39)])
def test_matrix_instructions_agree_with_numpy(arch: str, cases: int) -> None:
    result = python("-m", "tests.vgpu.selftest.matrix", env=environment(arch=arch))
    assert result.stdout == f"{cases}\n"


def test_two_gpus_run_and_are_recorded(scenario: Scenario, tmp_path: Path) -> None:
    record = tmp_path / "record.jsonl"
    assert scenario("mark", gpus=2, small_bar=True, record=record).stdout == "7\n7\n"
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    grids = {(x["gpu"], *struct.unpack_from("3I", bytes.fromhex(x["packet"]), 12)) for x in lines}
    assert {(0, 1, 1, 1), (1, 1, 1, 1)} <= grids


def test_retire_only_completes_without_running(scenario: Scenario) -> None:
    assert scenario("mark", retire_only=True).stdout == "0\n"


def test_waiting_is_cheap(scenario: Scenario) -> None:
    assert float(scenario("idle").stdout) < 0.02


def test_queues_leave_nothing_behind(scenario: Scenario) -> None:
    scenario("churn")


def test_rectangle_copy(scenario: Scenario) -> None:
    scenario("rectangle")


def test_unknown_instruction_reaches_the_runtime(scenario: Scenario) -> None:
    errors = scenario("illegal", succeeds=False).stderr
    assert "FC001234 00000056" in errors
    assert "ILLEGAL_INSTRUCTION" in errors


def test_wild_store_reaches_the_runtime(scenario: Scenario) -> None:
    assert "on address 0x123000" in scenario("wild_store", succeeds=False).stderr


def test_settings_are_not_inherited(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    plain = environment()
    outer = environment(arch="gfx90a", gpus=2, retire_only=True, hdp_flush=True, record=tmp_path)
    monkeypatch.setattr(os, "environ", outer)
    assert environment() == plain


def test_command_line_runs_a_program_that_forks() -> None:
    program = "import os, tests.vgpu as rig; os.fork() and os.wait(); print(rig.active())"
    assert python("-m", "tests.vgpu", "--", sys.executable, "-c", program).stdout == "True\nTrue\n"


def test_command_line_names_a_missing_prefix(tmp_path: Path) -> None:
    result = python("-m", "tests.vgpu", "--rocm", str(tmp_path), "--", "true", succeeds=False)
    assert f"no ROCm in {tmp_path}" in result.stderr
