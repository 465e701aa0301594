"""What is known of a kernel. Fields carry the names of the AMDGPU metadata, on every backend."""

from dataclasses import dataclass
from typing import final


@final
@dataclass(frozen=True, kw_only=True)
class ArgInfo:
    """One entry of a kernel's argument block. None means that the binary does not say.

    Attributes:
      offset: Where it starts in the block, in bytes.
      size: Its size in bytes.
      value_kind: Such as ``"by_value"``, ``"global_buffer"`` or ``"hidden_block_count_x"``.
      name: Its name in the source.
      type_name: Its type in the source.
      address_space: Where a pointer points, such as ``"global"`` or ``"local"``.
      pointee_align: The alignment that a pointer to dynamic shared memory needs.
      access: The access that the source declares, such as ``"read_only"``.
      actual_access: The access that the compiler found the kernel to make.
      is_const: Whether it is ``const``.
      is_restrict: Whether it is ``restrict``.
      is_volatile: Whether it is ``volatile``.
      is_pipe: Whether it is an OpenCL pipe.
    """

    offset: int
    size: int
    value_kind: str
    name: str | None = None
    type_name: str | None = None
    address_space: str | None = None
    pointee_align: int | None = None
    access: str | None = None
    actual_access: str | None = None
    is_const: bool | None = None
    is_restrict: bool | None = None
    is_volatile: bool | None = None
    is_pipe: bool | None = None

    @property
    def hidden(self) -> bool:
        """Whether hsastream fills it in, rather than the caller."""
        return self.value_kind.startswith("hidden_")


@final
@dataclass(frozen=True, kw_only=True)
class KernelInfo:
    """A kernel's layout and resources. None means that the binary does not say.

    The fields have the names of AMD's metadata, on every backend.

    Attributes:
      name: As the linker sees it: mangled, unless the kernel is ``extern "C"``.
      symbol: The symbol that the loader looks up.
      args: An `ArgInfo` for each argument, hidden ones included.
      kernarg_segment_size: The bytes in its argument block.
      kernarg_segment_align: The alignment of that block.
      group_segment_fixed_size: The bytes of static shared memory for a group.
      private_segment_fixed_size: The bytes of stack for a work-item.
      max_flat_workgroup_size: The most work-items in a group.
      wavefront_size: The work-items in a wave, or warp.
      reqd_workgroup_size: The one group size that it works with.
      workgroup_size_hint: The group size that its source suggests.
      max_num_workgroups_x: The most groups along x.
      max_num_workgroups_y: The most groups along y.
      max_num_workgroups_z: The most groups along z.
      uniform_work_group_size: 1 if every group must be whole.
      uses_dynamic_stack: Whether its stack's size is unknown until it runs.
      sgpr_count: The scalar registers for a wave.
      vgpr_count: The vector registers for a work-item. On NVIDIA, the registers for a thread.
      agpr_count: The accumulator registers for a work-item.
      sgpr_spill_count: How many scalar registers it spills.
      vgpr_spill_count: How many vector registers it spills.
      workgroup_processor_mode: 1 if a group may span a pair of compute units.
      kind: ``"normal"``, or ``"init"`` or ``"fini"`` for one that runs on loading or unloading.
      language: The language of its source.
      language_version: That language's major and minor version.
      vec_type_hint: OpenCL's attribute of that name.
      device_enqueue_symbol: The symbol by which OpenCL device code enqueues it.
    """

    name: str
    symbol: str
    args: tuple[ArgInfo, ...]
    kernarg_segment_size: int
    kernarg_segment_align: int
    group_segment_fixed_size: int
    private_segment_fixed_size: int
    max_flat_workgroup_size: int
    wavefront_size: int
    reqd_workgroup_size: tuple[int, int, int] | None = None
    workgroup_size_hint: tuple[int, int, int] | None = None
    max_num_workgroups_x: int | None = None
    max_num_workgroups_y: int | None = None
    max_num_workgroups_z: int | None = None
    uniform_work_group_size: int | None = None
    uses_dynamic_stack: bool | None = None
    sgpr_count: int | None = None
    vgpr_count: int | None = None
    agpr_count: int | None = None
    sgpr_spill_count: int | None = None
    vgpr_spill_count: int | None = None
    workgroup_processor_mode: int | None = None
    kind: str | None = None
    language: str | None = None
    language_version: tuple[int, ...] | None = None
    vec_type_hint: str | None = None
    device_enqueue_symbol: str | None = None

    @property
    def explicit_args(self) -> list[ArgInfo]:
        """The entries of `args` that are not hidden."""
        return [arg for arg in self.args if not arg.hidden]
