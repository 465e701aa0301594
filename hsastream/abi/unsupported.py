"""Refuses code that ROCr would load, but that expects what we do not supply."""

import re

from hsastream.abi import hidden, instructions, openmp
from hsastream.abi.code_object import CodeObject
from hsastream.abi.elf import Elf, reading
from hsastream.errors import LoadError

# No metadata tells the two hostcall layouts apart. Only the newer one rings its doorbell by the
# clock, and it keeps the time in this local variable, to whose name a linker may add a suffix.
_LAST_RING = "last_signal_time"
_NEW_HOSTCALL: tuple[instructions.Kind, ...] = ("clock", "swap64", "or32")
_OLD_HOSTCALL_ADVICE = "Build it with ROCm device libraries that have USE_NEW_HOSTCALL_IMPL off."
_SPANS = 8  # linkers write one section of zeroed data, and damage must not make the search long

_COMPILER = re.compile(rb"[cf]lang version (\d{1,4})\.")


def check(binary: bytes, code: CodeObject) -> None:
    """Raises `LoadError` with the cause. `code` is what `binary` parsed to."""
    _check_hidden_arguments(code)
    with reading():
        _check_hostcall(binary, code)
        _check_openmp(binary, code)


def _check_hidden_arguments(code: CodeObject) -> None:
    for kernel in code.kernels.values():
        if kinds := hidden.unknown_kinds(kernel):
            raise LoadError(
                f"{kernel.name} takes {', '.join(kinds)}, which hsastream does not know how to "
                "fill. Build it with an older compiler or code object version."
            )


def _has_unnamed_variable(elf: Elf, code: CodeObject) -> bool:
    """Whether the zeroed data has 8 bytes that no symbol accounts for."""
    sizes = {symbol.address: symbol.size for symbol in code.symbols.values() if symbol.size}
    # The padding that a linker adds after relocated data has no contents either, but is unaligned.
    spans = [
        range(section["sh_addr"], section["sh_addr"] + section["sh_size"])
        for section in elf.sections
        if section["sh_type"] == "SHT_NOBITS" and section["sh_addralign"] >= 8
    ]
    named = sum(size for at, size in sizes.items() if any(at in span for span in spans[:_SPANS]))
    return sum(span.stop - span.start for span in spans) - named >= 8


def _check_hostcall(binary: bytes, code: CodeObject) -> None:
    if all(hidden.slot(kernel, hidden.HOSTCALL) is None for kernel in code.kernels.values()):
        return
    local = code.symbols.keys() - code.variables.keys()
    if any(name.partition(".")[0] == _LAST_RING for name in local):
        raise LoadError(
            "the code object uses ROCm's newer hostcall buffer layout (for printf, assert or "
            f"malloc), which hsastream does not serve. {_OLD_HOSTCALL_ADVICE}"
        )
    elf, processor = Elf(binary), code.target.processor
    if _has_unnamed_variable(elf, code) and all(
        any(
            instructions.contains(processor, text, kind) is not False for text in elf.named(".text")
        )
        for kind in _NEW_HOSTCALL
    ):
        raise LoadError(
            "the code object seems to use ROCm's newer hostcall buffer layout, which hsastream "
            "does not serve, and lacks the local symbols that would settle it. Do not strip it. "
            + _OLD_HOSTCALL_ADVICE
        )


def _check_openmp(binary: bytes, code: CodeObject) -> None:
    """LLVM 23 moved the launch environment from the first argument to the last, and reordered it.

    Its release also shrank the kernel environment, but snapshots before that have the old size.
    """
    regions = [k for k in code.kernels.values() if k.name + openmp.KERNEL_SUFFIX in code.symbols]
    if not regions:
        return
    comments = b"\0".join(Elf(binary).named(".comment"))
    release = max(map(int, _COMPILER.findall(comments)), default=None)
    if release is not None and release > openmp.NEWEST_LLVM:
        raise LoadError(
            f"the code object has OpenMP regions from LLVM {release}, whose launch environment "
            f"hsastream does not support. {openmp.ADVICE}"
        )
    pointers = [[arg.value_kind == "global_buffer" for arg in k.explicit_args] for k in regions]
    for kernel, is_pointer in zip(regions, pointers, strict=True):
        if not any(is_pointer[:1]):
            raise LoadError(
                f"expected the OpenMP region {kernel.name} to take its launch environment first, "
                f"but it does not begin with a pointer. {openmp.ADVICE}"
            )
    # The memory pool was gone before the move, and a region that ends in a scalar has not moved.
    if release is None and openmp.MEMORY_POOL not in code.symbols and all(p[-1] for p in pointers):
        raise LoadError(
            "cannot tell whether the code object's OpenMP regions take their launch environment "
            "first or last, since it does not name its compiler. Keep its .comment section."
        )
