"""Builds AMD kernels for tests. A missing tool skips the test, or fails it under CI=true."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import pytest

from tests import vgpu

ROOT = Path(__file__).parents[1]
DEVICE_LIBS = Path("/usr/lib/x86_64-linux-gnu/amdgcn/bitcode")
OPENMP_RUNTIME = Path("/usr/lib/llvm-19/lib/libomptarget-amdgpu-gfx90a.bc")
CLANG_ARCH = "gfx90a"  # Debian's device libraries have no gfx942

_HIP_PRELUDE = """
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
extern "C" __device__ int printf(const char *, ...);
"""
# Debian keeps __printf_alloc in opencl.bc, which HIP does not link by itself.
_BUFFERED_LIBS = "opencl ockl oclc_isa_version_90a oclc_wavefrontsize64_on oclc_abi_version_{}00"

# A generic-mode kernel comes to call these only after the linker has chosen what to keep.
_OPENMP_KEPT = """
    barrier_simple_generic kernel_parallel kernel_end_parallel get_warp_size
    barrier_simple_spmd get_hardware_num_threads_in_block get_hardware_thread_id_in_block
"""
# Debian packages no device runtime for clang 22. These let its code use LLVM 19's.
_OPENMP_22_ON_19 = """
const __attribute__((address_space(4))) int __oclc_ABI_version = 600;
void __kmpc_parallel_51(void *, int, int, int, int, void *, void *, void *, long);
void __kmpc_parallel_60(void *place, int thread, int condition, int threads, int bind, void *body,
                        void *wrapper, void *shared, long count, int strict) {
    __kmpc_parallel_51(place, thread, condition, threads, bind, body, wrapper, shared, count);
}
"""

_HIPRTC = """
import sys
from pathlib import Path
from hsastream.amdgpu.target import Target
from hsastream.backends.hsa.compiler import HiprtcCompiler
from hsastream.compiler.cache import compile_cached

source, output, arch, *options = sys.argv[1:]
image = compile_cached(HiprtcCompiler(Target(arch)), Path(source).read_text(), options)
Path(output).write_bytes(image.code)
"""
_TRITON = """
import pathlib, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

