"""How a module is compiled for checking."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from hsastream.backends.cpu import lockstep
from hsastream.backends.cpu.checking.layout import OUR_FOLDER, SHARED_GAP, VARIABLE_GAP
from hsastream.backends.cpu.symbols import Symbols
from hsastream.errors import CompileError

_FLAGS = (
    *("-DHS_CPU_CHECKED", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls", "-fno-lto"),
    *("-fsanitize=alignment", "-fdata-sections", "-g1", "-gdwarf-4"),
    *("-fno-builtin-memcpy", "-fno-builtin-memmove", "-fno-builtin-memset"),
    f"-ffile-prefix-map={Path(__file__).parents[3]}={OUR_FOLDER}",
)
# Every access must be made as it is written. GCC still has to inline, as it does not report the
# copy of a struct into or out of a call.
_AS_WRITTEN = {
    "gcc": (
        *("-fno-tree-fre", "-fno-tree-dse", "-fno-tree-dce", "-fno-tree-sra", "-fno-tree-sink"),
        *("-fno-tree-forwprop", "-fno-tree-dominator-opts", "-fno-tree-vectorize"),
        *("-fno-ipa-pure-const", "-fno-ipa-reference-addressable", "-fno-ipa-modref"),
        *("-fno-section-anchors", "-finline"),
    ),
    "clang": ("-mllvm", "-tsan-instrument-read-before-write"),
}
# `include/hs_cpu/watch.hpp` stands in for these. The mangled ones are `new` and `delete`.
_WRAPPED = "memcpy memmove memset malloc free _Znwm _Znam _ZdlPv _ZdaPv _ZdlPvm _ZdaPvm"
_LINKER_OPTION = ("-l", "-L", "-Wl,", "-fuse-ld")
# A label, and all up to the next change of section.
_DEFINITION = re.compile(
    rb"^([\w$.\x80-\xff]+):.*\n(?:(?!\s*\.(?:section|text|data|bss|ident)\b|[\w$.]+:).*\n)*",
    re.MULTILINE,
)
_COPY = re.compile(rb"^ +call void @llvm\.mem(?:cpy|move|set)\.(.*)(, !dbg !\d+).*\n", re.MULTILINE)
_ALIGNED_POINTER = re.compile(rb"\bptr align (\d+) (%[\w.]+)")
_OUR_THREAD_LOCAL = re.compile(rb"(\.section\s+\.tbss)\._ZZ?N6hs_cpu\w+")


def flags(command: str, version: str) -> list[str]:
    """To follow all others. `version` is the compiler's answer to `--version`."""
    family = lockstep.tracing_family(version)
    if family is None:
        raise CompileError(
            f"checking on cpu needs GCC 12, Clang 14 or later, but {command!r} is "
            f"{version.splitlines()[0]!r}; name a newer one in the CXX environment variable"
        )
    return [*lockstep.IN_ORDER[family], *lockstep.HOOKS[family], *_FLAGS, *_AS_WRITTEN[family]]


def link_flags(compiling: Sequence[str]) -> list[str]:
    """Those of a compile's flags that the linker needs, and what checking adds."""
    wraps = (f"-Wl,--wrap={name}" for name in _WRAPPED.split())
    return [*(flag for flag in compiling if flag.startswith(_LINKER_OPTION)), *wraps, "-gdwarf-4"]


def align_copies(llvm_ir: bytes) -> bytes:
    """Checks the alignment of each copy of a struct, such as a float4, which Clang leaves out."""

    def checked(copy: re.Match[bytes]) -> bytes:
        call = b"  call void @hs_cpu_expect_alignment(ptr %s, i32 %s)%s\n"
        pointers = _ALIGNED_POINTER.findall(copy[1])
        return b"".join(call % (pointer, size, copy[2]) for size, pointer in pointers) + copy[0]

    return _COPY.sub(checked, llvm_ir)


def spread(assembly: bytes, symbols: Symbols) -> bytes:
    """Puts room around each variable, so that an overrun does not land in the next.

    Our own thread-locals are brought together, which lets the detector skip them with one test.
    """
    gaps = dict.fromkeys(symbols.variables, VARIABLE_GAP)
    gaps |= dict.fromkeys(symbols.static_shared, SHARED_GAP)

    def pad(definition: re.Match[bytes]) -> bytes:
        gap = gaps.get(definition[1].decode(errors="replace"))
        return b"\t.zero %d\n%s\t.zero %d\n" % (gap, definition[0], gap) if gap else definition[0]

    return _DEFINITION.sub(pad, _OUR_THREAD_LOCAL.sub(rb"\1.hs_cpu", assembly))


def notes(symbols: Symbols, source: str) -> bytes:
    """What `Layout` needs to know beyond the library's symbols."""
    shared = {kernel.symbol: kernel.shared for kernel in symbols.kernels}
    if symbols.has_function_pointers:  # any kernel may then reach any array
        shared = dict.fromkeys(shared, (*symbols.static_shared, *symbols.dynamic_shared))
    return json.dumps([source, symbols.variables, shared, symbols.dynamic_shared]).encode()
