"""Compiles HIP and CUDA source with NVRTC."""

from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files

from hsastream.backends.cuda import binary
from hsastream.backends.cuda.toolkit import Toolkit, find_toolkit
from hsastream.backends.rtc import RtcCompiler
from hsastream.errors import CompileError

# NVRTC has no standard library. It and prelude.h declare what kernels use of these.
_BUILT_IN = """
    cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h hip/hip_runtime.h
    hip/hip_runtime_api.h assert.h cassert float.h cfloat limits.h climits math.h cmath stddef.h
    cstddef stdint.h cstdint stdio.h cstdio stdlib.h cstdlib string.h cstring
"""
_FROM_LIBCUDACXX = """#pragma once
#include <cuda/std/{}>
namespace std {{ using namespace ::cuda::std; }}
"""
_HEADERS = {
    **dict.fromkeys(_BUILT_IN.split(), "\n"),
    **{name: _FROM_LIBCUDACXX.format(name) for name in ("limits", "type_traits")},
    "hip/hip_fp16.h": "#include <cuda_fp16.h>\n",
    "hip/hip_bf16.h": "#include <cuda_bf16.h>\ntypedef __nv_bfloat16 __hip_bfloat16;\n",
    "hip/hip_cooperative_groups.h": "#include <cooperative_groups.h>\n",
}
_ARCH_OPTIONS = ("-arch", "--gpu-architecture")
# NVRTC always optimises, and refuses the flags that ask other compilers to.
_NEEDLESS_OPTIONS = ("-O1", "-O2", "-O3")


class NvrtcCompiler(RtcCompiler):
    """Makes a cubin, or PTX for the driver to finish when the GPU is newer than NVRTC."""

    prefix = "nvrtc"
    headers = _HEADERS

    def __init__(self, capability: int, driver_version: int) -> None:
        self._capability, self._driver_version = capability, driver_version
        self.prelude = files(__package__).joinpath("prelude.h").read_text(encoding="utf-8")

    @cached_property
    def _toolkit(self) -> Toolkit:
        return find_toolkit(self._driver_version)

    @property
    def output(self) -> str:  # type: ignore[override]
        return "CUBIN" if self._capability in self._toolkit.capabilities else "PTX"

    def library_path(self) -> str:
        return str(self._toolkit.library)

    def target_options(self, options: Sequence[str]) -> list[str]:
        command = [option for option in options if option not in _NEEDLESS_OPTIONS]
        if not any(option.startswith(_ARCH_OPTIONS) for option in options):
            command.append(f"-arch={self._architecture()}")
        if not any(option.startswith(("-std", "--std")) for option in options):
            command.append("-std=c++17")
        return command + [f"-I{folder}" for folder in self._toolkit.includes]

    def _architecture(self) -> str:
        known = self._toolkit.capabilities
        if self._capability in known:
            return f"sm_{self._capability}"
        if older := [capability for capability in known if capability < self._capability]:
            return f"compute_{max(older)}"
        raise CompileError(
            f"{self._toolkit.library} compiles for sm_{min(known)} and later, but this GPU is "
            f"sm_{self._capability}; put the NVRTC of CUDA 12 in its place"
        )

    def kernel_names(self, code: bytes) -> list[str]:
        if not code:
            raise CompileError(
                "expected machine code, but with these options NVRTC made none; "
                f"leave out -dlto, and name a real architecture such as sm_{self._capability}"
            )
        return binary.kernel_names(code)
