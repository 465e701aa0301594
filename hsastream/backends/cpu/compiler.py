"""Compiles HIP and CUDA source with the system's C++ compiler.

A quick first pass finds the kernels' symbols. The second adds a table that describes and runs each.
"""

import hashlib
import json
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import starmap
from pathlib import Path

from hsastream.abi import references
from hsastream.backends.cpu import host, lockstep
from hsastream.backends.cpu.checking import build as checking
from hsastream.backends.cpu.checking.layout import NOTES_SECTION, SHARED_GAP
from hsastream.backends.cpu.program import (
    MAX_GROUP,
    PLAIN_SECTION,
    REFERENCES,
    SHARED_BYTES,
    TABLE,
    VARIABLE_PROBE,
    HostProgram,
)
from hsastream.backends.cpu.symbols import KernelSymbol, Symbols, annotated_bounds
from hsastream.compiler import offsets, probe
from hsastream.compiler.base import Compiler, Image
from hsastream.compiler.cache import SHARED_LOGIC
from hsastream.compiler.demangle import split_function
from hsastream.compiler.diagnostics import users_warnings
from hsastream.compiler.headers import COMMON, read_headers, real_headers
from hsastream.compiler.includes import listed_headers
from hsastream.compiler.options import FOR_CLANG, Options, parse
from hsastream.compiler.scopes import (
    CHOOSER,
    chosen,
    is_bare,
    scoped_names,
    suggested_names,
    unnameable,
)
from hsastream.compiler.source import name_of
from hsastream.errors import CompileError

_HERE = Path(__file__).parent
_INCLUDE, _NATIVE = _HERE / "include", _HERE.parents[1] / "native" / "cpu"

_LOG = "log"  # the file in which a build leaves its warnings

_FLAGS = (
    *("-std=gnu++17", "-O3", "-fPIC", "-pipe", "-fno-exceptions", "-fno-semantic-interposition"),
    "-mcpu=native" if platform.machine() == "aarch64" else "-march=native",
    *("-fno-trapping-math", "-fno-math-errno"),  # or guarded arithmetic is not vectorised
    *("-fno-builtin-printf", "-U_FORTIFY_SOURCE"),  # printf must stay printf, which we define
    "-fno-strict-aliasing",  # kernels habitually read floats as float4
    *("-fno-finite-loops", "-fno-delete-null-pointer-checks"),  # a bug hangs or faults as written
    "-fstack-clash-protection",  # a large frame cannot step over a stack's guard
    "-Wno-register",  # C++17 stands in for earlier standards
    "-Wno-unknown-pragmas",  # GCC unrolls by its own judgement, and does not know `#pragma unroll`
    *("-fno-stack-protector", "-ftls-model=local-dynamic", "-fdiagnostics-color=never"),
)
_GCC_FLAGS = (
    "-fno-gnu-unique",  # or loads would share the statics of templates, and never unload
    "-fno-extern-tls-init",
    *("-ftree-vectorize", "-fvect-cost-model=dynamic", "-fsplit-loops"),  # under -O2 as well
    "--param=vect-max-version-for-alias-checks=40",
    "--param=logical-op-non-short-circuit=0",  # a loop can be split at `a && b`, but not at `a & b`
)
_FIRST_PASS_FLAGS = (
    "-DHS_CPU_FIRST_PASS",
    "-O0",
    "-g0",
    "-fno-lto",
    "-ffunction-sections",
    "-fdata-sections",
)
_LINK_FLAGS = (
    "-shared",
    "-nostartfiles",  # with -ffast-math they would change the process's rounding
    *("-Wl,-z,defs", "-g1"),  # a missing function is reported at the line that calls it
)
_STANDARD = """
    algorithm array assert.h cassert cfloat climits cmath complex cstddef cstdint cstdio cstdlib
    cstring functional initializer_list limits math.h new numeric stdio.h stdlib.h string.h tuple
    type_traits utility
"""
_NAMESAKE = "namesake"  # the probe of a kernel whose spelling led to another function
# Ahead of the user's source, whose macros could break them.
_TEMPLATES = f"#include <hs_cpu/launch.hpp>\n#include <typeinfo>\n{probe.PREAMBLE}\n"


