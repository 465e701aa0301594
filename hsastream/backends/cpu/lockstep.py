"""Finds the kernels that count on a warp's lanes running together, and the flags for them.

Warp operations with no mask do, and so do volatile accesses to shared memory. Such a module is
traced (`include/hs_cpu/paths.hpp`), and one that may wait for a volatile flag gets hooks
(`include/hs_cpu/polling.hpp`). Both make it slower. So its other kernels are compiled again, into a
plain library that uses the first one's variables.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hsastream.backends.cpu.checking.layout import SHARED_GAP
from hsastream.backends.cpu.program import SHARED_BYTES
from hsastream.backends.cpu.symbols import KernelSymbol, Symbols
from hsastream.compiler.demangle import demangle
from hsastream.errors import CompileError

_FIRST_WITH_HOOKS, _FIRST_WITH_TRACING = {"gcc": 11, "clang": 11}, {"gcc": 12, "clang": 14}
_HOOKED = ("-DHS_CPU_HOOKED", "-fno-lto")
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
_ONLY_VOLATILE = {
    "gcc": (),
    "clang": ("-mllvm", "-tsan-instrument-memintrinsics=0", "-fno-sanitize-link-runtime"),
}
_OUR_THREAD_LOCALS = 4096  # bytes, with room for padding


class Tracing(NamedTuple):
    flags: Sequence[str] = ()  # to follow all others; none if the module is not instrumented
    exempt: Sequence[KernelSymbol] = ()  # the kernels for the plain library


def first_pass_flags(version: str) -> Sequence[str]:
    """They make the compiler name each volatile access, however the source spells it."""
    family = _family(version, _FIRST_WITH_HOOKS)
    return HOOKS[family] if family else ()


def plan(symbols: Symbols, version: str, *, checked: bool) -> Tracing:
    """`version` is the compiler's answer to `--version`. A `checked` module has its own hooks."""
    family = tracing_family(version)
    if family is None:
        _refuse_lockstep(symbols, version)
        return Tracing()
    kernels = symbols.kernels
    in_step = any(k.shares_volatile for k in kernels)
    maskless, polls = any(k.uses_maskless for k in kernels), any(k.polls for k in kernels)
    exempt = [
        k
        for k in kernels
        if not (k.shares_volatile or k.uses_maskless or k.polls or k.uses_private)
    ]
    # Any kernel may then call any function, which works only in the library of its own `threadIdx`.
    if symbols.has_function_pointers:
        in_step = symbols.uses_volatile and symbols.shared_bytes is not None
        maskless, polls, exempt = symbols.uses_maskless, polls or symbols.uses_volatile, []
    flags = []
    if in_step or maskless:
        flags += [*_TRACED, _PATHS[family], *IN_ORDER[family]]
    if (in_step or polls) and not checked:
        flags += [*_HOOKED, *HOOKS[family], *_ONLY_VOLATILE[family]]
    if in_step:
        span = (symbols.shared_bytes or 0) + SHARED_BYTES + _OUR_THREAD_LOCALS
        if checked:
            span += 2 * SHARED_GAP * (len(symbols.static_shared) + 1)
        flags.append(f"-DHS_CPU_SHARED_SPAN={span}")
    return Tracing(flags, exempt if flags and not checked else ())


def _refuse_lockstep(symbols: Symbols, version: str) -> None:
    """For a compiler that cannot trace. The oldest cannot even tell what is volatile."""
    tells = bool(first_pass_flags(version))
    for kernel in symbols.kernels:
        if (kernel.shares_volatile if tells else kernel.shared) and not kernel.syncs_warps:
            raise CompileError(
                f"{demangle(kernel.symbol)}: {'volatile data beside ' * tells}shared memory may "
                "count on a warp running in lockstep, which on cpu needs GCC 12, Clang 14 or "
                "later; name one in the CXX environment variable, or put __syncwarp() between "
                "the steps"
            )


def tracing_family(version: str) -> str | None:
    """None for a compiler that cannot exempt a function from instrumentation."""
    return _family(version, _FIRST_WITH_TRACING)


def _family(version: str, earliest: Mapping[str, int]) -> str | None:
    clang = re.search(r"clang version (\d+)", version)
    found, family = (clang, "clang") if clang else (re.search(r"\) (\d+)\.\d+", version), "gcc")
    return family if found and int(found[1]) >= earliest[family] else None
