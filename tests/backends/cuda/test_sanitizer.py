"""NVIDIA's compute-sanitizer on programs of ours."""

import os
import shutil
import subprocess

import pytest

from tests.conftest import require
from tests.kit import script_command, script_options

SCRIPT = r'''
SOURCE = r"""
extern "C" __global__ void overrun(float* y) { y[threadIdx.x + 1] = 7; }
extern "C" __global__ void racy(float* y) {
    __shared__ float s[256];
    s[threadIdx.x] = threadIdx.x;
    y[threadIdx.x] = s[255 - threadIdx.x];
}
extern "C" __global__ void sound(float* y) {
    if (!threadIdx.x && y[0] == 3) printf("three\n");
    y[threadIdx.x] += 1;
}
"""

async def main():
    async with open_kit(None) as kit, kit.device.open_stream() as stream:
        kernel, y = (await kit.device.compile(SOURCE))[NAME], kit.device.zeros(256, np.float32)
        ints = await kit.ints(100)
        for _ in range(40):
            await kit.add(stream, ints, 1)
        step = kit["add"].bind(ints, 1, 100, grid=1, block=128)
        await stream.launch(kit.device.graph([step] * 3))
        for _ in range(5):
            await stream.launch(kernel, y, grid=1, block=256)
        print("sums", (await y.download()).sum(), (await ints.download()).sum())

trio.run(main)
'''


def sanitize(tool, kernel, check):
    require("cuda")
    if not shutil.which("compute-sanitizer"):
        pytest.skip("no compute-sanitizer, which comes with the CUDA toolkit")
    script = script_command(f"NAME = {kernel!r}\n{SCRIPT}")
    options = script_options("cuda", os.environ | {"HSASTREAM_CHECK": str(int(check))})
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "77", *script]
    result = subprocess.run(command, capture_output=True, timeout=100, **options)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this GPU, or the sandbox around it")
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_a_sound_program_runs_with_no_error(tool, check):
    status, output = sanitize(tool, "sound", check)
    assert status == 0 and "three\n" in output and "sums 1280.0 4300" in output, output


def test_memcheck_finds_an_overrun_of_one_item():
    status, output = sanitize("memcheck", "overrun", check=True)
    assert status and "Invalid __global__ write of size 4" in output, output
    assert "kernel.hip:2" in output, output


def test_racecheck_finds_a_missing_barrier():
    status, output = sanitize("racecheck", "racy", check=True)
    assert status and "Race reported" in output and "kernel.hip:5" in output, output
