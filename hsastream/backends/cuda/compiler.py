"""Compiles HIP and CUDA source with NVRTC."""

import copy
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from hsastream.backends.base import Image
from hsastream.backends.cache import Untraceable, compile_cached, reachable_headers
from hsastream.backends.cuda import binary, ptx, rpc
from hsastream.backends.cuda.driver import DriverError
from hsastream.backends.cuda.toolkit import Toolkit, find_toolkit
from hsastream.backends.rtc import RtcCompiler, all_headers, prelude_of, read_source
from hsastream.errors import CompileError

_FROM_LIBCUDACXX = """#pragma once
#include <cuda/std/{}>
namespace std {{ using namespace ::cuda::std; }}
"""
_HEADERS = {
    **{name: _FROM_LIBCUDACXX.format(name) for name in ("limits", "type_traits")},
    "hip/hip_fp16.h": "#include <cuda_fp16.h>\n",
    "hip/hip_bf16.h": "#include <cuda_bf16.h>\ntypedef __nv_bfloat16 __hip_bfloat16;\n",
    "hip/hip_cooperative_groups.h": "#include <cooperative_groups.h>\n",
}
_ARCH_OPTIONS = ("-arch", "--gpu-architecture")
# NVRTC always optimises, and refuses the flags that ask other compilers to.
_NEEDLESS_OPTIONS = ("-O1", "-O2", "-O3")
_LIKELY_RPC = re.compile(r"\b(printf|assert|hs_call)\s*\(")


def _marked_headers(source: str, options: Sequence[str]) -> dict[Path, str]:
    """The texts after a byte order mark, of the headers that their file's name tells apart."""
    try:
        headers = reachable_headers(source, options)
    except Untraceable:
        return {}
    namesakes = Counter(path.name for path in headers)
    return {
        path: data.decode("utf-8-sig", errors="replace")
        for path, data in headers.items()
        if data.startswith(BOM_UTF8) and namesakes[path.name] == 1
    }


class _Nvrtc(RtcCompiler):
    """Makes a cubin, or PTX for the driver to finish when the GPU is newer than NVRTC."""

    prefix = "nvrtc"

    def __init__(self, capability: int, driver_version: int) -> None:
        self._capability, self._driver_version = capability, driver_version
        self.prelude = prelude_of("cuda")
        self.headers = all_headers(_HEADERS)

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

    def compile(self, source: str, options: Sequence[str]) -> Image:
        """NVRTC refuses a file with a byte order mark, so it gets such headers from memory."""
        try:
            return super().compile(source, options)
        except CompileError as error:
            if "\ufeff" not in str(error) or not (marked := _marked_headers(source, options)):
                raise
        lenient = copy.copy(self)
        lenient.headers = dict(self.headers) | {
            str(Path(*path.parts[start:])): f"{text}\n"
            for path, text in marked.items()
            for start in range(len(path.parts))
        }
        neighbours = [f"-I{path.parent}" for path in marked]
        return RtcCompiler.compile(lenient, source, [*options, *neighbours])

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


class _PtxCompiler(_Nvrtc):
    output = "PTX"

    def target_options(self, options: Sequence[str]) -> list[str]:
        command = super().target_options(options)
        real = rf"^((?:{'|'.join(_ARCH_OPTIONS)})[= ]+)?sm_"
        return [re.sub(real, r"\1compute_", option) for option in command]


class NvrtcCompiler(_Nvrtc):
    """Code that uses RPC goes by way of PTX, which is rewritten and then given to `assemble`."""

    def __init__(
        self, capability: int, driver_version: int, assemble: Callable[[bytes], bytes]
    ) -> None:
        super().__init__(capability, driver_version)
        self._assemble, self._to_ptx = assemble, _PtxCompiler(capability, driver_version)

    @cached_property
    def identity(self) -> str:
        rewriting = [read_source(f"backends/cuda/{name}.py") for name in ("ptx", "rpc")]
        return repr((super().identity, self._driver_version, rpc.services_source(), rewriting))

    def compile(self, source: str, options: Sequence[str]) -> Image:
        """The guess from the source only decides which way is tried first."""
        if not _LIKELY_RPC.search(source):
            try:
                if not rpc.mentioned((image := super().compile(source, options)).code):
                    return image
            except CompileError as error:
                if not rpc.mentioned(str(error).encode()):  # as an unresolved function
                    raise
        image = self._to_ptx.compile(source, options)
        plain = binary.ptx_text(image.code)
        if (connected := self.connect(plain)) == plain:
            return super().compile(source, options)
        return Image(self._finish(connected.decode("latin-1")), image.probes)

    def connect(self, code: bytes) -> bytes:
        """*Blocking.* The PTX, with its printf, assert and host calls going to the mailbox."""
        return rpc.rewrite(code, lambda: self._services)

    @cached_property
    def _services(self) -> bytes:
        """For the oldest GPU that will do, since they join PTX of any age."""
        oldest = min(capability for capability in self._toolkit.capabilities if capability >= 70)
        compiler = _PtxCompiler(oldest, self._driver_version)
        return compile_cached(compiler, rpc.services_source(), ["-rdc=true"]).code

    def _finish(self, text: str) -> bytes:
        """A later NVRTC labels its PTX with a later version, whether or not it uses any of it."""
        version = min(ptx.version(text), ptx.newest_version(self._driver_version))
        try:
            return self._assemble(ptx.with_version(text, version).encode("latin-1"))
        except DriverError as error:
            raise CompileError(f"the driver could not assemble the code: {error}") from None
