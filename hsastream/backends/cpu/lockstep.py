"""Finds the kernels that count on a warp's lanes running together, and the flags for them.

Warp operations with no mask do, and so do volatile accesses to shared memory. Such a module is
traced (`include/hs_cpu/paths.hpp`), which makes it slower. So its other kernels are compiled again,
into a plain library that uses the traced one's variables.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hsastream.backends.cpu.checking.layout import SHARED_GAP
from hsastream.backends.cpu.program import SHARED_BYTES
from hsastream.backends.cpu.symbols import KernelSymbol, Symbols
from hsastream.errors import CompileError

_TRACED = ("-DHS_CPU_TRACED", "-fno-omit-frame-pointer", "-fno-lto")
# Addresses must keep the order of the source, which allows little optimisation.
IN_ORDER = {
    "gcc": (
        *("-Og", "-fno-reorder-blocks", "-fno-thread-jumps"),
        *("-fno-guess-branch-probability", "-fno-shrink-wrap"),
    ),
    "clang": ("-O0", "-fno-sanitize-link-runtime"),
}
_PATHS = {
    "gcc": "-fsanitize-coverage=trace-pc",
    "clang": "-fsanitize-coverage=bb,no-prune,trace-pc",
}
# Each access then calls a function of `include/hs_cpu/hooks.hpp`.
HOOKS = {
    "gcc": (
        "-Wp,-fsanitize=thread",  # hidden from the driver, which would link the library
        *("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"),
        "-Wno-tsan",
    ),
    "clang": (
        *("-fsanitize=thread", "-mllvm", "-tsan-distinguish-volatile"),
        *("-mllvm", "-tsan-instrument-func-entry-exit=0"),
    ),
}
_ONLY_VOLATILE = {"gcc": (), "clang": ("-mllvm", "-tsan-instrument-memintrinsics=0")}
_OUR_THREAD_LOCALS = 4096  # bytes, with room for padding
# Comments, strings, and a kernel's parameters, which cannot point to shared memory.
_IGNORED = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|__global__\s+void\s+\w+\s*\([^()]*\)', re.DOTALL
)
# A pointer to volatile data, or a volatile shared array.
_VOLATILE_DATA = re.compile(
    r"\bvolatile\b[\w\s:<>]*[*&\[]|\btypedef\s+volatile\b|\bvolatile\s+__shared__|__shared__\s+volatile\b"
)


class Tracing(NamedTuple):
    flags: Sequence[str] = ()  # to follow all others; none if the module is not traced
    exempt: Sequence[KernelSymbol] = ()  # the kernels for the plain library


def plan(
    symbols: Symbols,
    source: str,
    headers: Sequence[str],
    version: str,
    first_pass: Callable[[Sequence[str]], Symbols],
    *,
    checked: bool,
) -> Tracing:
    """`headers` are the user's own, and `version` is the compiler's answer to `--version`.

    `first_pass` compiles the source again, with more flags. A `checked` module has its own hooks.
    """
    volatile = None
    if symbols.shared_bytes is not None:
        files = {"kernel.hip": source} | {name: Path(name).read_text("latin-1") for name in headers}
        volatile = _find_volatile(files)
    family = tracing_family(version)
    if family is None:
        if volatile and not any("__syncwarp" in text for text in files.values()):
            raise CompileError(
                f"{volatile}: volatile data beside shared memory may count on a warp running in "
                "lockstep, which on cpu needs GCC 12, Clang 14 or later; name one in the CXX "
                "environment variable, or put __syncwarp() between the steps"
            )
        return Tracing()
    flags = [*_TRACED, _PATHS[family], *IN_ORDER[family]]
    traced = {kernel.symbol for kernel in symbols.kernels if kernel.uses_maskless}
    if volatile:
        instrumented = first_pass(HOOKS[family]).kernels
        sharing = {kernel.symbol for kernel in instrumented if kernel.shares_volatile}
        if sharing or symbols.has_function_pointers:
            span = (symbols.shared_bytes or 0) + SHARED_BYTES + _OUR_THREAD_LOCALS
            if checked:
                span += 2 * SHARED_GAP * (len(symbols.static_shared) + 1)
            else:
                flags += [*HOOKS[family], *_ONLY_VOLATILE[family]]
            flags.append(f"-DHS_CPU_SHARED_SPAN={span}")
            traced |= sharing
    # A function works only in its own library, which has its own `threadIdx`.
    if symbols.has_function_pointers:
        return Tracing(flags) if volatile or symbols.uses_maskless else Tracing()
    if not traced:
        return Tracing()
    exempt = [k for k in symbols.kernels if k.symbol not in traced and not k.uses_private]
    return Tracing(flags, () if checked else exempt)


def _find_volatile(files: Mapping[str, str]) -> str | None:
    """The file and line of the first volatile data that could be shared."""
    for name, text in files.items():
        code = _IGNORED.sub(lambda match: "\n" * match[0].count("\n"), text)
        if found := _VOLATILE_DATA.search(code):
            line = code.count("\n", 0, found.start()) + 1
            return f"{name}:{line}"
    return None


def tracing_family(version: str) -> str | None:
    """None for a compiler that cannot exempt a function from instrumentation."""
    if clang := re.search(r"clang version (\d+)", version):
        return "clang" if int(clang[1]) >= 14 else None
    gcc = re.search(r"\) (\d+)\.\d+", version)
    return "gcc" if gcc and int(gcc[1]) >= 12 else None
