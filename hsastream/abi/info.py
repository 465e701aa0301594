"""What is known of a kernel. Fields carry the names of the AMDGPU metadata, on every backend."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ArgInfo:
    """One entry of the kernarg segment."""

    offset: int
    size: int
    value_kind: str  # "by_value", "global_buffer", "hidden_...", ...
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
        return self.value_kind.startswith("hidden_")


@dataclass(frozen=True, kw_only=True)
class KernelInfo:
    """A kernel's layout and resources. None means that the binary does not say."""

    name: str  # as the linker sees it: mangled, unless the kernel is extern "C"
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
    vgpr_count: int | None = None  # on NVIDIA, registers a thread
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
        return [arg for arg in self.args if not arg.hidden]
