"""Finds NVRTC, and the CUDA headers that go with it."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cffi import FFI

from hsastream.errors import CompileError

_NAMES = ("libnvrtc.so.13", "libnvrtc.so.12")
_DECLARATIONS = """
int nvrtcGetNumSupportedArchs(int *count);
int nvrtcGetSupportedArchs(int *capabilities);
typedef struct { const char *file; void *base; const char *symbol; void *address; } Dl_info;
int dladdr(void *address, Dl_info *info);
"""
_KEEP = os.RTLD_NOW | os.RTLD_NODELETE


@dataclass(frozen=True)
class Toolkit:
    library: Path
    capabilities: tuple[int, ...]  # that it compiles for: 90 for sm_90
    includes: tuple[Path, ...]


def find_toolkit(driver_version: int) -> Toolkit:
    """*Blocking.* The first NVRTC whose code the driver can load: none of a later major version."""
    ffi = FFI()
    ffi.cdef(_DECLARATIONS)
    major = driver_version // 1000
    names = [name for name in _NAMES if int(name.rpartition(".")[2]) <= major]
    files = [root / lib / name for root in _roots() for lib in ("lib64", "lib") for name in names]
    for candidate in (*names, *map(str, files)):
        try:
            library = ffi.dlopen(candidate, _KEEP)
        except OSError:
            continue
        return _describe(ffi, library)
    package = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
    raise CompileError(
        f"compiling for an NVIDIA GPU needs {' or '.join(names)}, which is not on the loader's "
        f"path, under CUDA_PATH, CUDA_HOME or /usr/local/cuda; run: pip install {package}"
    )


def _roots() -> Iterator[Path]:
    """The folders that may hold a `lib` and an `include`."""
    yield from (Path(root) for name in ("CUDA_PATH", "CUDA_HOME") if (root := os.getenv(name)))
    yield Path("/usr/local/cuda")
    for folder in sys.path:
        yield from (Path(folder, "nvidia", wheel) for wheel in ("cu13", "cuda_nvrtc"))


def _describe(ffi: Any, library: Any) -> Toolkit:
    place, count = ffi.new("Dl_info *"), ffi.new("int *")
    ffi.dlopen(None).dladdr(ffi.cast("void *", library.nvrtcGetSupportedArchs), place)
    path = Path(os.fsdecode(ffi.string(place.file))).resolve()
    # NVRTC opens this by name when it first compiles, and does not always look beside itself.
    for builtins in path.parent.glob("libnvrtc-builtins.so.*.*"):
        ffi.dlopen(str(builtins), _KEEP)
    if status := library.nvrtcGetNumSupportedArchs(count):
        raise CompileError(f"nvrtcGetNumSupportedArchs of {path} failed with status {status}")
    capabilities = ffi.new("int[]", count[0])
    if status := library.nvrtcGetSupportedArchs(capabilities):
        raise CompileError(f"nvrtcGetSupportedArchs of {path} failed with status {status}")
    return Toolkit(path, tuple(capabilities), _includes(path.parent.parent))


def _includes(home: Path) -> tuple[Path, ...]:
    """NVRTC's own installation comes first. CUDA 12's wheels keep the headers in its neighbours."""
    roots = (home, home.parent / "cuda_runtime", home.parent / "cuda_cccl", *_roots())
    folders = [root / "include" / part for root in roots for part in ("", "cccl")]
    found = (
        next((folder for folder in folders if (folder / header).exists()), None)
        for header in ("cuda_fp16.h", "crt/mma.h", "cuda/std/type_traits")
    )
    return tuple(dict.fromkeys(folder for folder in found if folder))