class HostCompiler(Compiler):
    def __init__(self, *, checked: bool = False) -> None:
        self._checked = checked
        self.command = os.environ.get("CXX", "").strip() or "c++"

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256(repr((self.command, self.version, host.model())).encode())
        digest.update(repr((read_headers(), read_headers(_INCLUDE))).encode())
        ours = [*_NATIVE.glob("*.h"), *_HERE.glob("*.py"), _NATIVE.parent / "core" / "mailbox.h"]
        ours += (Path(probe.__file__).with_stem(name) for name in SHARED_LOGIC)
        if self._checked:
            ours += _HERE.glob("checking/*.py")
        for path in [*sorted(ours), Path(references.__file__)]:
            digest.update(path.read_bytes())
        return f"cpu-{'checked-' * self._checked}{digest.hexdigest()}"

    def compile(self, source: str, options: Sequence[str]) -> Image:
        parsed = parse(options, FOR_CLANG)
        watching = checking.flags(self.command, self.version) if self._checked else ()
        options = [*parsed.folder_flags(), *parsed.flags]
        settings = "".join(directives for _, directives in parsed.settings)
        language = "#include <hs_cpu/language.hpp>\n"
        opening = f'{settings}#include <assert.h>\n{parsed.opening}#include "kernel.hip"\n'
        opening += parsed.closing
        with tempfile.TemporaryDirectory(prefix="hsastream-") as name:
            folder = Path(name)
            (folder / "kernel.hip").write_text(source + "\n", encoding="utf-8", errors="replace")
            _write_shields(folder / "shields", parsed)
            rule = folder / "rule"

            def first_pass(extra: Sequence[str], ending: str = "") -> Symbols:
                flags = [*options, *_FIRST_PASS_FLAGS, *extra, "-c"]
                return Symbols(self._build(folder, language + opening + ending, flags))

            symbols = first_pass(lockstep.first_pass_flags(self.version))
            log = users_warnings((folder / _LOG).read_text(encoding="utf-8"))
            if symbols.runs_initialisers:
                raise CompileError(
                    f"{name_of(source)}: a global variable needs code to initialise it, which a "
                    "device does not run; give it a constant initialiser, and leave out <iostream>"
                )
            scoped = _scoped_kernels(symbols, source, parsed, partial(first_pass, []))
            bounds = symbols.bounds
            if symbols.has_annotations:
                flags = [*options, *_FIRST_PASS_FLAGS, "-S", "-emit-llvm"]
                bounds = annotated_bounds(self._build(folder, language + opening, flags).decode())
            rpc = "#include <hs_cpu/rpc.hpp>\n" if symbols.uses_rpc else ""
            dynamic = _dynamic_shared(symbols.dynamic_shared, SHARED_GAP * self._checked)
            text = _TEMPLATES + language + CHOOSER + rpc + opening + dynamic
            tracing = lockstep.plan(symbols, self.version, checked=self._checked)
            flags, variables = [*options, *_LINK_FLAGS], symbols.exported_variables
            names = [*variables, *(kernel.symbol for kernel in symbols.kernels)]
            closing = f'char {REFERENCES}[] = R"hs({symbols.references.dumps()})hs";\n'
            if tracing.exempt:
                table = closing + _table(tracing.exempt, bounds, scoped)
                linking = _plain_link_flags(folder, variables)
                build = partial(self._build, folder, flags=[*flags, *linking])
                code, _ = _link(build, text, table, {}, names)
                closing += _embed(PLAIN_SECTION, folder / "plain.so", code)
            closing += _table(symbols.kernels, bounds, scoped)
            flags += ["-Wl,-Bsymbolic", *tracing.flags, *watching, "-MD", f"-MF{rule}"]
            build = partial(self._build, folder, flags=flags)
            if self._checked:
                notes = checking.notes(symbols, source)
                closing += _embed(NOTES_SECTION, folder / "notes", notes)
                build = partial(self._build_checked, folder, symbols, flags=flags)
            probed = dict(enumerate(filter(probe.is_nameable, variables), 1))
            code, probed = _link(build, text, closing, probed, names)
            includes = listed_headers(rule)
        program = HostProgram(code)
        probes = {entry.info.name: entry.probe for entry in program.entries}
        probes |= {symbol: program.variable_probe(index) for index, symbol in probed.items()}
        program.unload()
        if lost := [symbol for symbol, found in probes.items() if found == _NAMESAKE]:
            raise unnameable(min(lost))
        return Image(code, probes, includes, log)

    @cached_property
    def version(self) -> str:
        return self._run(["--version"])[0]

    @cached_property
    def _flags(self) -> list[str]:
        clang = re.search(r"clang version (\d+)", self.version)
        flags = [*_FLAGS, *(() if clang else _GCC_FLAGS)]
        if platform.machine() == "x86_64" and (not clang or int(clang[1]) >= 19):
            flags.append("-mtls-dialect=gnu2")  # or each use of __shared__ calls into the loader
        return flags

    def _build(self, folder: Path, text: str, flags: Sequence[str]) -> bytes:
        main, output = folder / "module.cpp", folder / "module.out"
        main.write_text(text, encoding="utf-8")
        paths = [f"-I{path}" for path in (folder / "shields", COMMON, _INCLUDE) if path.exists()]
        paths.append(f"-ffile-prefix-map={folder}/=")
        arguments = [*self._flags, *paths, str(main), *flags, "-o", str(output)]
        (folder / _LOG).write_text(self._run(arguments, f"{folder}/")[1], encoding="utf-8")
        if not output.exists():
            raise CompileError(f"{self.command} wrote no output; remove the option that stops it")
        return output.read_bytes()

    def _build_checked(
        self, folder: Path, symbols: Symbols, text: str, flags: Sequence[str]
    ) -> bytes:
        """Stops at assembly, to put room around each variable."""
        compiling = [*flags, "-S", "-Wno-unused-command-line-argument"]
        assembly, output = folder / "module.s", folder / "module.so"
        if lockstep.tracing_family(self.version) == "clang":
            early = [*compiling, "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
            llvm_ir = folder / "module.ll"
            llvm_ir.write_bytes(checking.align_copies(self._build(folder, text, early)))
            self._run([*self._flags, str(llvm_ir), *compiling, "-o", str(assembly)], f"{folder}/")
            code = assembly.read_bytes()
        else:
            code = self._build(folder, text, compiling)
        assembly.write_bytes(checking.spread(code, symbols))
        linking = [*self._flags, str(assembly), *checking.link_flags(flags), *_LINK_FLAGS]
        self._run([*linking, "-o", str(output)], f"{folder}/")
        return output.read_bytes()

    def _run(self, arguments: Sequence[str], hidden_prefix: str = "") -> tuple[str, str]:
        """Its output and its log."""
        try:
            result = subprocess.run(
                [*shlex.split(self.command), *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
        except (OSError, ValueError) as error:
            raise CompileError(
                f"the cpu backend needs a C++ compiler, and cannot run {self.command!r} "
                f"({getattr(error, 'strerror', error)}). Install one with `apt install g++`, "
                "`dnf install gcc-c++` or `conda install -c conda-forge cxx-compiler`, or name "
                "yours in the CXX environment variable."
            ) from error
        log = result.stderr.replace(hidden_prefix, "").strip()
        if result.returncode:
            raise CompileError(log or f"{self.command} ended with status {result.returncode}")
        return result.stdout, log


def _link(
    build: Callable[[str], bytes],
    text: str,
    closing: str,
    probed: Mapping[int, str],
    names: Sequence[str],
) -> tuple[bytes, dict[int, str]]:
    """The library, and those of the numbered variables whose types it tells.

    `closing` spells `names` as the linker does. One that is `extern "C"` lacks its namespace,
    which the compiler's error supplies. A variable that still cannot be named, such as a
    private member, is left out.
    """
    scoped: set[str] = set()
    while True:
        using = "".join(f"using ::{name};\n" for name in sorted(scoped))
        whole = text + using + closing + "".join(starmap(_variable_probe, probed.items()))
        try:
            return build(whole), dict(probed)
        except CompileError as error:
            failed = set(map(int, re.findall(rf"{VARIABLE_PROBE}:(\d+)", str(error))))
            if hints := _scoped_c_names(str(error), names) - scoped:
                scoped |= hints
            elif failed & probed.keys():
                probed = {index: probed[index] for index in probed if index not in failed}
            elif offsets.binding_failed(error) and offsets.WITHOUT_BINDINGS not in closing:
                closing = offsets.WITHOUT_BINDINGS + closing
            elif lost := re.search(r"<kernel (\w+)>:[\d:]+ error", str(error)):
                raise unnameable(lost[1]) from None
            else:
                raise


def _scoped_kernels(
    symbols: Symbols, source: str, options: Options, compile_with: Callable[[str], object]
) -> dict[str, str]:
    """The full names of the `extern "C"` kernels in namespaces, once the compiler accepts them."""
    kernels = [kernel.symbol for kernel in symbols.kernels]
    if scoped := scoped_names(kernels, source, options.folder_flags()):
        using = "".join(f"using ::{name};" for name in scoped.values())
        try:
            compile_with(f"\nnamespace hs_scoped {{ {using} }}\n")
        except CompileError:
            scoped = {}
    return scoped


def _write_shields(folder: Path, options: Options) -> None:
    """Headers that stand before the built-in ones.

    Each leads to one of those, or to a library's real header, and keeps the user's macros from it.
    """
    names = {*_STANDARD.split(), *read_headers(), *read_headers(_INCLUDE)} if options.macros else ()
    shields = {name: f"#include_next <{name}>" for name in names}
    for name, text in (shields | real_headers(options)).items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(options.shield(text), encoding="utf-8")


def _scoped_c_names(log: str, names: Sequence[str]) -> set[str]:
    """The log's suggestions for unmangled linker names, without their C++ namesakes."""
    return suggested_names(log, names) - {split_function(name)[0] for name in names}


def _plain_link_flags(folder: Path, variables: Sequence[str]) -> list[str]:
    """Binds all but the variables, whose addresses stay in writable slots for `HostProgram`."""
    listed = "".join(f'"{name}";' for name in (TABLE, *variables))  # it may not be empty
    (path := folder / "variables").write_text(f"{{{listed}}};", encoding="utf-8")
    return ["-Xlinker", f"--dynamic-list={path}", "-Wl,-z,norelro"]


def _variable_probe(index: int, symbol: str) -> str:
    body = f"return typeid({probe.variable_expression(symbol)}).name();"
    function = f'extern "C" const char *{VARIABLE_PROBE}{index}() {{ {body} }}'
    return f'#line {index} "{VARIABLE_PROBE}"\n{function}\n'


def _embed(section: str, file: Path, data: bytes) -> str:
    file.write_bytes(data)
    path = json.dumps(str(file), ensure_ascii=False)
    return f'asm(R"hs(.pushsection {section}\n.incbin {path}\n.popsection)hs");\n'


def _table(
    kernels: Sequence[KernelSymbol], bounds: Mapping[str, int], scoped: Mapping[str, str]
) -> str:
    probes, rows = [], []
    for index, kernel in enumerate(kernels):
        name = scoped.get(kernel.symbol, kernel.symbol)
        if is_bare(kernel.symbol):
            name = f"*{chosen(name)}"
        body = f"return typeid({probe.type_expression(name)}).name();"
        if is_bare(kernel.symbol):
            probes.append(f'#line 1 "<kernel {kernel.symbol}>"')
            probes.append(f'void hs_linked_{index}() asm("{kernel.symbol}");')
            spelled, linked = f"(void *)&{name}", f"(void *)&hs_linked_{index}"
            pair = f"void *volatile hs_pair[] = {{{spelled}, {linked}}};"
            body = f'{pair} if (hs_pair[0] != hs_pair[1]) return "{_NAMESAKE}"; {body}'
        probes.append(f"static const char *hs_probe_{index}() {{ {body} }}")
        probes.append('#line 1 "<hsastream probe>"')
        bound = min(bounds.get(kernel.symbol) or MAX_GROUP, MAX_GROUP)
        rows.append(_table_row(kernel, probe.function_expression(name), index, bound))
    return "\n".join([*probes, f"hs_cpu_kernel {TABLE}[] = {{", *rows, "{}};", ""])


def _table_row(kernel: KernelSymbol, function: str, index: int, bound: int) -> str:
    runner = f"decltype(hs_cpu::plain_type({function})), {function}, {int(kernel.uses_fibers)}"
    numbers = (kernel.shared_bytes, bound, int(kernel.syncs_grid), kernel.rpc.value)
    facts = f'"{kernel.symbol}", hs_probe_{index}, {", ".join(map(str, numbers))}'
    return f"hs_cpu::describe<{runner}>({facts}),"


def _dynamic_shared(symbols: Sequence[str], gap: int) -> str:
    """Defines every `extern __shared__` array at the start of one thread-local block."""
    if not symbols:
        return ""
    labels = "".join(f".type {name}, %tls_object\n{name}:\n" for name in symbols)
    before = f".zero {gap}\n" if gap else ""
    block = f'.pushsection .tbss,"awT",%nobits\n.balign 128\n{before}{labels}'
    block += f".zero {SHARED_BYTES + gap}\n"
    return f'asm(R"({block}.popsection)");\n'
