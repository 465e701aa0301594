"""The conformance suite on Debian 12's ROCr 5.2.3, the oldest that the backend supports."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from tests import toolchain, vgpu

LIBRARY = Path("/usr/lib/x86_64-linux-gnu/libhsa-runtime64.so.1")
VERSION = "5.2.3"
SUITES = [f"test_{name}" for name in ("streams", "arguments", "rpc", "faults", "buffers")]
SELECTION = "hsa and not under_a_flood"  # that one is slow, and measures only our own memory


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


def run_suite(suite, env, folder):
    report = folder / f"{suite}.xml"
    options = ["-k", SELECTION, "-p", "no:cacheprovider", "--tb=short", f"--junitxml={report}"]
    options.append(f"--basetemp={folder / suite}")
    command = [sys.executable, "-m", "pytest", f"tests/conformance/{suite}.py", *options]
    result = subprocess.run(
        command, env=env, cwd=toolchain.ROOT, capture_output=True, text=True, timeout=110
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return ElementTree.parse(report).find("testsuite").attrib


def test_precompiled_kernels_conform(rocm, tmp_path):
    if not debian_version().startswith(f"{VERSION}-"):
        toolchain.missing(f"ROCr {VERSION}: apt-get install libhsa-runtime64-1 on Debian 12")
    run = partial(run_suite, env=old_environment(rocm, tmp_path), folder=tmp_path)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for counts in pool.map(run, SUITES):
            assert int(counts["tests"]) > 0 and counts["skipped"] == "0"
    assert set((tmp_path / "libraries").read_text().splitlines()) == {str(LIBRARY.resolve())}
