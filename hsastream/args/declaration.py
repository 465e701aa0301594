"""What must be known to launch a kernel, beyond what its binary records."""

from __future__ import annotations

from dataclasses import dataclass

from hsastream.abi.info import KernelInfo
from hsastream.args.geometry import Size, cluster_of
from hsastream.backends.base import Entry
from hsastream.compiler.ctype import CType, parse_signature, parse_type
from hsastream.compiler.demangle import split_function
from hsastream.errors import ArgumentError, LoadError

TRITON_ADVICE = (
    "If it is a Triton kernel, load what triton.compile returns, or give module.kernel its "
    "signature=, block= (num_warps * warp_size) and shared= from Triton's metadata"
)
_SINGLY = (1, 1, 1)
_MOST_SCRATCH_POINTERS = 2  # Triton's global scratch, then its profiler's


@dataclass(frozen=True)
class Declaration:
    types: tuple[CType, ...] | None = None  # of the parameters that the user passes
    block: Size | None = None  # the only group size that works
    shared: int = 0  # dynamic shared memory that every launch needs
    scratch: tuple[int, ...] = ()  # for each trailing pointer that we supply, its bytes a group
    # For these two, None leaves it to the kernel's code.
    cooperative: bool | None = None
    cluster: Size | None = None

    def apply(self, entry: Entry) -> Entry:
        """The kernel as it is to be launched. Raises `LoadError` if its device cannot."""
        if not isinstance(self.cooperative, bool | None):
            raise ArgumentError(f"cooperative is True, False or None, not {self.cooperative!r}")
        cooperative = entry.cooperative if self.cooperative is None else self.cooperative
        cluster = cluster_of(self.cluster) or entry.cluster
        if cluster == _SINGLY and not entry.needs_cluster and entry.cluster is None:
            cluster = None
        try:
            if entry.needs_cluster and cluster is None:
                raise LoadError("its code requires clusters: give module.kernel a cluster=")
            if (cooperative, cluster) == (entry.cooperative, entry.cluster):
                return entry
            if entry.cluster not in (None, cluster):
                raise LoadError(f"its code requires clusters of {entry.cluster}, not {cluster}")
            return entry.launched(cooperative=cooperative, cluster=cluster)
        except LoadError as error:
            raise LoadError(f"{split_function(entry.info.name)[0]}: {error}") from None


def scratch_pointers(info: KernelInfo, declared: int) -> int:
    """How many arguments follow the declared ones, if they look like Triton's; else 0."""
    rest = info.explicit_args[declared:]
    pointers = all(arg.size == 8 and arg.value_kind != "by_value" for arg in rest)
    plausible = info.language is None and pointers and len(rest) <= _MOST_SCRATCH_POINTERS
    return len(rest) if plausible else 0


def declare(
    info: KernelInfo, types: tuple[CType, ...] | None, block: Size | None, shared: int | None
) -> Declaration:
    """From `module.kernel`. Naming a block or shared size is what marks a Triton kernel."""
    count = scratch_pointers(info, len(types)) if types is not None else 0
    if not count or (block is None and shared is None):
        return Declaration(types, block, shared or 0)
    if shared is None and any(arg.value_kind == "hidden_dynamic_lds_size" for arg in info.args):
        raise LoadError(f"{info.name} uses LDS, but its size is not in the file. {TRITON_ADVICE}")
    block = info.max_flat_workgroup_size if block is None else block
    return Declaration(types, block, shared or 0, (0,) * count)


def recorded_types(info: KernelInfo, parameters: str | None) -> tuple[CType, ...] | None:
    """The types in OpenCL's metadata, or in the parameter list of a C++ name."""
    names = [arg.type_name for arg in info.explicit_args]
    if names and all(names):
        return tuple(parse_type(str(name)) for name in names)
    return None if parameters is None else parse_signature(parameters)
