"""Builds the library on demand."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

from hsastream.backends.cpu.program import TABLE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
_BUILD, _NATIVE = ROOT / "build" / "fake_cuda", ROOT / "hsastream" / "native"
_FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Wextra", "-Werror"),
    *("-fPIC", "-shared", "-pthread", "-fvisibility=hidden", f'-DKERNEL_TABLE="{TABLE}"'),
    "-Wl,-Bsymbolic",  # the real driver may be in the process too
)
_SANITIZERS = {"__tsan_init": "-fsanitize=thread", "__asan_init": "-fsanitize=address"}


class BuildError(Exception):
    """The fake driver cannot be built on this machine."""


@cache
def library() -> Path:
    """It takes this process's sanitizer, which then sees what a stream does and what orders it."""
    process = ctypes.CDLL(None)
    flags = [*_FLAGS, *(flag for name, flag in _SANITIZERS.items() if hasattr(process, name))]
    units = [*sorted(HERE.glob("driver/*.c")), _NATIVE / "cpu" / "worker.c"]
    headers = sorted([*HERE.glob("driver/*.h"), *_NATIVE.glob("*/*.h")])
    content = repr([flags, *(path.read_bytes() for path in (*units, *headers))])
    built = _BUILD / f"libfakecuda-{hashlib.sha256(content.encode()).hexdigest()[:16]}.so"
    _BUILD.mkdir(parents=True, exist_ok=True)
    with (_BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            fresh = built.with_suffix(".new")
            _compile(["cc", *flags, "-I", _NATIVE, *units, "-o", fresh, "-ldl"])
            fresh.replace(built)
    return built


def _compile(command: list[str | Path]) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        result = subprocess.run(command, capture_output=True, text=True, env=variables)
    except OSError as error:
        raise BuildError(f"the fake driver needs a C compiler named cc: {error}") from error
    if result.returncode:
        raise BuildError(f"cannot build the fake driver:\n{result.stderr}")
