"""What a cooperative launch needs to know of a kernel and a processor."""

import re
from typing import NamedTuple

from hsastream.abi.info import KernelInfo
from hsastream.amdgpu import hidden, instructions
from hsastream.amdgpu.code_object import CodeObject

_MARKER = "hs_grid_marker"  # from backends/hsa/prelude.h
# The device library's barrier is a word of memory on these, and the global wave sync on others.
_WITHOUT_GWS = re.compile(r"gfx(9[45]|1[1-9]\d)[0-9a-f]")
_LARGE_REGISTER_FILES = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")
_SCALAR_REGISTERS, _SCALAR_GRANULE = 800, 16  # of a SIMD, before gfx10


class Units(NamedTuple):
    """A GPU's compute units."""

    processor: str
    number: int
    waves: int  # of each
    shared_bytes: int  # likewise


def needs_gws(processor: str) -> bool:
    return not _WITHOUT_GWS.fullmatch(processor)


def checks_its_barrier(code: CodeObject) -> bool:
    """Whether its `sync` is ours, which traps in a launch that is not cooperative."""
    return _MARKER in code.symbols


def uses_barrier(code: CodeObject, kernel: KernelInfo) -> bool:
    """Whether the compiler says so.

    An old compiler lists the argument for every kernel. A recent one also lists it for a kernel
    that it cannot see through, but then along with one that HIP code has no use for.

    No metadata shows a use of GWS, so there the kernel's own code is searched. A mistake can only
    refuse a launch, or make it cooperative.
    """
    if instructions.has_gws_barrier(code.target.processor, code.instructions[kernel.name]):
        return True
    seen_through = code.marked_as_hip and hidden.slot(kernel, hidden.COMPLETION_ACTION) is None
    listed = hidden.slot(kernel, hidden.MULTIGRID) is not None
    return listed and (seen_through or checks_its_barrier(code))


def _round_up(value: int, granule: int) -> int:
    return value + -value % granule


def resident_groups(units: Units, kernel: KernelInfo, block: int, shared: int) -> int:
    """HIP's reckoning, for a processor that needs no GWS. `shared` includes the static part."""
    vectors, scalars = kernel.vgpr_count or 1, kernel.sgpr_count or 1
    if units.processor.startswith("gfx9"):
        simds, registers, granule = 4, 512, 8
        most = _SCALAR_REGISTERS // _round_up(scalars, _SCALAR_GRANULE)
    else:
        large, halves = units.processor in _LARGE_REGISTER_FILES, kernel.wavefront_size // 32
        simds, most = 2, units.waves
        registers, granule = (1536 if large else 1024) // halves, (24 if large else 16) // halves
    waves = min(units.waves, simds * min(most, registers // _round_up(vectors, granule)))
    span = 2 if kernel.workgroup_processor_mode else 1
    groups = span * waves // -(-block // kernel.wavefront_size)
    if shared:  # unlike HIP, this allows for the blocks in which it is handed out
        taken = _round_up(shared, 1280 if units.processor == "gfx950" else 512)
        groups = min(groups, units.shared_bytes // taken)
    return groups * (units.number // span)
