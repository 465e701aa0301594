"""Compiles HIP and CUDA source with NVRTC."""

import re
import tempfile
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from hsastream.abi.usage import Usage
from hsastream.backends.cuda import binary, ptx, rpc, unmarked, variables
from hsastream.backends.cuda.driver import DriverError
from hsastream.backends.cuda.toolkit import Toolkit, find_toolkit
from hsastream.compiler.base import Image
from hsastream.compiler.cache import compile_cached
from hsastream.compiler.headers import real_headers
from hsastream.compiler.includes import Untraceable, reachable_headers
from hsastream.compiler.options import FOLDER_OPTIONS, FOR_NVRTC, Options, parse
from hsastream.compiler.rtc import RtcCompiler, all_headers, prelude_of, read_source
from hsastream.compiler.source import full_text
from hsastream.errors import CompileError

_LOGIC = ("variables", "compiler", "ptx", "rpc", "unmarked")
_ARCH_OPTIONS = ("-arch", "--gpu-architecture")
# The toolkit's headers of these names come before ours.
_FROM_TOOLKIT = (
    *("cooperative_groups.h", "cooperative_groups/reduce.h", "cooperative_groups/scan.h"),
)
# These are included through a header of ours, which keeps the user's macros from them.
_SHIELDED = (
    *("cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h", "cuComplex.h", "mma.h", "cuda_pipeline.h"),
    *("cuda/atomic", "cuda/barrier", "cuda/pipeline"),
)
_CUB = "cub/block/"  # ours would hide the real ones, in the toolkit or in the user's folders
_CHANGED = re.compile(r"^<macro (\w+)>\(\d+\): (?:catastrophic )?error", re.MULTILINE)
_NO_CALLS = (
    f'\nextern "C" __device__ long long {rpc.CALL}(unsigned, unsigned{", long long" * 6})'
    "{ return -1; }\n"
)
_LIKELY_RPC = re.compile(r"\b(printf|assert|hs_call)\s*\(")


def _real_headers(options: Options) -> dict[str, str]:
    """CUB's own `cub.cuh` refuses NVRTC. Ours leads to the real collectives beside it."""
    real = real_headers(options)
    if f"{_CUB}block_reduce.cuh" in real:
        real.pop("cub/cub.cuh", None)
    return real


def _shielded(headers: Mapping[str, str], options: Options) -> Mapping[str, str]:
    """The headers, out of reach of the user's macros.

    NVRTC has no `push_macro`, so each is defined again afterwards. That would be wrong for one that
    the source has changed, so the compiler first checks that, with an error that `_CHANGED` reads.
    """
    macros = {name: text for name, text in options.macros.items() if "#define" in text}
    if not macros:
        return headers
    hide = "#pragma nv_diag_error 47\n"  # a macro is defined again, in other words
    for name, text in macros.items():
        definition = text[text.index("#define") :]
        hide += f'#line 1 "<macro {name}>"\n#ifndef {name}\n#error\n#endif\n{definition}'
        hide += f"#undef {name}\n"
    hide += "#pragma nv_diag_suppress 47\n"
    restore = "".join(macros.values())
    return {
        name: f"#ifdef HS_SHIELDED\n#line 1\n{text}\n#else\n#define HS_SHIELDED\n{hide}"
        f'#line 1 "{name}"\n{text}\n#undef HS_SHIELDED\n{restore}#endif\n'
        for name, text in headers.items()
    }


