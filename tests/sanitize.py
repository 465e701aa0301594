"""Runs the tests that drive our native code, with that code built under a sanitizer.

`python -m tests.sanitize thread|address [PYTEST ARGUMENT...]`. Arguments replace the usual
selection. `address` also checks for undefined behaviour. Everything is built and run in a copy
under `build/`. Any report, from any process, fails the run. Python, ROCr, the virtual GPU and
kernels are not instrumented.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests import vgpu

ROOT = Path(__file__).resolve().parents[1]
COPIED = ("hsastream", "tests", "examples", "benchmarks", "docs")
PARTS = ("core", "cpu", "cuda", "hsa", "launch")

# Each planted fault misuses the real core, so its report also shows which build was imported.
PRELUDE = """
import ctypes
from hsastream.native._core import ffi, lib
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
def address(pointer): return ctypes.c_void_p(int(ffi.cast("uintptr_t", pointer)))
"""
# Native threads, since taking the GIL would order the two.
RACE = """
box, threads = libc.malloc(lib.hs_mailbox_size()), [ctypes.c_void_p(), ctypes.c_void_p()]
reset = address(ffi.addressof(lib, "hs_mailbox_reset"))
for thread in threads:
    libc.pthread_create(ctypes.byref(thread), None, reset, ctypes.c_void_p(box))
for thread in threads:
    libc.pthread_join(thread, None)
"""
OVERFLOW = "lib.hs_mailbox_answer(libc.malloc(128), 0, 7)"
MISALIGNED = "lib.hs_mailbox_answer(libc.malloc(lib.hs_mailbox_size() + 1) + 1, 0, 7)"


class Sanitizer(NamedTuple):
    checks: str
    runtime: str
    planted: dict[str, str]  # by the words that its report must have
    suites: list[str]


# Our threads, rings and mailboxes at work. Tests of a compiler would show a sanitizer nothing.
THREADED = [
    *("api/test_streams", "debug/test_checking", "graphs/test_graphs", "interop/test_external"),
    *(f"engine/test_{name}" for name in ("faults", "random_failures", "random_programs")),
    *("engine/test_leftovers", "engine/test_recall", "interop/test_cancelling"),
    *(f"runtime/test_{name}" for name in ("cancellation", "polling", "process", "rpc")),
    *("transfers/test_buffers", "transfers/test_several_devices"),
    *(f"backends/faked/test_{name}" for name in ("batching", "borrowed", "calls", "tensors")),
]
# The rest of the launch path, which runs on the loop's thread alone.
LAUNCHING = [
    *("args/test_arguments", "args/test_bound", "graphs/test_graph_values"),
    *(f"engine/test_{name}" for name in ("globals", "interruptions", "progress", "resources")),
    *("engine/test_spoiled", "interop/test_dlpack", "interop/test_torch"),
]

SANITIZERS = {
    "thread": Sanitizer("thread", "libtsan.so", {"data race": RACE}, THREADED),
    "address": Sanitizer(
        "address,undefined",
        "libasan.so",
        {"buffer-overflow": OVERFLOW, "misaligned": MISALIGNED},
        THREADED + LAUNCHING,
    ),
}

# A kernel that fails on a fiber jumps back to its thread's stack. This says only that
# AddressSanitizer does not know the fiber's, and any error that follows is still reported.
LEFT_A_FIBER = re.compile(
    r"==\d+==WARNING: ASan is ignoring requested __asan_handle_no_return.*\n"
    r"False positive error reports may follow\nFor details see .*\n"
)

# Native code cannot tell the loops apart, nor why a program ends.
SELECTION = "not (cuda or asyncio or anyio or uvloop or KeyError or sys.exit)"
LEFT_OUT = {
    "runtime/test_process.py::test_a_short_stress": "measures memory",
    "engine/test_faults.py::test_good_faulting_good[fake": "starts a process for each case",
    "backends/faked/test_borrowed.py::test_a_fault_straight_after": "copies 256 MiB",
    "backends/faked/test_borrowed.py::test_other_streams_follow": "copies 2 GiB",
    "runtime/test_rpc.py::test_memory_stays_bounded_under_a_flood": "measures memory",
}


def make_copy(sanitizer: Sanitizer, copy: Path) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    for name in COPIED:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    for path in (ROOT / "pyproject.toml", *ROOT.glob("*.md")):
        shutil.copy(path, copy)
    for name in ("build", "bin", "reports"):
        (copy / name).mkdir()
    for name in ("test-cache", "vgpu", "fake_cuda"):  # the plain run's folders will do
        (ROOT / "build" / name).mkdir(mode=0o700, exist_ok=True)
        (copy / "build" / name).symlink_to(ROOT / "build" / name)
    flags = f"-fsanitize={sanitizer.checks} -g -fno-omit-frame-pointer"
    command = [sys.executable, "hsastream/native/build.py"]
    # GCC's shared libubsan hands its log's path to libasan, and then itself writes to stderr.
    linking = f"{flags} -static-libubsan -Wl,--exclude-libs,libubsan.a"
    variables = dict(os.environ, CFLAGS=flags, LDFLAGS=linking)
    builds = [subprocess.Popen([*command, part], cwd=copy, env=variables) for part in PARTS]
    if any([build.wait() for build in builds]):  # noqa: C419 (all must end)
        sys.exit("sanitize: the build failed")


def spare_the_compilers(folder: Path) -> None:
    """They would inherit the sanitizer's runtime, which only slows them."""
    for name in ("cc", "c++"):
        if real := shutil.which(name):
            script = (
                f'#!/bin/sh\nexec env -u LD_PRELOAD -u LD_LIBRARY_PATH {shlex.quote(real)} "$@"\n'
            )
            (folder / name).write_text(script)
            (folder / name).chmod(0o755)


