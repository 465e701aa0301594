"""Run-time compilation through hiprtc or NVRTC, whose interfaces differ only in their prefix."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from importlib.resources import files
from typing import Any, NamedTuple

from cffi import FFI

from hsastream.abi import usage
from hsastream.compiler import offsets, probe
from hsastream.compiler.base import Compiler, Image
from hsastream.compiler.cache import SHARED_LOGIC
from hsastream.compiler.diagnostics import users_warnings
from hsastream.compiler.headers import read_headers
from hsastream.compiler.options import Options
from hsastream.compiler.scopes import (
    CHOOSER,
    chosen,
    is_bare,
    scoped_names,
    suggested_names,
    unnameable,
)
from hsastream.errors import CompileError
from hsastream.exiting import delaying_exit

_DECLARATIONS = """
int rtcVersion(int *major, int *minor);
const char *rtcGetErrorString(int status);
int rtcCreateProgram(void **program, const char *source, const char *name, int count,
                     const char **headers, const char **names);
int rtcDestroyProgram(void **program);
int rtcAddNameExpression(void *program, const char *expression);
int rtcCompileProgram(void *program, int count, const char **options);
int rtcGetLoweredName(void *program, const char *expression, const char **name);
"""
_GETTER = "int rtcGet{0}Size(void *program, size_t *size); int rtcGet{0}(void *program, char *out);"
_SIGNATURE_KERNEL = "template <class T> __global__ void hs_probe_signature() {}\n"

_MOST_FAILED_PROBES = 8
# Neither compiler has a standard library. They and the preludes declare what kernels use of these.
_BUILT_IN = """
    assert.h cassert float.h cfloat limits.h climits math.h cmath stddef.h cstddef stdio.h cstdio
    stdbool.h stdlib.h cstdlib string.h cstring
"""


def read_source(path: str) -> str:
    """One of the package's own files, by its path below `hsastream/`."""
    return files("hsastream").joinpath(path).read_text(encoding="utf-8")


def all_headers() -> dict[str, str]:
    """What `#include` finds, by name."""
    empty = dict.fromkeys(_BUILT_IN.split(), "\n")
    return {**empty, "algorithm": "#include <hs_algorithm.hpp>\n", **read_headers()}


def prelude_of(backend: str) -> str:
    common = ("compiler/include/hs_macros.h", "compiler/include/hs_libc.h")
    return "".join(map(read_source, (f"backends/{backend}/prelude.h", *common)))


class _Output(NamedTuple):
    code: bytes
    lowered: list[str]  # the linker name of each expression
    log: str
    listing: bytes


def _probe(
    run: Callable[[list[str]], _Output], kernels: dict[str, str], variables: dict[str, str]
) -> dict[str, str]:
    """Takes each symbol with its spelling. What that does not name, is left out.

    It is found by halving, and each try is a compile. So the search among variables is cut short.
    """
    types = {symbol: probe.type_expression(name) for symbol, name in kernels.items()}
    types |= {symbol: probe.variable_expression(name) for symbol, name in variables.items()}
    found: dict[str, str] = {}
    groups, failures = [list(types)] if types else [], 0
    while groups:
        names = groups.pop()
        if names[0] in variables and failures >= _MOST_FAILED_PROBES:
            continue
        doubted = [name for name in names if name in kernels and is_bare(name)]
        expressions = [f"hs_probe_signature<{types[name]}>" for name in names]
        expressions += [f"&{kernels[name]}" for name in doubted]
        try:
            lowered = run(expressions).lowered
        except CompileError:
            failures += names[0] in variables
            mixed = names[0] in kernels and names[-1] in variables
            middle = len(kernels) if mixed else len(names) // 2
            groups += [names[middle:], names[:middle]] if len(names) > 1 else []
            continue
        found.update(zip(names, lowered, strict=False))
        for name, meant in zip(doubted, lowered[len(names) :], strict=True):
            if meant != name:  # a namesake
                del found[name]
    return found


