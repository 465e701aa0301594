"""The conformance suite on Debian 12's ROCr 5.2.3, the oldest that the backend supports."""

import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests import toolchain, vgpu
from tests.runtimes import SELECTION

LIBRARY = Path("/usr/lib/x86_64-linux-gnu/libhsa-runtime64.so.1")
VERSION = "5.2.3"
SUITES = [
    *("api/test_streams", "args/test_arguments", "runtime/test_rpc"),
    *("engine/test_faults", "transfers/test_buffers"),
]


def debian_version():
    if not (LIBRARY.exists() and shutil.which("dpkg-query")):
        return ""
    query = ["dpkg-query", "--show", "--showformat=${Version}", "libhsa-runtime64-1"]
    return subprocess.run(query, capture_output=True, text=True).stdout


def old_environment(rocm, folder):
    """A prefix with the old ROCr alone. The rig needs the headers, if it has to be built."""
    (folder / "lib").mkdir()
    (folder / "lib" / LIBRARY.name).symlink_to(LIBRARY)
    (folder / "include").symlink_to(rocm / "include")
    return vgpu.environment(arch="gfx90a", rocm=folder) | {
        "NEW_ROCM_PATH": str(rocm),
        "NEW_LD_PRELOAD": vgpu.environment()["LD_PRELOAD"],
        "PYTHONPATH": f"{Path(__file__).with_name('old_rocr')}:{toolchain.ROOT}",
        "ROCM_LIBRARY_LOG": str(folder / "libraries"),
    }


@pytest.mark.parametrize("suite", SUITES)
def test_precompiled_kernels_conform(suite, rocm, tmp_path):
    if not debian_version().startswith(f"{VERSION}-"):
        toolchain.missing(f"ROCr {VERSION}: apt-get install libhsa-runtime64-1 on Debian 12")
    report = tmp_path / "report.xml"
    options = ["-k", SELECTION, "-p", "no:cacheprovider", "--tb=short", f"--junitxml={report}"]
    options.append(f"--basetemp={tmp_path / 'tests'}")
    command = [sys.executable, "-m", "pytest", f"tests/{suite}.py", *options]
    env = old_environment(rocm, tmp_path)
    result = subprocess.run(command, env=env, cwd=toolchain.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = ElementTree.parse(report).find("testsuite").attrib
    assert int(counts["tests"]) > 0 and counts["skipped"] == "0"
    assert set((tmp_path / "libraries").read_text().splitlines()) == {str(LIBRARY.resolve())}