def environment(sanitizer: Sanitizer, copy: Path) -> dict[str, str]:
    query = ["cc", f"-print-file-name={sanitizer.runtime}"]
    runtime = subprocess.check_output(query, text=True).strip()
    variables = vgpu.environment()
    common = f'log_path="{copy}/reports/report":allocator_may_return_null=1'
    return variables | {
        "LD_PRELOAD": f"{runtime}:{variables['LD_PRELOAD']}",
        # With `dlopen` intercepted, hiprtc's own search path no longer finds its compiler.
        "LD_LIBRARY_PATH": str(vgpu.rocm_prefix() / "lib"),
        "PATH": f"{copy / 'bin'}{os.pathsep}{variables['PATH']}",
        "PYTHONPATH": str(copy),
        "OPENBLAS_NUM_THREADS": "1",  # or each process that imports NumPy starts a pool that spins
        # Python and ROCr keep memory to the end. LLVM and the cpu backend set signal stacks of
        # their own, which AddressSanitizer would take for its own and unmap when a thread ends.
        "ASAN_OPTIONS": f"{common}:detect_leaks=0:use_sigaltstack=0",
        "UBSAN_OPTIONS": f"{common}:print_stacktrace=1",
        "TSAN_OPTIONS": f'{common}:atexit_sleep_ms=0:suppressions="{copy}/tests/sanitize.supp"',
    }


def take_reports(copy: Path) -> str:
    texts = []
    for path in sorted((copy / "reports").iterdir()):
        texts.append(path.read_text(errors="replace"))
        path.unlink()
    return LEFT_A_FIBER.sub("", "".join(texts))


def check_planted(sanitizer: Sanitizer, copy: Path, variables: dict[str, str]) -> None:
    for words, script in sanitizer.planted.items():
        subprocess.run([sys.executable, "-c", PRELUDE + script], cwd=copy, env=variables)
        report = take_reports(copy)
        if words not in report or "mailbox.c" not in report:
            sys.exit(f"{report}sanitize: a planted fault ({words}) was not reported")
        print(f"sanitize: caught a planted fault ({words})", flush=True)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in SANITIZERS:
        sys.exit(__doc__)
    sanitizer, copy = SANITIZERS[sys.argv[1]], ROOT / "build" / "sanitize" / sys.argv[1]
    make_copy(sanitizer, copy)
    spare_the_compilers(copy / "bin")
    try:
        variables = environment(sanitizer, copy)
    except vgpu.RigError as error:
        sys.exit(f"sanitize: {error}")
    check_planted(sanitizer, copy, variables)
    for name, reason in LEFT_OUT.items():
        print(f"sanitize: leaving out {name}: it {reason}", flush=True)
    command = [sys.executable, "-m", "pytest", "-n", "auto", "--dist", "worksteal"]
    usual = [
        "-m",
        "conformance",
        "-k",
        SELECTION,
        *(f"tests/{name}.py" for name in sanitizer.suites),
    ]
    usual += [f"--deselect=tests/{name}" for name in LEFT_OUT]
    status = subprocess.run(
        [*command, *(sys.argv[2:] or usual)], cwd=copy, env=variables
    ).returncode
    if reports := take_reports(copy):
        sys.exit(f"{reports}sanitize: failed, with the reports above")
    sys.exit(status)


if __name__ == "__main__":
    main()
