"""Builds the rig and makes the environment that puts a process on it."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import topology

SOURCES = Path(__file__).resolve().parent
ROOT = SOURCES.parent.parent
BUILD = ROOT / "build" / "vgpu"
LIBRARY = BUILD / "libvgpu.so"
CXX_LIBRARY = "libstdc++.so.6"

# Registers are viewed as several types, and a multiply-add must be fused only where the ISA says.
CFLAGS = [
    *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-ftree-vectorize", "-Wall", "-Wextra", "-Werror"),
    *("-fPIC", "-shared", "-pthread", "-fvisibility=hidden"),
    *("-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-fno-math-errno"),
]

StrPath = str | os.PathLike[str]


class RigError(Exception):
    """The rig cannot be set up on this machine."""


def active() -> bool:
    """Whether this process was started on the rig."""
    return "VGPU_SYSFS" in os.environ and LIBRARY.name in os.environ.get("LD_PRELOAD", "")


def rocm_prefix(rocm: StrPath | None = None) -> Path:
    """Return `rocm`, else `$ROCM_PATH`, else the checkout's `.rocm`, if it holds ROCr."""
    prefix = Path(rocm or os.environ.get("ROCM_PATH") or ROOT / ".rocm").absolute()
    if not (prefix / "include" / "hsa" / "hsa.h").is_file():
        raise RigError(
            f"no ROCm in {prefix} (include/hsa/hsa.h is missing): run `make rocm`, or set ROCM_PATH"
        )
    return prefix


def environment(
    *,
    arch: str = "gfx942",
    gpus: int = 1,
    small_bar: bool = False,
    no_atomics: bool = False,
    queue_slots: int = topology.QUEUE_SLOTS,
    retire_only: bool = False,
    hdp_flush: bool = False,
    drop_interrupts: bool = False,
    record: StrPath | None = None,
    rocm: StrPath | None = None,
) -> dict[str, str]:
    """Return a copy of `os.environ` under which a new process sees the GPUs described.

    The rig is built first if need be. None of these settings is inherited from a caller that is
    on the rig itself, except for the default ROCm prefix.
    """
    files = topology.describe(arch, gpus, small_bar, no_atomics, queue_slots)
    prefix = rocm_prefix(rocm)
    with _build_lock():
        _build_library(prefix)
        sysfs = _write_sysfs(files)
    variables = dict(
        os.environ,
        LD_PRELOAD=_preload_list(prefix),
        ROCM_PATH=str(prefix),
        VGPU_SYSFS=str(sysfs),
        VGPU_ARCH=arch,
        VGPU_GPUS=str(gpus),
    )
    variables.pop("VGPU_RETIRE_ONLY", None)
    variables.pop("VGPU_RECORD", None)
    variables.pop("VGPU_HDP_FLUSH", None)
    variables.pop("VGPU_DROP_INTERRUPTS", None)
    if drop_interrupts:
        variables["VGPU_DROP_INTERRUPTS"] = "1"
    if hdp_flush:
        variables["VGPU_HDP_FLUSH"] = "1"
    if retire_only:
        variables["VGPU_RETIRE_ONLY"] = "1"
    if record is not None:
        variables["VGPU_RECORD"] = str(Path(record).absolute())
    return variables


def _preload_list(prefix: Path) -> str:
    # A prefix may bring a newer C++ library than the system's, which NumPy would load first.
    ours = [path for path in (prefix / "lib" / CXX_LIBRARY, LIBRARY) if path.exists()]
    for path in map(str, ours):
        if " " in path or ":" in path:
            raise RigError(f"LD_PRELOAD cannot hold a path with a space or a colon: {path}")
    inherited = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    others = [entry for entry in inherited if Path(entry).name not in (CXX_LIBRARY, LIBRARY.name)]
    # Ours go last, because a sanitizer's runtime insists on being first.
    return ":".join([*others, *map(str, ours)])


@contextmanager
def _build_lock() -> Iterator[None]:
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def _build_library(prefix: Path) -> None:
    sources = sorted(SOURCES.rglob("*.[ch]"))
    digest = _digest([CFLAGS, *(path.read_bytes() for path in sources)])
    stamp = LIBRARY.with_suffix(".stamp")
    if LIBRARY.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    # Running processes have the old library mapped, so it is replaced, never overwritten.
    fresh = LIBRARY.with_suffix(".new")
    units = [path for path in sources if path.suffix == ".c"]
    includes = ["-I", SOURCES / "include", "-idirafter", prefix / "include"]
    command = ["cc", *CFLAGS, *includes, *units, "-o", fresh, "-lm", "-ldl"]
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise RigError(f"the rig needs a C compiler named cc: {error}") from error
    if result.returncode:
        raise RigError(f"cannot build {LIBRARY.name}:\n{result.stderr}")
    stamp.unlink(missing_ok=True)
    fresh.replace(LIBRARY)
    stamp.write_text(digest)


def _write_sysfs(files: dict[str, str]) -> Path:
    root = BUILD / f"sysfs-{_digest(files)}"
    if not root.exists():
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            fresh = Path(scratch, "sysfs")
            for name, text in files.items():
                (fresh / name).parent.mkdir(parents=True, exist_ok=True)
                (fresh / name).write_text(text)
            shutil.move(fresh, root)
    return root
