"""HIP source to a code object, through hiprtc."""

from collections.abc import Sequence
from importlib.resources import files

from hsastream.abi import code_object
from hsastream.abi.target import Target
from hsastream.backends.hsa.libraries import loaded_path, open_library
from hsastream.backends.rtc import RtcCompiler
from hsastream.errors import CompileError

LIBRARY_NAMES = ("libhiprtc.so", "libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5")

# hiprtc and prelude.h declare what kernels use of these. The host's own copies would not compile.
_BUILT_IN = """
    hip/hip_runtime.h hip/hip_runtime_api.h hip/hip_fp16.h cuda.h cuda_runtime.h cuda_runtime_api.h
    cuda_fp16.h device_launch_parameters.h assert.h cassert float.h cfloat limits.h climits math.h
    cmath stddef.h cstddef stdint.h cstdint stdio.h cstdio stdlib.h cstdlib string.h cstring
"""
_HEADERS = dict.fromkeys(_BUILT_IN.split(), "\n")


def _read(path: str) -> str:
    return files("hsastream.backends").joinpath(path).read_text(encoding="utf-8")


class HiprtcCompiler(RtcCompiler):
    prefix = "hiprtc"
    output = "Code"

    def __init__(self, target: Target) -> None:
        self._target = target
        self.prelude = _read("hsa/prelude.h")
        calls = _read("include/hsastream/rpc.h") + _read("hsa/call.h")
        bfloat16 = dict.fromkeys(("hip/hip_bf16.h", "cuda_bf16.h"), _read("hsa/bf16.h"))
        bfloat16["hs_bf16.hpp"] = _read("include/hs_bf16.hpp")
        self.headers = _HEADERS | bfloat16 | {"hsastream/rpc.h": calls}

    def library_path(self) -> str:
        try:
            library = open_library(LIBRARY_NAMES)
        except OSError as error:
            raise CompileError(
                f"compiling source for an AMD GPU needs hiprtc, but {error}. Install ROCm's HIP "
                "runtime, or load a code object that was built elsewhere."
            ) from error
        return str(loaded_path(library))

    def target_options(self, options: Sequence[str]) -> list[str]:
        return [f"--offload-arch={self._target}", "-O3", "-std=c++17", *options]

    def kernel_names(self, code: bytes) -> list[str]:
        return list(code_object.parse(code).kernels)