class _Nvrtc(RtcCompiler):
    """Makes a cubin, or PTX for the driver to finish when the GPU is newer than NVRTC."""

    prefix = "nvrtc"
    is_nvidias = True
    listing, always_lists = "PTX", True

    def __init__(self, capability: int, driver_version: int) -> None:
        self._capability, self._driver_version = capability, driver_version
        self.prelude = prelude_of("cuda")

    @cached_property
    def headers(self) -> Mapping[str, str]:
        """NVRTC has no `#include_next`, so ours reach the toolkit's as `<hs_vendor/NAME>`."""
        ours = {name: text for name, text in all_headers().items() if not name.startswith(_CUB)}
        vendor = {
            name: f'#include "{folder / name}"\n'
            for folder in reversed(self._toolkit.includes)
            for name in (*ours, *_FROM_TOOLKIT, *_SHIELDED)
            if (folder / name).is_file()
        }
        direct = {
            name: vendor[name] for name in vendor if name in _FROM_TOOLKIT or name not in ours
        }
        return ours | direct | {f"hs_vendor/{name}": text for name, text in vendor.items()}

    @cached_property
    def _toolkit(self) -> Toolkit:
        return find_toolkit(self._driver_version)

    @property
    def output(self) -> str:  # type: ignore[override]
        return "CUBIN" if self._capability in self._toolkit.capabilities else "PTX"

    @property
    def identity(self) -> str:
        """The toolkit's headers can be upgraded apart from NVRTC, which renews their folders."""
        folders = [folder.stat().st_mtime_ns for folder in self._toolkit.includes]
        return repr((super().identity, folders))

    def library_path(self) -> str:
        return str(self._toolkit.library)

    def target_options(self, options: Options) -> list[str]:
        command = [flag.replace("-std=gnu++", "-std=c++") for flag in options.flags]
        if not any(flag.startswith(_ARCH_OPTIONS) for flag in command):
            command.append(f"-arch={self._architecture()}")
        if not any(flag.startswith("-std") for flag in command):
            command.append("-std=c++17")
        folders = [*(("-isystem", str(path)) for path in self._toolkit.includes), *options.folders]
        folders.sort(key=lambda pair: FOLDER_OPTIONS.index(pair[0]))
        return [*command, *(f"-I{folder}" for _, folder in folders)]

    def probe_options(self) -> list[str]:
        """Making the code a second time would double the wait."""
        return ["-fdevice-syntax-only"] if self.version() >= (12, 4) else []

    def compile(self, source: str, options: Sequence[str]) -> Image:
        """Plain functions become device functions only if need be, since variables would too."""
        parsed = parse(options, FOR_NVRTC)
        try:
            files = reachable_headers(source, options)
        except Untraceable:
            files = {}
        while True:
            try:
                return self._compile_unmarked(source, parsed, files)
            except CompileError as error:
                if changed := parsed.macros.keys() & _CHANGED.findall(str(error)):
                    # Such a macro stays in sight of the headers, as one of the source's own does.
                    parsed.macros |= {name: f"#undef {name}\n" for name in changed}
                elif "-default-device" in str(error) and "-default-device" not in parsed.flags:
                    parsed.flags.append("-default-device")
                else:
                    raise

    def _compile_unmarked(
        self, source: str, options: Options, files: Mapping[Path, bytes]
    ) -> Image:
        if not any(data.startswith(BOM_UTF8) for data in files.values()):
            return self._compile_beside(source, options, files)
        with tempfile.TemporaryDirectory(prefix="hsastream-") as root:
            unmarked.mirror(Path(root), files)
            options = replace(
                options,
                folders=[(kind, f"{root}{Path(path).resolve()}") for kind, path in options.folders],
                opening=unmarked.moved(Path(root), options.opening, files),
            )
            source = unmarked.moved(Path(root), source, files)
            try:
                image = self._compile_beside(source, options, files)
            except CompileError as error:
                raise CompileError(str(error).replace(root, "")) from None
            return replace(image, log=image.log.replace(root, ""))

    def _compile_beside(self, source: str, options: Options, files: Mapping[Path, bytes]) -> Image:
        """A header in memory would hide a namesake beside the source, so it goes to disk."""
        names = {path.name for path in files}
        headers = _shielded({**self.headers, **_real_headers(options)}, options)
        hiding = {name: text for name, text in headers.items() if name in names}
        if not hiding:
            return self._compile(source, options, headers)
        with tempfile.TemporaryDirectory(prefix="hsastream-") as folder:
            for name, text in hiding.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            rest = {name: text for name, text in headers.items() if name not in hiding}
            options = replace(options, folders=[("-iquote", folder), *options.folders])
            return self._compile(source, options, rest)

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

    def usage_of(self, code: bytes, listed: Callable[[list[str]], bytes]) -> Usage:
        return variables.usage_in(listed([])) if self.output != self.listing else {}

    def variable_names(self, code: bytes) -> list[str]:
        return binary.variable_names(code)


class _PtxCompiler(_Nvrtc):
    output = "PTX"

    def target_options(self, options: Options) -> list[str]:
        command = super().target_options(options)
        real = rf"^((?:{'|'.join(_ARCH_OPTIONS)})[= ]+)?sm_"
        return [re.sub(real, r"\1compute_", option) for option in command]


class DirectCompiler(_Nvrtc):
    """Leaves printf and assert to the driver. The probes tell which kernels print or call the host.

    Such a kernel has one under `RPC_VARIABLE` and its name, which is the value of its `Rpc`.
    """

    def __init__(self, capability: int, driver_version: int) -> None:
        super().__init__(capability, driver_version)
        self._to_ptx = _PtxCompiler(capability, driver_version)

    @cached_property
    def identity(self) -> str:
        logic = [read_source(f"backends/cuda/{name}.py") for name in _LOGIC]
        return repr(("direct", super().identity, logic))

    def compile(self, source: str, options: Sequence[str]) -> Image:
        try:
            image = super().compile(source, options)
            calls = rpc.CALL.encode() in image.code
        except CompileError as error:
            if not (calls := rpc.CALL in str(error)):  # as an unresolved function
                raise
        if calls:  # so that the source's other kernels can be used
            image = super().compile(source + _NO_CALLS, options)
        elif rpc.PRINTF.encode() not in image.code:
            return image
        needs = rpc.needs(binary.ptx_text(self._to_ptx.compile(source, options).code))
        notes = {rpc.RPC_VARIABLE + name: str(each.value) for name, each in needs.items()}
        return replace(image, probes={**image.probes, **notes})


class NvrtcCompiler(_Nvrtc):
    """Code that uses RPC goes by way of PTX, which is rewritten and then given to `assemble`."""

    def __init__(
        self, capability: int, driver_version: int, assemble: Callable[[bytes], bytes]
    ) -> None:
        super().__init__(capability, driver_version)
        self._assemble, self._to_ptx = assemble, _PtxCompiler(capability, driver_version)

    @cached_property
    def identity(self) -> str:
        rewriting = [read_source(f"backends/cuda/{name}.py") for name in _LOGIC]
        return repr((super().identity, self._driver_version, rpc.services_source(), rewriting))

    def compile(self, source: str, options: Sequence[str]) -> Image:
        """The guess from the source only decides which way is tried first."""
        if not _LIKELY_RPC.search(full_text(source)):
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
        return replace(image, code=self._finish(connected.decode("latin-1")))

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
