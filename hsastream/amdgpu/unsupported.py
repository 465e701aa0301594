"""Refuses code that ROCr would load, but that expects what we do not supply."""

import re
from collections.abc import Iterator

from hsastream.abi.elf import Elf, reading
from hsastream.abi.info import KernelInfo
from hsastream.amdgpu import hidden, instructions, openmp
from hsastream.amdgpu.code_object import CodeObject
from hsastream.errors import LoadError

# No metadata tells the two hostcall layouts apart. Only the newer one rings its doorbell by the
# clock, and it keeps the time in this local variable, to whose name a linker may add a suffix.
_LAST_RING = "last_signal_time"
_NEW_HOSTCALL: tuple[instructions.Kind, ...] = ("clock", "swap64", "or32")
_OLD_HOSTCALL_ADVICE = "Build it with ROCm device libraries that have USE_NEW_HOSTCALL_IMPL off."
_SPANS = 8  # linkers write one section of zeroed data, and damage must not make the search long

_HANDLE = re.compile(r".+\.runtime[._]handle(\.\d+)?")
_HANDLE_BYTES = 16
# By code object version, where enqueue_kernel expects the device queue among the hidden arguments.
_QUEUE_OFFSETS = {4: 32, 5: 104, 6: 104}

_COMPILER = re.compile(rb"[cf]lang version (\d{1,4})\.")


def check(binary: bytes, code: CodeObject) -> None:
    """Raises `LoadError` with the cause. `code` is what `binary` parsed to."""
    _check_hidden_arguments(code)
    _check_enqueue(code)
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


def _check_enqueue(code: CodeObject) -> None:
    if difference := next(_enqueue_differences(code), None):
        raise LoadError(
            "the code object uses enqueue_kernel with a layout that hsastream does not know: "
            f"{difference}. Build it as code object version 4 or 5, with ROCm 5 or 6's device "
            "libraries."
        )


def _enqueue_differences(code: CodeObject) -> Iterator[str]:
    """No version marks the device queue's layout, so this looks at all that a binary shows."""
    handles = hidden.enqueue_handles(code)
    for name in sorted(code.symbols.keys() - handles):
        if _HANDLE.fullmatch(name):
            yield f"no kernel has the handle {name}"
    if not handles:
        return
    for name in sorted(handles):
        if code.variables.get(name) != _HANDLE_BYTES:
            yield f"the handle {name} is not an exported variable of {_HANDLE_BYTES} bytes"
    if code.version not in _QUEUE_OFFSETS:
        yield f"it is of version {code.version}"
        return
    for kernel in code.kernels.values():
        if kernel.device_enqueue_symbol and not _takes_a_block(kernel):
            yield f"{kernel.name} takes more than a block and local pointers"
        end = max((arg.offset + arg.size for arg in kernel.explicit_args), default=0)
        queue = end + -end % 8 + _QUEUE_OFFSETS[code.version]
        for kind, offset in (hidden.DEFAULT_QUEUE, queue), (hidden.COMPLETION_ACTION, queue + 8):
            if hidden.slot(kernel, kind) not in (None, offset):
                yield f"{kernel.name} does not have {kind} at byte {offset}"


def _takes_a_block(kernel: KernelInfo) -> bool:
    args = kernel.explicit_args
    return [(arg.value_kind, arg.offset) for arg in args[:1]] == [("by_value", 0)] and all(
        (arg.value_kind, arg.size) == ("dynamic_shared_pointer", 4) for arg in args[1:]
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