source = ASTSource({kernel}, {signature!r})
built = triton.compile(source, GPUTarget("hip", {arch!r}, 64), {{"num_warps": 1}})
pathlib.Path(sys.argv[1]).write_bytes(built.asm["hsaco"])
"""


def missing(what: str) -> NoReturn:
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def corpus(name: str) -> bytes:
    """A binary that was built elsewhere. Without the folder this skips, also in CI."""
    if not (folder := os.environ.get("HSASTREAM_CORPUS")):
        pytest.skip("HSASTREAM_CORPUS names no folder of prebuilt code objects")
    return Path(folder, name).read_bytes()


_built: dict[str, bytes] = {}


def _build(name: str, source: str, *commands: list[str], env: dict | None = None) -> bytes:
    """Runs the commands beside the source, and returns the file `out` that they leave."""
    if (key := repr((name, source, commands))) in _built:
        return _built[key]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(source, encoding="utf-8")
        env = dict(env or os.environ, PYTHONPATH=str(ROOT), TRITON_CACHE_DIR=folder)
        for command in commands:
            result = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=100)
            assert result.returncode == 0, result.stderr.decode(errors="replace")
        return _built.setdefault(key, Path(folder, "out").read_bytes())


def _clang(*options: str, libraries: bool = True, release: int = 19) -> list[str]:
    linker = max(release, 19)
    if not (shutil.which(f"clang-{release}") and shutil.which(f"ld.lld-{linker}")):
        missing(f"clang-{release} and lld-{linker}")
    if libraries and not DEVICE_LIBS.is_dir():
        missing("Debian's rocm-device-libs")
    found = f"--rocm-device-lib-path={DEVICE_LIBS}" if libraries else "-nogpulib"
    return [f"clang-{release}", "-O2", found, *options]


def _gcn(version: int, arch: str = CLANG_ARCH) -> list[str]:
    return ["--target=amdgcn-amd-amdhsa", f"-mcpu={arch}", f"-mcode-object-version={version}"]


def clang_knows(processor: str) -> bool:
    command = _clang("--target=amdgcn-amd-amdhsa", "--print-supported-cpus", libraries=False)
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return processor in (result.stdout + result.stderr).split()


def hiprtc(source: str, *options: str, arch: str = "gfx942") -> bytes:
    """As `device.compile` builds it."""
    try:
        env = vgpu.environment()
    except vgpu.RigError as error:
        missing(f"hiprtc: {error}")
    command = [sys.executable, "-c", _HIPRTC, "in.hip", "out", arch, *options]
    return _build("in.hip", source, command, env=env)


def hip(source: str, *, version: int = 5, buffered: bool = False) -> bytes:
    """HIP through clang, with no headers: only `__global__`, `__device__` and printf."""
    options = ["-nogpuinc", "--cuda-device-only", "--no-gpu-bundle-output"]
    options += [f"--offload-arch={CLANG_ARCH}", f"-mcode-object-version={version}"]
    if buffered:
        libraries = _BUFFERED_LIBS.format(version).split()
        options += ["-mprintf-kind=buffered", *(f"--hip-device-lib={n}.bc" for n in libraries)]
    return _build("in.hip", _HIP_PRELUDE + source, _clang(*options, "in.hip", "-o", "out"))


def opencl(
    source: str, *, version: int = 5, implicit_bytes: int | None = None, standard: str = "1.2"
) -> bytes:
    """`implicit_bytes` shortens the block of hidden arguments, as old compilers did."""
    # Without the late link, printf is a stub that prints nothing.
    options = [*_gcn(version), f"-cl-std=CL{standard}", "-Xclang", "-mlink-builtin-bitcode-postopt"]
    text = _build("in.cl", source, _clang(*options, "-S", "-emit-llvm", "in.cl", "-o", "out"))
    module = text.decode()
    if implicit_bytes:
        attribute = f'"amdgpu-implicitarg-num-bytes"="{implicit_bytes}" '
        module = re.sub(r'(?="uniform-work-group-size")', attribute, module)
    return llvm_ir(module, version=version)


def opencl_v3(source: str) -> bytes:
    """OpenCL 1.2 from the last Debian clang that writes version 3, which must name each feature."""
    options = [*_gcn(3), f"-mcpu={CLANG_ARCH}:sramecc+:xnack-", "-cl-std=CL1.2", "-c", "in.cl"]
    link = ["ld.lld-19", "--no-undefined", "-shared", "in.o", "-o", "out"]
    return _build("in.cl", source, _clang(*options, release=15), link)


def llvm_ir(source: str, *, version: int = 5) -> bytes:
    options = [*_gcn(version), "-mllvm", f"--amdhsa-code-object-version={version}"]
    return _build("in.ll", source, _clang(*options, "in.ll", "-o", "out", libraries=False))


def openmp(source: str, release: int = 19) -> bytes:
    """The target regions of a C source, linked with LLVM 19's OpenMP device runtime."""
    if not OPENMP_RUNTIME.is_file():
        missing("Debian's libomp-19-dev")
    options = ["-fopenmp", f"--offload-arch={CLANG_ARCH}", "--offload-device-only", "-emit-llvm"]
    kept = [f"-Wl,-u,__kmpc_{name}" for name in _OPENMP_KEPT.split()]
    version = 6 if release == 22 else 5  # each compiler's default
    link = [*_gcn(version), "-flto", *kept, "in.bc", str(OPENMP_RUNTIME), "-o", "out"]
    if release == 22:
        source = f"#ifdef _OPENMP\n{source}\n#else\n{_OPENMP_22_ON_19}\n#endif\n"
        link.append("in.c")
    commands = [*options, "-c", "in.c", "-o", "in.bc"], link
    return _build("in.c", source, *(_clang(*c, libraries=False, release=release) for c in commands))


def host_library(*units: str) -> bytes:
    """A shared library with a bundle for each of these HIP sources."""
    stub = """struct dim3 { unsigned x, y, z; };
        extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);"""
    source = "".join(f"\n#if UNIT == {i}\n{unit}\n#endif\n" for i, unit in enumerate(units))
    options = ["-nogpuinc", "-fPIC", "-fhip-new-launch-api", f"--offload-arch={CLANG_ARCH}", "-c"]
    objects = [f"{i}.o" for i in range(len(units))]
    commands = [_clang(*options, f"-DUNIT={i}", "in.hip", "-o", o) for i, o in enumerate(objects)]
    link = ["ld.lld-19", "-shared", "--allow-multiple-definition", *objects, "-o", "out"]
    return _build("in.hip", _HIP_PRELUDE + stub + source, *commands, link)


def freestanding(source: str, *options: str, arch: str = CLANG_ARCH, release: int = 19) -> bytes:
    """C++ with no library at all."""
    options = (*_gcn(5, arch), "-ffreestanding", "-fno-exceptions", *options, "in.cpp", "-o", "out")
    return _build("in.cpp", source, _clang(*options, libraries=False, release=release))


def stripped(binary: bytes) -> bytes:
    """Without its local symbols and comments."""
    if not shutil.which("llvm-strip-19"):
        missing("llvm-19")
    return subprocess.run(
        ["llvm-strip-19", "-"], input=binary, capture_output=True, check=True
    ).stdout


def triton(source: str, kernel: str, signature: dict[str, str], arch: str = "gfx942") -> bytes:
    """The `@triton.jit` function `kernel` of a Python source, for groups of one wave."""
    if importlib.util.find_spec("triton") is None:
        missing("the triton package")
    script = source + _TRITON.format(kernel=kernel, signature=signature, arch=arch)
    return _build("build.py", script, [sys.executable, "build.py", "out"])
