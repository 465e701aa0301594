"""Importing the package."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hsastream.backends import NAMES
from tests.fake_cuda.build import library
from tests.kit import ROOT, run_script

READERS = {"elftools", "hsastream.abi.elf", "hsastream.amdgpu.code_object", "pycparser"}
COMPRESSORS = {"lz4", "zstandard"}


def parts_of(*backends):
    return {f"hsastream.{at}{name}" for at in ("backends.", "native._") for name in backends}


def modules_after(statement):
    """Those of a new process. A package is among them if any of its modules is."""
    command = [sys.executable, "-c", f"{statement}\nimport sys; print(*sys.modules)"]
    # PYTHONPATH may hold the hook of the fake CUDA driver, which compiles with the cpu backend.
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = (path for path in paths if not Path(path).is_relative_to(ROOT))  # not a rig's hooks
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(others)}
    return set(subprocess.check_output(command, cwd=ROOT, env=variables, text=True).split())


def test_importing_loads_no_backend_elf_reader_or_compressor():
    loaded = modules_after("import hsastream")
    assert "hsastream.api.device" in loaded
    assert loaded & (parts_of(*NAMES) | READERS | COMPRESSORS) == set()


@pytest.mark.parametrize("name", NAMES)
def test_a_backend_loads_no_other(name):
    loaded = modules_after(f"import hsastream.backends.{name}")
    assert loaded & parts_of(*NAMES) == parts_of(name)


@pytest.mark.surroundings
def test_importing_starts_nothing_and_logs_nothing():
    script = """
    import re, threading
    mapped = open("/proc/self/maps").read()
    assert not re.search("libhsa-runtime|libcuda|libnvrtc|hiprtc", mapped)
    assert threading.active_count() == 1

    async def main():
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            await stream.run(kit["nothing"], **ONE)

    trio.run(main)
    """
    result = run_script("cpu", script)
    assert result.stdout + result.stderr == ""


def test_a_direct_call_opens_cuda_with_no_other_backend_and_no_c_parser():
    opening = f"""
from hsastream import backends
from hsastream.abi import dlpack
from hsastream.backends.cuda import driver
driver.LIBRARY = {str(library())!r}
backends.open_driver((dlpack.CUDA, 0))
"""
    assert modules_after(opening) & (parts_of("cpu", "hsa") | {"pycparser"}) == set()
