"""Runs the demo and the hsa tests on newer releases of ROCr, with glibc's heap checks on.

`python -m tests.runtimes RELEASE [PYTEST ARGUMENT...]`. The release is unpacked under `build/` on
first use. The GPU is the virtual one, and hiprtc is that of `make rocm`.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests import vgpu
from tests.runtimes import SELECTION
from tests.runtimes.packages import unpack_debian, unpack_wheel

ROOT = Path(__file__).resolve().parents[2]
LOADER = "ld-linux-x86-64.so.2"
DEMO = ["-m", "hsastream", "demo", "--device", "hsa", "--tiles", "16", "--size", "128"]
# HIP 6.3.3 takes no GPU with several ISAs, and a newer ROCr gives gfx942 a generic one too.
WITH_HIP = [
    "tests/interop/test_external.py",
    "tests/bench/test_bench.py::test_copies_fills_and_external_calls_are_timed_as_kernels_are",
    "tests/graphs/test_graph_values.py::test_an_external_call_takes_its_turn_in_each_replay",
]
# What reaches ROCr: queues, signals, memory, copies, the loader, faults and the process's end.
SUITES = [
    *("api/test_streams", "args/test_arguments", "debug/test_timeline", "interop/test_dlpack"),
    *(f"engine/test_{name}" for name in ("faults", "globals", "random_programs", "resources")),
    *("graphs/test_graphs", "runtime/test_process", "runtime/test_rpc"),
    *("transfers/test_buffers", "transfers/test_several_devices"),
    *(f"backends/hsa/test_{name}" for name in ("dumps", "faults", "rings", "slots", "waits")),
]
USUAL = ["-k", SELECTION, *(f"tests/{name}.py" for name in SUITES)]

OVERFLOW = """
import ctypes
api = ctypes.pythonapi
api.PyMem_RawMalloc.restype = ctypes.c_void_p
block = ctypes.c_void_p(api.PyMem_RawMalloc(8))
ctypes.memset(block, 0, 16)
api.PyMem_RawFree(block)
"""
WHICH_ROCR = """
import hsastream
assert hsastream.devices()[0].backend == "hsa"
print(*{line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if "libhsa-run" in line})
"""


class Release(NamedTuple):
    unpack: Callable[[Path], str]  # gives the version
    libraries: str  # the folder that has ROCr
    own_libc: bool
    queue_slots: int  # of the virtual GPU


RELEASES = {
    # Whichever release Debian 14 has, which changes for as long as that is testing.
    "debian": Release(
        partial(unpack_debian, suite="forky", package="libhsa-runtime64-1"),
        "usr/lib/x86_64-linux-gnu",
        own_libc=True,
        queue_slots=24,
    ),
    # AMD's ROCm/hrx-solutions publishes this wheel, with a ROCr from AMD's release builds.
    "1.21": Release(
        partial(
            unpack_wheel,
            requirement="hrx-solutions==0.3.0",
            sha256="20cf02ee24c71695143bf313f9ff1339758cdf9b1825c400d322252877b7e216",
        ),
        "hrx_solutions/_native/lib",
        own_libc=False,
        queue_slots=4,  # as on gfx1201, so that the suite also runs with few queues
    ),
}


def install(release: Release, folder: Path) -> Path:
    if not folder.exists():
        unfinished = folder.with_suffix(".new")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        (unfinished / "version").write_text(release.unpack(unfinished))
        unfinished.rename(folder)
    return folder / release.libraries


def make_prefix(release: Release, libraries: Path, prefix: Path) -> None:
    """The usual ROCm, with its ROCr replaced."""
    usual = vgpu.rocm_prefix()
    rocr = "libhsa-runtime64.so*"
    links = {path.name: path for path in usual.iterdir() if path.name != "lib"}
    links |= {f"lib/{path.name}": path for path in usual.glob("lib/*") if not path.match(rocr)}
    # Without a libc of its own, ROCr looks for what it needs beside itself.
    ours = libraries.glob(rocr if release.own_libc else "*")
    links |= {f"lib/{path.name}": path for path in ours}
    (prefix / "lib").mkdir(parents=True)
    for name, target in links.items():
        (prefix / name).symlink_to(target)


def make_python(release: Release, libraries: Path, venv: Path) -> Path:
    """A `sys.executable` with the checks and the libc, which compilers and shells do not get."""
    python = venv / "bin" / "python"
    python.parent.mkdir(parents=True)
    shutil.copy(Path(sys.prefix, "pyvenv.cfg"), venv)
    for path in (Path(sys.prefix, "lib"), *Path(sys.prefix).glob("bin/*")):
        if not path.name.startswith("python"):
            (venv / path.relative_to(sys.prefix)).symlink_to(path)
    own = [libraries / LOADER, "--library-path", libraries]
    command = own if release.own_libc else [Path("/lib64", LOADER)]
    command += ["--preload", "libc_malloc_debug.so.0", "--argv0", python, sys.executable]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o755)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.runtimes", description=__doc__)
    parser.add_argument("release", choices=RELEASES)
    parser.add_argument("pytest", nargs=argparse.REMAINDER, help="in place of the usual tests")
    options = parser.parse_args()
    release, home = RELEASES[options.release], ROOT / "build" / "runtimes" / options.release
    libraries = install(release, home / "packages")
    for made in ("rocm", "venv"):
        shutil.rmtree(home / made, ignore_errors=True)
    make_prefix(release, libraries, home / "rocm")
    python = make_python(release, libraries, home / "venv")
    os.environ["HSASTREAM_CACHE_DIR"] = os.fspath(ROOT / "build" / "test-cache")
    os.environ["MALLOC_CHECK_"] = "3"
    environment = partial(vgpu.environment, rocm=home / "rocm", queue_slots=release.queue_slots)
    variables = environment()
    run = partial(subprocess.run, env=variables, cwd=ROOT, text=True)

    if run([python, "-c", OVERFLOW], capture_output=True).returncode != -signal.SIGABRT:
        sys.exit("the heap checks missed a planted overflow")
    started = run([python, "-c", WHICH_ROCR], stdout=subprocess.PIPE).stdout.strip()
    if Path(started).parent != libraries.resolve():
        sys.exit(f"the ROCr in {libraries} was expected, but {started or 'none'} started")
    name = f"ROCr {options.release} ({(home / 'packages' / 'version').read_text()})"
    print(f"{name} on the virtual GPU", flush=True)
    pytest = ["-m", "pytest", "-p", "no:cacheprovider", "-n", "auto", "--dist", "worksteal"]
    runs = [(DEMO, variables), ([*pytest, *(options.pytest or USUAL)], variables)]
    if not options.pytest:
        runs.append(([*pytest, "-k", SELECTION, *WITH_HIP], environment(arch="gfx90a")))
    for arguments, env in runs:
        if status := run([python, *arguments], env=env).returncode:
            sys.exit(f"{name}: python {shlex.join(arguments)} ended with {status}")


if __name__ == "__main__":
    main()
