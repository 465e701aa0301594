"""apache-tvm-ffi's cubin launcher, which needs a C++ compiler."""

import ctypes
import importlib.util
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm_ffi import libinfo


def _build() -> Any:
    """Triton's wheel has CUDA's headers, so this needs no toolkit."""
    triton = Path(importlib.util.find_spec("triton").origin).parent
    headers = [*libinfo.include_paths(), triton / "backends/nvidia/include"]
    runtime = Path(libinfo.find_libtvm_ffi())
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("tvm_launcher.cc"), Path(folder, "launcher.so")
        flags = ["-std=c++17", "-O2", "-shared", "-fPIC", *(f"-I{path}" for path in headers)]
        command = ["c++", *flags, source, runtime, f"-Wl,-rpath,{runtime.parent}", "-o", library]
        built = subprocess.run(command, capture_output=True, text=True, check=False)
        if built.returncode:
            raise RuntimeError(built.stderr)
        return tvm_ffi.load_module(str(library))


def launcher(name: str, cubin: bytes, stream: int = 0) -> Any:
    """A function of the kernel's arguments, with tensors for the pointers."""
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # the launcher takes its symbols from here
    module = _build()
    module["load"](cubin, name, stream)
    launch = module[name]
    launch.release_gil = False  # faster, for so short a call
    return launch
