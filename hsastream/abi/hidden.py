"""What an AMDGPU launch supplies besides the user's arguments."""

from collections.abc import Iterator

from hsastream.abi.code_object import CodeObject
from hsastream.abi.info import ArgInfo, KernelInfo
from hsastream.abi.packet import Geometry

# These depend on the hardware queue, so native/hsa/queue.c writes them as it publishes.
_QUEUE_KINDS = ("hidden_queue_ptr", "hidden_private_base", "hidden_shared_base")
_PATCH_BITS = 21

_HIP_STACK, _OTHER_STACK = 1 << 10, 16 << 10


def _hidden_args(kernel: KernelInfo) -> Iterator[ArgInfo]:
    """A shortened block keeps its whole list, so some entries can lie past the segment."""
    size = kernel.kernarg_segment_size
    return (arg for arg in kernel.args if arg.hidden and arg.offset + arg.size <= size)


def _values(geometry: Geometry) -> dict[str, int]:
    values = {"hidden_grid_dims": geometry.dimensions, "hidden_dynamic_lds_size": geometry.shared}
    axes = zip("xyz", geometry.items, geometry.block, geometry.offset, strict=True)
    for axis, items, block, offset in axes:
        values[f"hidden_block_count_{axis}"] = items // block  # whole groups only
        values[f"hidden_group_size_{axis}"] = block
        values[f"hidden_remainder_{axis}"] = items % block
        values[f"hidden_global_offset_{axis}"] = offset
    return values


def kernarg_block(kernel: KernelInfo, geometry: Geometry) -> bytes:
    """The kernarg segment: zeros, but for the hidden arguments that the geometry decides."""
    block = bytearray(kernel.kernarg_segment_size)
    values = _values(geometry)
    for arg in _hidden_args(kernel):
        if value := values.get(arg.value_kind):
            block[arg.offset : arg.offset + arg.size] = value.to_bytes(arg.size, "little")
    return bytes(block)


def queue_patches(kernel: KernelInfo) -> int:
    """Where the queue's own arguments go: a bit field for each, with its offset plus 1, or 0."""
    places = {arg.value_kind: arg.offset + 1 for arg in _hidden_args(kernel)}
    return sum(places.get(kind, 0) << i * _PATCH_BITS for i, kind in enumerate(_QUEUE_KINDS))


def _is_opencl(kernel: KernelInfo) -> bool:
    """HIP claims the same language, but only OpenCL names the types of its parameters."""
    return any(arg.type_name for arg in kernel.args)


def stack_size(code: CodeObject, kernel: KernelInfo) -> int:
    """Private bytes a work-item. A dynamic stack gets the default of the language's runtime."""
    descriptor = code.descriptors[kernel.name]
    fixed = max(kernel.private_segment_fixed_size, descriptor.private_segment_fixed_size)
    if not (kernel.uses_dynamic_stack or descriptor.uses_dynamic_stack):
        return fixed
    return max(fixed, _HIP_STACK if code.marked_as_hip else _OTHER_STACK)


def allows_partial_groups(code: CodeObject, kernel: KernelInfo) -> bool:
    """A missing uniform flag means something only from a compiler that would have written it.

    None does below version 5, and neither do clang 15's HIP and early Triton.
    """
    would_say = code.version >= 5 and (code.marked_as_hip or _is_opencl(kernel))
    return would_say and not kernel.uniform_work_group_size


def calls_host(code: CodeObject, kernel: KernelInfo) -> bool:
    """Whether the kernel is known to use a printf or hostcall buffer.

    A compiler that cannot tell what a kernel uses lists every slot, the multigrid one among them.
    Then the evidence is whether the library's hostcall functions were linked in.
    """
    kinds = {arg.value_kind for arg in _hidden_args(kernel)}
    if "hidden_printf_buffer" in kinds and code.printf_formats:
        return True
    linked = any(name.startswith(("__ockl_hostcall", "__ockl_printf")) for name in code.symbols)
    return "hidden_hostcall_buffer" in kinds and (
        linked or "hidden_multigrid_sync_arg" not in kinds
    )