class RtcCompiler(Compiler):
    """Compiles once for the code and the kernels' names, then again with probes for their types."""

    prefix: str  # "hiprtc" or "nvrtc"
    output: str  # what follows "Get" in the call that returns the code: "Code", "CUBIN" or "PTX"
    listing: str  # likewise, for the output that shows what refers to what
    always_lists = False  # whether every compile gives that too
    prelude: str = ""  # goes before the user's source

    @property
    @abstractmethod
    def headers(self) -> Mapping[str, str]:
        """What `#include` finds, by name."""

    @abstractmethod
    def library_path(self) -> str:
        """What to `dlopen`. Raises `CompileError` with advice if there is nothing."""

    @abstractmethod
    def target_options(self, options: Options) -> list[str]:
        """The whole command line, given the user's options."""

    @abstractmethod
    def kernel_names(self, code: bytes) -> list[str]:
        """The linker names of the kernels in the compiler's output."""

    @abstractmethod
    def variable_names(self, code: bytes) -> list[str]:
        """The linker names of its global variables."""

    @abstractmethod
    def usage_of(self, code: bytes, listed: Callable[[list[str]], bytes]) -> usage.Usage:
        """Empty if it has no variables. `listed` compiles a `listing`, with more options."""

    def probe_options(self) -> list[str]:
        """For a compile of which only the lowered names are read."""
        return []

    def version(self) -> tuple[int, int]:
        ffi, _ = self._library
        version = ffi.new("int[2]")
        self._call("Version", version, version + 1)
        return version[0], version[1]

    @property
    def identity(self) -> str:
        ours = (self.prelude, sorted(self.headers.items()), probe.PREAMBLE)
        logic = [read_source(f"compiler/{name}.py") for name in SHARED_LOGIC]
        command = self.target_options(Options())
        return repr((self.library_path(), self.version(), command, ours, logic))

    def _compile(self, source: str, options: Options, headers: Mapping[str, str]) -> Image:
        source = f'\n#line 1 "<options>"\n{options.opening}#line 1 "kernel.hip"\n{source}\n'
        source += f"\n{options.closing}"
        command = [*self.target_options(options), *(flag for flag, _ in options.settings)]
        code, _, log, listing = self._run(self.prelude + source, [], command, headers)
        # Ahead of the user's source, whose macros could break them.
        probes_head = self.prelude + probe.PREAMBLE + CHOOSER + _SIGNATURE_KERNEL
        # With -Werror, a warning about a probe would leave the arguments unchecked.
        quiet = command if "-w" in command else [*command, "-w"]

        def run(expressions: list[str], ending: str = "") -> _Output:
            flags = [*quiet, *self.probe_options()]
            attempt = partial(self._run, expressions=expressions, command=flags, headers=headers)
            try:
                return attempt(probes_head + source + ending)
            except CompileError as error:
                if not offsets.binding_failed(error):
                    raise
            return attempt(probes_head + offsets.WITHOUT_BINDINGS + source + ending)

        kernels = self.kernel_names(code)
        variables = list(filter(probe.is_nameable, self.variable_names(code)))

        def ask(spellings: Mapping[str, str], ending: str = "") -> dict[str, str]:
            return _probe(
                partial(run, ending=ending),
                {name: spellings[name] for name in kernels if name in spellings},
                {name: spellings[name] for name in variables if name in spellings},
            )

        scoped = scoped_names({*kernels, *variables}, source, options.folder_flags())
        probes = ask({name: name for name in (*kernels, *variables)} | scoped)
        probes |= ask({name: name for name in scoped if name not in probes})
        if lost := {name for name in kernels if is_bare(name)} - probes.keys():
            try:
                run(sorted(lost))
            except CompileError as error:
                scoped |= {h.rpartition("::")[2]: h for h in suggested_names(str(error), lost)}
            for name in sorted(lost):
                # In a name expression itself, hiprtc would not see a kernel among overloads.
                address = chosen(scoped.get(name, name))
                ending = f"struct hs_kernel {{ static constexpr auto hs_at = {address}; }};\n"
                if not (overload := ask({name: "*hs_kernel::hs_at"}, ending)):
                    raise unnameable(name)
                probes |= overload

        def listed(more: list[str]) -> bytes:
            again = partial(self._run, self.prelude + source, [], [*quiet, *more], headers)
            return listing or again(self.listing).code

        if found := self.usage_of(code, listed):
            code = usage.attach(code, found)
        return Image(code, probes, log=users_warnings(log, headers))

    @cached_property
    def _library(self) -> tuple[Any, Any]:
        ffi = FFI()
        getters = "".join(map(_GETTER.format, {"ProgramLog", self.output, self.listing}))
        ffi.cdef((_DECLARATIONS + getters).replace("rtc", self.prefix))
        try:
            return ffi, ffi.dlopen(self.library_path(), os.RTLD_NOW | os.RTLD_NODELETE)
        except OSError as error:
            raise CompileError(f"compiling for this device needs {self.prefix}: {error}") from None

    def _function(self, name: str) -> Any:
        return getattr(self._library[1], self.prefix + name)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            reason = self._library[0].string(self._function("GetErrorString")(status)).decode()
            raise CompileError(f"{self.prefix}{name} failed: {reason}")

    def _get(self, program: Any, what: str) -> bytes:
        ffi, _ = self._library
        size = ffi.new("size_t *")
        self._call(f"Get{what}Size", program, size)
        data = ffi.new("char[]", size[0] + 1)
        if size[0]:
            self._call(f"Get{what}", program, data)
        return bytes(ffi.buffer(data, size[0]))

    @delaying_exit()
    def _run(
        self,
        source: str,
        expressions: list[str],
        command: list[str],
        headers: Mapping[str, str],
        output: str | None = None,
    ) -> _Output:
        ffi, _ = self._library
        texts, names, options = (
            [ffi.new("char[]", text.encode(errors="surrogateescape")) for text in group]
            for group in (headers.values(), headers, command)
        )
        handle, lowered = ffi.new("void **"), ffi.new("const char **")
        self._call("CreateProgram", handle, source.encode(), b"main.hip", len(names), texts, names)
        try:
            for expression in dict.fromkeys(expressions):
                self._call("AddNameExpression", handle[0], expression.encode())
            failed = self._function("CompileProgram")(handle[0], len(options), options)
            log = self._get(handle[0], "ProgramLog").decode(errors="replace").strip("\0\n")
            if failed:
                raise CompileError(log or f"{self.prefix} refused the options {command}")
            mangled = []
            for expression in expressions:
                self._call("GetLoweredName", handle[0], expression.encode(), lowered)
                mangled.append(ffi.string(lowered[0]).decode())
            listing = self._get(handle[0], self.listing) if self.always_lists else b""
            return _Output(self._get(handle[0], output or self.output), mangled, log, listing)
        finally:
            self._call("DestroyProgram", handle)
