"""HIP source to a code object, through hiprtc."""

import ctypes
import re
from collections.abc import Sequence
from pathlib import Path

from hsastream.abi import code_object
from hsastream.abi.target import Target
from hsastream.backends.base import Image
from hsastream.backends.hsa.comgr import known_processors, load_comgr
from hsastream.backends.hsa.libraries import open_library
from hsastream.backends.loader import loaded_path
from hsastream.backends.rtc import RtcCompiler, all_headers, prelude_of, read_source
from hsastream.errors import CompileError, DeviceUnavailable

LIBRARY_NAMES = ("libhiprtc.so", "libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5")

_RELEASE = """
#define QUOTE(x) #x
#define TEXT(x) QUOTE(x)
__device__ char release[] = "HIP " TEXT(HIP_VERSION_MAJOR) "." TEXT(HIP_VERSION_MINOR) "."
    TEXT(HIP_VERSION_PATCH) ", clang " TEXT(__clang_major__);
"""


class HiprtcCompiler(RtcCompiler):
    prefix = "hiprtc"
    output = "Code"

    def __init__(self, target: Target) -> None:
        self._target = target
        self.prelude = prelude_of("hsa")
        own = dict.fromkeys(("hip/hip_fp16.h", "cuda_fp16.h"), "\n")
        own |= dict.fromkeys(("hip/hip_bf16.h", "cuda_bf16.h"), read_source("backends/hsa/bf16.h"))
        headers = all_headers(own)
        headers["hsastream/rpc.h"] += read_source("backends/hsa/call.h")
        self.headers = headers

    def library_path(self) -> str:
        try:
            library = open_library(LIBRARY_NAMES)
        except OSError as error:
            raise CompileError(
                f"compiling source for an AMD GPU needs hiprtc, but {error}. Install ROCm's HIP "
                "runtime, or load a code object that was built elsewhere."
            ) from error
        except DeviceUnavailable as error:
            raise CompileError(f"compiling source for an AMD GPU needs hiprtc: {error}") from error
        return str(loaded_path(library))

    def comgr(self) -> ctypes.CDLL:
        """*Blocking.* Must come before hiprtc's first program."""
        hiprtc = Path(self.library_path())
        try:
            return load_comgr(hiprtc)
        except (OSError, DeviceUnavailable) as error:
            raise CompileError(f"{hiprtc} needs the comgr library of its ROCm: {error}") from error

    def compile(self, source: str, options: Sequence[str]) -> Image:
        self._check_target()
        return super().compile(source, options)

    def release(self) -> str:
        """*Blocking.* From its macros, since `hiprtcVersion` does not follow HIP's releases."""
        self._check_target()
        code, _ = self._run(_RELEASE, self.target_options(()), [])
        found = re.search(rb"HIP [^\0]*, clang \d+", code)
        return found[0].decode() if found else "an unknown release"

    def _check_target(self) -> None:
        if self._target.processor not in known_processors(comgr := self.comgr()):
            raise CompileError(
                f"{loaded_path(comgr)} cannot compile for {self._target.processor}. Install a ROCm "
                "that supports this GPU, or load a code object that was built elsewhere."
            )

    def target_options(self, options: Sequence[str]) -> list[str]:
        return [f"--offload-arch={self._target}", "-O3", "-std=c++17", *options]

    def kernel_names(self, code: bytes) -> list[str]:
        return list(code_object.parse(code).kernels)
