"""A checked launch geometry, and the AQL packets that carry work.

An *image* is what the ring takes: packets, each followed by its block of arguments.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

Triple = tuple[int, int, int]

_DISPATCH = struct.Struct("<H22xIIQ12xIQ")
_FILL = struct.Struct("<HH8xI8x2Q8xII8x")
_ORDERED = 1 << 8 | 2 << 9 | 2 << 11  # the barrier bit, and fences of system scope
_VENDOR, _KERNEL_DISPATCH, _BARRIER_AND = 0, 2, 3
_FILL_FORMAT = 0x81

HOST_MEMORY, MAY_WAIT, PEER_MEMORY = 4, 8, 16  # the flags of `native/core/packet.h`
PACKET_BYTES = _DISPATCH.size
VENDOR_HEADER = _ORDERED | _VENDOR
EMPTY_PACKET = struct.pack("<H62x", _ORDERED | _BARRIER_AND)


class Quantity(IntEnum):
    """A number that follows from the geometry. One that has three axes takes the next two too."""

    ITEMS = 0
    BLOCK = 3
    OFFSET = 6
    DIMENSIONS = 9
    SHARED = 10
    GROUPS = 11
    WHOLE_GROUPS = 14
    REMAINDER = 17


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

    def quantities(self) -> tuple[int, ...]:
        """The value of each `Quantity`, by its number."""
        whole, remainder = zip(*map(divmod, self.items, self.block), strict=True)
        given = (*self.items, *self.block, *self.offset, self.dimensions, self.shared)
        return (*given, *self.groups, *whole, *remainder)


class Field(NamedTuple):
    """A place in an image, to which each launch adds a quantity."""

    quantity: int
    offset: int
    size: int


class DispatchTemplate(NamedTuple):
    """A kernel's image before any launch: all but its geometry and its explicit arguments."""

    image: bytes
    fields: tuple[Field, ...]

    def with_geometry(self, geometry: Geometry) -> bytearray:
        """For the few launches that a backend makes itself. `native/launch` does the rest."""
        image, values = bytearray(self.image), geometry.quantities()
        for quantity, offset, size in self.fields:
            value = int.from_bytes(image[offset : offset + size], "little") + values[quantity]
            image[offset : offset + size] = value.to_bytes(size, "little")
        return image

    def fixing(self, quantity: Quantity, value: int) -> "DispatchTemplate":
        """The same, but with one value for this quantity whatever the geometry."""
        image = bytearray(self.image)
        for _, offset, size in (field for field in self.fields if field.quantity == quantity):
            image[offset : offset + size] = value.to_bytes(size, "little")
        return DispatchTemplate(
            bytes(image), tuple(f for f in self.fields if f.quantity != quantity)
        )


def _packet_fields(grid: Quantity) -> Iterator[Field]:
    yield Field(Quantity.DIMENSIONS, 2, 2)
    yield Field(Quantity.SHARED, 28, 4)
    for axis in range(3):
        yield Field(Quantity.BLOCK + axis, 4 + 2 * axis, 2)
        yield Field(grid + axis, 12 + 4 * axis, 4)


def dispatch_template(
    kernel_object: int,
    kernarg: bytes,
    *,
    group_segment: int = 0,
    private_segment: int = 0,
    signal: int = 0,
    grid: Quantity = Quantity.ITEMS,
    hidden: Iterable[Field] = (),
) -> DispatchTemplate:
    """AQL's grid counts work-items. The offsets of `hidden` count from the start of `kernarg`."""
    sizes = (private_segment, group_segment, kernel_object, len(kernarg), signal)
    shifted = (Field(quantity, PACKET_BYTES + offset, size) for quantity, offset, size in hidden)
    packet = _DISPATCH.pack(_ORDERED | _KERNEL_DISPATCH, *sizes)
    return DispatchTemplate(packet + kernarg, (*_packet_fields(grid), *shifted))


def fill_image(target: int, size: int, pattern: bytes, flags: int = 0) -> bytes:
    """The pattern's length must divide the size."""
    if not size:
        return EMPTY_PACKET
    period = len(pattern)
    return _FILL.pack(VENDOR_HEADER, _FILL_FORMAT, period, target, size, flags, period) + pattern
