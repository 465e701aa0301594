"""HIP source to a code object, through hiprtc."""

from collections.abc import Sequence
from types import MappingProxyType

from hsastream.abi import code_object
from hsastream.abi.code_object import Target
from hsastream.backends.hsa.libraries import loaded_path, open_library
from hsastream.backends.rtc import RtcCompiler
from hsastream.errors import CompileError

LIBRARY_NAMES = ("libhiprtc.so", "libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5")


class HiprtcCompiler(RtcCompiler):
    prefix = "hiprtc"
    output = "Code"
    # hiprtc declares all that these would, and cannot compile the real ones.
    headers = MappingProxyType({"hip/hip_runtime.h": "\n", "cuda_runtime.h": "\n"})

    def __init__(self, target: Target) -> None:
        self._target = target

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
