"""The `device` fixture, as another project meets it."""

import os
import subprocess
import sys

import pytest

from tests.conftest import require

TESTS = """
import numpy as np

SOURCE = 'extern "C" __global__ void ones(int* y) { y[threadIdx.x] = 1; }'

async def test_ones(device):
    async with device.open_stream() as stream:
        module, y = await device.compile(SOURCE), device.zeros(8, np.int32)
        await stream.run(module["ones"], y, grid=1, block=BLOCK)
    print("RAN ON", device.backend, device.checking)
"""


def run(folder, tests, *options):
    (folder / "test_theirs.py").write_text(tests)
    command = [sys.executable, "-m", "pytest", "-s", "-v", "-p", "no:cacheprovider", *options]
    env = os.environ | {"HSASTREAM_DEVICE": "cpu"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


def test_it_needs_no_configuration(tmp_path):
    output = run(tmp_path, TESTS + "BLOCK = 8")
    assert "RAN ON cpu False" in output and "1 passed" in output


def test_a_test_runs_on_each_device_that_is_named(tmp_path):
    require("hsa")
    output = run(tmp_path, TESTS + "BLOCK = 8", "--hs-device=cpu,hsa", "--hs-check")
    assert "RAN ON cpu True" in output and "RAN ON hsa True" in output and "2 passed" in output


@pytest.mark.parametrize("option, outcome", [("-ra", "1 failed"), ("--no-hs-check", "1 passed")])
def test_checking_from_the_settings_fails_an_overrun(tmp_path, option, outcome):
    (tmp_path / "pytest.ini").write_text("[pytest]\nhs_check = true\nhs_device = cpu\n")
    output = run(tmp_path, TESTS + "BLOCK = 9", option)
    assert outcome in output and ("out-of-bounds write" in output) == (outcome == "1 failed")


def test_a_device_of_the_projects_own_is_left_alone(tmp_path):
    tests = """
import pytest

@pytest.mark.parametrize("device", ["theirs"])
def test_parameter(device):
    assert device == "theirs"

class TestFixture:
    @pytest.fixture
    def device(self):
        return "theirs"

    def test_fixture(self, device):
        assert device == "theirs"
"""
    assert "2 passed" in run(tmp_path, tests, "--hs-device=cpu,cpu:0")
