"""HIP source to a code object, through hiprtc."""

import ctypes
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from hsastream.abi.elf import MAGIC
from hsastream.abi.usage import Usage
from hsastream.amdgpu import code_object, variables
from hsastream.amdgpu.target import Target
from hsastream.backends.hsa import vectors
from hsastream.backends.hsa.comgr import known_processors, load_comgr
from hsastream.backends.hsa.libraries import open_library
from hsastream.compiler.base import Image
from hsastream.compiler.headers import real_headers
from hsastream.compiler.includes import listed_headers
from hsastream.compiler.loader import loaded_path
from hsastream.compiler.options import FOR_CLANG, Options, parse
from hsastream.compiler.rtc import RtcCompiler, all_headers, prelude_of, read_source
from hsastream.compiler.source import name_of
from hsastream.errors import CompileError, DeviceUnavailable

LIBRARY_NAMES = ("libhiprtc.so", "libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5")

_SPELLINGS = {
    **FOR_CLANG,
    **{name: (*FOR_CLANG[name], "-fapprox-func") for name in FOR_CLANG if "use_fast_math" in name},
    "-ftz=true": ("-fgpu-flush-denormals-to-zero",),
    "-prec-div=true": (*FOR_CLANG["-prec-div=true"], "-fno-approx-func"),
    "-prec-sqrt=true": ("-fno-approx-func",),
}
# hiprtc passes no option to its linker. Given -fgpu-rdc it does not link, and returns what clang
# wrote, which the other options make an object with a relocation for every reference.
_UNLINKED = "-fgpu-rdc -fno-gpu-rdc -Xclang -emit-obj -ffunction-sections -fdata-sections"
_RELEASE = """
#define QUOTE(x) #x
#define TEXT(x) QUOTE(x)
__device__ char release[] = "HIP " TEXT(HIP_VERSION_MAJOR) "." TEXT(HIP_VERSION_MINOR) "."
    TEXT(HIP_VERSION_PATCH) ", clang " TEXT(__clang_major__);
"""


class HiprtcCompiler(RtcCompiler):
    prefix = "hiprtc"
    output = "Code"
    listing = "Bitcode"

    def __init__(self, target: Target) -> None:
        self._target = target
        self.prelude = prelude_of("hsa") + read_source("backends/hsa/warps.h")
        self._headers = all_headers()
        self._headers["hsastream/rpc.h"] += read_source("backends/hsa/call.h")

    @property
    def headers(self) -> Mapping[str, str]:
        return self._headers

    @property
    def identity(self) -> str:
        logic = [read_source(f"backends/hsa/{name}.py") for name in ("vectors", "compiler")]
        return repr((super().identity, logic, read_source("amdgpu/variables.py")))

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
        """Plain functions become device functions only if need be, since it alters overloading."""
        self._check_target()
        parsed = parse(options, _SPELLINGS)
        if vectors.may_define_operators(source, options) and not self._vectors_give_way:
            raise CompileError(
                f"{name_of(source)}: with the hiprtc of {self.release()}, HIP's operators for "
                "float2 and the like may run in place of a source's own. Write the source's "
                "operators as named functions, or load a code object that was built elsewhere."
            )
        try:
            return self._compile_listed(source, parsed)
        except CompileError as error:
            if "__host__ function" not in str(error):
                raise
            parsed.opening += "#pragma clang force_cuda_host_device begin\n"
            try:
                return self._compile_listed(source, parsed)
            except CompileError as later:
                raise (error if "cannot overload" in str(later) else later) from None

    @contextmanager
    def _amended_folder(self) -> Iterator[str]:
        """A temporary one, with our copy of hiprtc's header."""
        with tempfile.TemporaryDirectory(prefix="hsastream-") as folder:
            if amended := vectors.amended_header(Path(self.library_path())):
                Path(folder, vectors.BUILT_IN_HEADER).write_bytes(amended)
            yield folder

    @cached_property
    def _vectors_give_way(self) -> bool:
        with self._amended_folder() as folder:
            command = self.target_options(Options(folders=[("-iquote", folder)]))
            try:
                self._run(vectors.PROOF, [], command, {})
            except CompileError:
                return False
        return True

    def _compile_listed(self, source: str, options: Options) -> Image:
        with self._amended_folder() as folder:
            rule = Path(folder, "rule")
            listing = replace(options, flags=[*options.flags, "-MD", f"-MF{rule}"])
            listing.folders = [("-iquote", folder), *options.folders]
            texts = {**self.headers, **real_headers(options)}
            headers = {name: options.shield(text) for name, text in texts.items()}
            image = self._compile(source, listing, headers)
            return replace(image, includes=listed_headers(rule))

    def release(self) -> str:
        """*Blocking.* From its macros, since `hiprtcVersion` does not follow HIP's releases."""
        self._check_target()
        code = self._run(_RELEASE, [], self.target_options(Options()), {}).code
        found = re.search(rb"HIP [^\0]*, clang \d+", code)
        return found[0].decode() if found else "an unknown release"

    def _check_target(self) -> None:
        if self._target.processor not in known_processors(comgr := self.comgr()):
            raise CompileError(
                f"{loaded_path(comgr)} cannot compile for {self._target.processor}. Install a ROCm "
                "that supports this GPU, or load a code object that was built elsewhere."
            )

    def target_options(self, options: Options) -> list[str]:
        ours = [f"--offload-arch={self._target}", "-O3", "-std=c++17", "-Wno-register"]
        ours.append("-cuid=hsastream")  # or names would depend on the command line
        return [*ours, *options.folder_flags(), *options.flags]

    def kernel_names(self, code: bytes) -> list[str]:
        return list(code_object.parse(code).kernels)

    def usage_of(self, code: bytes, listed: Callable[[list[str]], bytes]) -> Usage:
        parsed = code_object.parse(code)
        if not variables.references(code, parsed).variables:
            return {}
        try:
            unlinked = listed(_UNLINKED.split())
        except CompileError:  # this hiprtc links regardless, which only costs overlap
            return {}
        return variables.usage_in(unlinked, parsed) if unlinked.startswith(MAGIC) else {}

    def variable_names(self, code: bytes) -> list[str]:
        return list(code_object.parse(code).variables)


class PlainCompiler(HiprtcCompiler):
    """For our own kernels, which need no prelude and no probes, and so take one pass."""

    @property
    def identity(self) -> str:
        return f"plain {super().identity}"

    def compile(self, source: str, options: Sequence[str]) -> Image:
        self._check_target()
        return Image(self._run(source, [], [*self.target_options(Options()), *options], {}).code)
