"""A checked launch geometry, and the AQL dispatch packet that carries it."""

import struct
from dataclasses import dataclass

Triple = tuple[int, int, int]

_DISPATCH = struct.Struct("<HH3H2x3IIIQ24x")
_ORDERED = 1 << 8 | 2 << 9 | 2 << 11  # the barrier bit, and fences of system scope
_VENDOR, _KERNEL_DISPATCH, _BARRIER_AND = 0, 2, 3

PACKET_BYTES = _DISPATCH.size
VENDOR_HEADER = _ORDERED | _VENDOR
EMPTY_PACKET = struct.pack("<H62x", _ORDERED | _BARRIER_AND)


@dataclass(frozen=True)
class Geometry:
    """Unused dimensions are 1. `items` is a multiple of `block` unless groups may be partial."""

    items: Triple
    block: Triple
    dimensions: int
    shared: int = 0  # dynamic shared memory, in bytes
    offset: Triple = (0, 0, 0)
    mode: str = "grid"  # for the launch log; under `teams`, OpenMP's execution mode

    @property
    def groups(self) -> Triple:
        x, y, z = (-(-items // size) for items, size in zip(self.items, self.block, strict=True))
        return x, y, z


def dispatch_packet(
    geometry: Geometry, grid: Triple, kernel_object: int, group_segment: int, private_segment: int
) -> bytes:
    """The packet, less its kernarg address. AQL's `grid` counts work-items."""
    header = _ORDERED | _KERNEL_DISPATCH
    sizes = (*geometry.block, *grid, private_segment, group_segment)
    return _DISPATCH.pack(header, geometry.dimensions, *sizes, kernel_object)
