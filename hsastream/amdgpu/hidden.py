"""What an AMDGPU launch supplies besides the user's arguments."""

from collections.abc import Iterator
from itertools import chain

from hsastream.abi.info import ArgInfo, KernelInfo
from hsastream.abi.packet import Field, Quantity
from hsastream.amdgpu import instructions
from hsastream.amdgpu.code_object import CodeObject

HEAP, HOSTCALL, PRINTF = "hidden_heap_v1", "hidden_hostcall_buffer", "hidden_printf_buffer"
DEFAULT_QUEUE, COMPLETION_ACTION = "hidden_default_queue", "hidden_completion_action"
MULTIGRID = "hidden_multigrid_sync_arg"  # where the barrier of a cooperative grid is

# These depend on the hardware queue, so native/hsa/packets.h writes them as it publishes.
_QUEUE_KINDS = ("hidden_queue_ptr", "hidden_private_base", "hidden_shared_base")
_PATCH_BITS = 20

_HIP_STACK, _OTHER_STACK = 1 << 10, 16 << 10


def _hidden_args(kernel: KernelInfo) -> Iterator[ArgInfo]:
    """A shortened block keeps its whole list, so some entries can lie past the segment."""
    size = kernel.kernarg_segment_size
    return (arg for arg in kernel.args if arg.hidden and arg.offset + arg.size <= size)


_AXES = {
    "block_count": Quantity.WHOLE_GROUPS,
    "group_size": Quantity.BLOCK,
    "remainder": Quantity.REMAINDER,
    "global_offset": Quantity.OFFSET,
}
_QUANTITIES: dict[str, int] = {
    "hidden_grid_dims": Quantity.DIMENSIONS,
    "hidden_dynamic_lds_size": Quantity.SHARED,
    **{f"hidden_{name}_{'xyz'[axis]}": x + axis for name, x in _AXES.items() for axis in range(3)},
}
_KINDS = {
    *_QUANTITIES,
    *_QUEUE_KINDS,
    *(HEAP, HOSTCALL, PRINTF, DEFAULT_QUEUE, COMPLETION_ACTION, MULTIGRID),
    "hidden_none",
}


def unknown_kinds(kernel: KernelInfo) -> list[str]:
    """The hidden arguments that it takes and that we have no value for."""
    return [arg.value_kind for arg in _hidden_args(kernel) if arg.value_kind not in _KINDS]


def geometry_fields(kernel: KernelInfo) -> list[Field]:
    """The hidden arguments that follow from a launch's geometry."""
    args = (arg for arg in _hidden_args(kernel) if arg.value_kind in _QUANTITIES)
    return [Field(_QUANTITIES[arg.value_kind], arg.offset, arg.size) for arg in args]


def kernarg_block(kernel: KernelInfo, heap: int = 0, barrier: int = 0) -> bytes:
    """The kernarg segment before any launch: zeros, but for these two pointers."""
    block = bytearray(kernel.kernarg_segment_size)
    for kind, address in (HEAP, heap), (MULTIGRID, barrier):
        if (start := slot(kernel, kind)) is not None:
            block[start : start + 8] = address.to_bytes(8, "little")
    return bytes(block)


def queue_patches(kernel: KernelInfo) -> int:
    """Where the queue's own arguments go: a bit field for each, with its offset plus 1, or 0."""
    places = {arg.value_kind: arg.offset + 1 for arg in _hidden_args(kernel)}
    return sum(places.get(kind, 0) << i * _PATCH_BITS for i, kind in enumerate(_QUEUE_KINDS))


def _is_opencl(code: CodeObject, kernel: KernelInfo, *, in_doubt: bool = False) -> bool:
    """HIP claims to be OpenCL C 2.0, but does not name the types of its parameters."""
    if code.marked_as_hip or kernel.language is None:
        return False
    if kernel.language.startswith("OpenCL") and kernel.language_version not in (None, (2, 0)):
        return True
    # One parameter settles it, so only a kernel that has none looks further.
    kernels = chain([kernel], code.kernels.values())
    first = next((arg for each in kernels for arg in each.args if not arg.hidden), None)
    return bool(first.type_name) if first else in_doubt


def takes_offsets(code: CodeObject, kernel: KernelInfo) -> bool:
    """HIP lists the slots and ignores them. Code that names no language is taken at its word."""
    listed = all(slot(kernel, f"hidden_global_offset_{axis}") is not None for axis in "xyz")
    unnamed = kernel.language is None and not code.marked_as_hip
    return listed and (unnamed or _is_opencl(code, kernel))


def may_use_events(code: CodeObject, kernel: KernelInfo) -> bool:
    """Whether its language has a device queue. Kernels of any language may list the slot."""
    return (kernel.language_version or ()) >= (2, 0) and _is_opencl(code, kernel, in_doubt=True)


def enqueue_handles(code: CodeObject) -> set[str]:
    """Clang makes a kernel of each block given to enqueue_kernel, and a variable to name it by."""
    return {name for kernel in code.kernels.values() if (name := kernel.device_enqueue_symbol)}


def stack_size(code: CodeObject, kernel: KernelInfo) -> int:
    """Private bytes a work-item. A dynamic stack gets the default of the language's runtime."""
    descriptor = code.descriptors[kernel.name]
    fixed = max(kernel.private_segment_fixed_size, descriptor.private_segment_fixed_size)
    if not (kernel.uses_dynamic_stack or descriptor.uses_dynamic_stack):
        return fixed
    return max(fixed, _HIP_STACK if code.marked_as_hip else _OTHER_STACK)


def allows_partial_groups(code: CodeObject, kernel: KernelInfo) -> bool:
    """A missing uniform flag means something only from a compiler that would have written it.

    None does below version 5, where OpenCL's version decides, and neither do clang 15's HIP and
    early Triton.
    """
    opencl = _is_opencl(code, kernel)
    if code.version < 5:
        return opencl and (kernel.language_version or ()) >= (2, 0)
    would_say = code.marked_as_hip or opencl
    return would_say and not kernel.uniform_work_group_size


def slot(kernel: KernelInfo, kind: str) -> int | None:
    """The offset of a hidden pointer, if the kernel lists it. It may still never use it."""
    listed = (arg for arg in _hidden_args(kernel) if arg.value_kind == kind and arg.size == 8)
    return next((arg.offset for arg in listed), None)


def known_silent(code: CodeObject, kernel: KernelInfo) -> bool:
    """Whether it has no call and no atomic operation, without which no protocol can send.

    It errs only towards False, which is also the answer for a processor outside gfx9 to gfx12.
    """
    data, processor = code.instructions[kernel.name], code.target.processor
    return (
        bool(data)
        and instructions.contains(processor, data, "call") is False
        and instructions.contains(processor, data, "atomic") is False
    )
