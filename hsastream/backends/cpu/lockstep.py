"""The flags for modules that count on a warp's lanes running together.

Warp operations with no mask do, and so do volatile accesses to shared memory. Such a module is
traced (`include/hs_cpu/paths.hpp`), which makes it slower, so no other module is.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hsastream.backends.cpu.program import SHARED_BYTES
from hsastream.backends.cpu.symbols import Symbols
from hsastream.errors import CompileError

_TRACED = ("-DHS_CPU_TRACED", "-fno-omit-frame-pointer", "-fno-lto")
# Addresses must keep the order of the source, which allows little optimisation.
_PATHS = {
    "gcc": (
        *("-fsanitize-coverage=trace-pc", "-Og", "-fno-reorder-blocks", "-fno-thread-jumps"),
        *("-fno-guess-branch-probability", "-fno-shrink-wrap"),
    ),
    "clang": ("-fsanitize-coverage=bb,no-prune,trace-pc", "-O0", "-fno-sanitize-link-runtime"),
}
_VOLATILE = {
    "gcc": (
        "-Wp,-fsanitize=thread",  # hidden from the driver, which would link the library
        *("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"),
        "-Wno-tsan",
    ),
    "clang": (
        *("-fsanitize=thread", "-mllvm", "-tsan-distinguish-volatile"),
        *("-mllvm", "-tsan-instrument-func-entry-exit=0"),
        *("-mllvm", "-tsan-instrument-memintrinsics=0"),
    ),
}
_OUR_THREAD_LOCALS = 4096  # bytes, with room for padding
# Comments, strings, and a kernel's parameters, which cannot point to shared memory.
_IGNORED = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|__global__\s+void\s+\w+\s*\([^()]*\)', re.DOTALL
)
# A pointer to volatile data, or a volatile shared array.
_VOLATILE_DATA = re.compile(
    r"\bvolatile\b[\w\s:<>]*[*&\[]|\btypedef\s+volatile\b|\bvolatile\s+__shared__|__shared__\s+volatile\b"
)


def flags(symbols: Symbols, source: str, headers: Sequence[str], version: str) -> list[str]:
    """What must follow all other flags.

    `headers` are the user's own, and `version` is the compiler's answer to `--version`.
    """
    volatile = None
    if symbols.shared_bytes is not None:
        files = {"kernel.hip": source} | {name: Path(name).read_text("latin-1") for name in headers}
        volatile = _find_volatile(files)
    family = _tracing_family(version)
    if family is None:
        if volatile and not any("__syncwarp" in text for text in files.values()):
            raise CompileError(
                f"{volatile}: volatile data beside shared memory may count on a warp running in "
                "lockstep, which on cpu needs GCC 12, Clang 14 or later; name one in the CXX "
                "environment variable, or put __syncwarp() between the steps"
            )
        return []
    if volatile:
        span = (symbols.shared_bytes or 0) + SHARED_BYTES + _OUR_THREAD_LOCALS
        return [*_TRACED, *_PATHS[family], *_VOLATILE[family], f"-DHS_CPU_SHARED_SPAN={span}"]
    return [*_TRACED, *_PATHS[family]] if symbols.uses_maskless else []


def _find_volatile(files: Mapping[str, str]) -> str | None:
    """The file and line of the first volatile data that could be shared."""
    for name, text in files.items():
        code = _IGNORED.sub(lambda match: "\n" * match[0].count("\n"), text)
        if found := _VOLATILE_DATA.search(code):
            line = code.count("\n", 0, found.start()) + 1
            return f"{name}:{line}"
    return None


def _tracing_family(version: str) -> str | None:
    """None for a compiler that cannot exempt a function from instrumentation."""
    if clang := re.search(r"clang version (\d+)", version):
        return "clang" if int(clang[1]) >= 14 else None
    gcc = re.search(r"\) (\d+)\.\d+", version)
    return "gcc" if gcc and int(gcc[1]) >= 12 else None
