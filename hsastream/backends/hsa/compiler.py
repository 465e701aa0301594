"""HIP source to a code object, through hiprtc."""

from collections.abc import Sequence

from hsastream.abi import code_object
from hsastream.abi.target import Target
from hsastream.backends.hsa.libraries import loaded_path, open_library
from hsastream.backends.rtc import RtcCompiler, common_headers, prelude_of, read_source
from hsastream.errors import CompileError

LIBRARY_NAMES = ("libhiprtc.so", "libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5")


class HiprtcCompiler(RtcCompiler):
    prefix = "hiprtc"
    output = "Code"

    def __init__(self, target: Target) -> None:
        self._target = target
        self.prelude = prelude_of("hsa")
        headers = common_headers() | {"hip/hip_fp16.h": "\n", "cuda_fp16.h": "\n"}
        headers["hsastream/rpc.h"] += read_source("backends/hsa/call.h")
        headers["hip/hip_bf16.h"] = headers["cuda_bf16.h"] = read_source("backends/hsa/bf16.h")
        self.headers = headers | {"hs_bf16.hpp": read_source("backends/include/hs_bf16.hpp")}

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
