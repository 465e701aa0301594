"""Words what the detector has found."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from hsastream.backends.cpu.checking.layout import Layout, Region
from hsastream.backends.cpu.checking.lines import Lines
from hsastream.native._cpu import lib

_GEOMETRY = struct.Struct("<4x3H2x3I")  # of a dispatch packet
_NEAR = 4096  # bytes; no other buffer is this close to one
_FAR = 1 << 20  # bytes; past this, which array was meant is a guess
_NULL_PAGES = 1 << 16
_CAUSES = {
    lib.HS_UNORDERED: "",
    lib.HS_LOST_UPDATE: "; an update can be lost, as volatile does not make it atomic",
    lib.HS_READER_UNFENCED: "; the reader needs a __threadfence() after it has seen the flag",
    lib.HS_LOCK_UNFENCED: "; each holder needs a __threadfence() after it has taken the lock",
    lib.HS_NARROW_FENCE: "; __threadfence_block() does not reach another group",
    lib.HS_NARROW_ATOMIC: "; a _block atomic is atomic only within its group",
}


class Report:
    def __init__(
        self,
        finding: Any,
        regions: Sequence[Region],
        layout: Layout,
        packet: bytes,
        describe: Callable[[int], str | None],
    ) -> None:
        self._finding, self._regions, self._describe = finding, regions, describe
        self._witnesses = list(finding.witnesses[0 : finding.witness_count])
        self._region = regions[finding.region] if finding.region >= 0 else None
        self._lines = Lines(layout)
        geometry = _GEOMETRY.unpack_from(packet)
        self._block, self._items = geometry[:3], geometry[3:]

    def text(self) -> str:
        return "\n".join([self._headline(), *map(self._account, self._witnesses)])

    def _headline(self) -> str:
        finding, writes = self._finding, self._witnesses[0].event & lib.HS_WRITE
        access = "write to" if writes else "read of"
        if finding.kind == lib.HS_DIVERGENT:
            return (
                "divergent barrier: some work-items of the group wait at it, and others pass it by"
            )
        if finding.kind == lib.HS_ABSENT:
            return f"absent lanes: mask {finding.mask:#010x} {self._mask_fault()}"
        if finding.kind == lib.HS_OUTSIDE or self._region is None:
            return self._outside(access, writes=bool(writes))
        place = self._place(self._region)
        headlines = {
            lib.HS_READ_ONLY: f"write through const {place}",
            lib.HS_MISALIGNED: f"misaligned {access} {place}, at an address that is not a multiple "
            f"of {finding.alignment}",
            lib.HS_UNWRITTEN: f"uninitialised read of {place}",
            lib.HS_RACE: f"race on {place}{_CAUSES[finding.cause]}",
            lib.HS_STUCK: f"endless wait on {place}; checking runs groups one after another, so "
            "none can wait for a later one unless the launch is cooperative",
        }
        return headlines[finding.kind]

    def _mask_fault(self) -> str:
        lanes = self._finding.lanes
        if lanes & ~self._finding.mask:
            return f"leaves out {_lanes(lanes)}, where it is used"
        if len(self._witnesses) == 1:
            return f"names {_lanes(lanes)}, which the shuffle reads, but which is not running"
        return f"names {_lanes(lanes)}, which did not come"

    def _place(self, region: Region, address: int | None = None) -> str:
        """An array whose type is not known is counted in what the access moves."""
        if not region.label:
            return "memory: a literal or a table of the module"
        offset = (self._finding.address if address is None else address) - region.address
        size = region.item_size or min(each.size for each in self._witnesses) or 1
        if not region.item_size and (offset % size or region.size % size):
            return f"{region.label}: byte {offset} of {region.size}"
        return f"{region.label}: index {offset // size} of {region.size // size}"

    def _outside(self, access: str, *, writes: bool) -> str:
        address = self._finding.address
        if address < _NULL_PAGES:
            return f"out-of-bounds {access} address {address:#x}, through a null pointer"
        named = [region for region in self._regions if region.label]
        nearest = min(named, key=self._distance, default=None)
        if nearest is None or not self._adjoins(nearest):
            used = self._region if self._region and self._region.label else None
            if (buffer := self._describe(address)) and not (used and "parameter" in used.label):
                return (
                    f"access missing from uses=: {access} {buffer}, which the launch was not given"
                )
            if used or nearest is None or self._distance(nearest) > _FAR:
                able = (each for each in named if each.flags & lib.HS_REGION_WRITABLE or not writes)
                given = (each for each in able if each.item_size)
                nearest = used or min(given, key=self._distance, default=None)
        if nearest is None:
            return f"out-of-bounds {access} address {address:#x}"
        # An access that starts inside is named by its first byte outside.
        end = nearest.address + nearest.size
        first = end if nearest.address <= address < end else address
        return f"out-of-bounds {access} {self._place(nearest, first)}"

    def _distance(self, region: Region) -> int:
        offset: int = self._finding.address - region.address
        return max(-offset, offset - region.size + 1, 0)

    def _adjoins(self, region: Region) -> bool:
        """Whether the address is just outside it, or in the buffer that it is a slice of."""
        if self._distance(region) <= _NEAR:
            return True
        low, high = sorted((self._finding.address, region.address))
        return all(map(self._describe, range(low, high, max(_NEAR, (high - low) // 1024))))

    def _account(self, witness: Any) -> str:
        line = self._lines.find(list(witness.calls[0 : witness.depth]))
        where = f"{line.file}:{line.number}" if line else "an unknown line"
        counts = [-(-items // size) for items, size in zip(self._items, self._block, strict=True)]
        group = _coordinates(witness.group, counts)
        axes = zip(self._items, self._block, group, strict=True)
        item = _coordinates(
            witness.item, [min(size, items - at * size) for items, size, at in axes]
        )
        account = f"  {_deed(witness)} at {where}, by work-item {item} of group {group}"
        return f"{account}\n    {line.text}" if line and line.text else account


def _deed(witness: Any) -> str:
    event = witness.event
    if event & (lib.HS_AT_BARRIER | lib.HS_AT_WARP):
        return "barrier" if event & lib.HS_AT_BARRIER else "warp operation"
    atomic = event & (lib.HS_INDIVISIBLE | lib.HS_ATOMIC_STORE)
    manner = "atomic " if atomic else "volatile " if event & lib.HS_STRONG else ""
    size = f"{witness.size} byte{'s' * (witness.size != 1)}"
    return f"{manner}{'write' if event & lib.HS_WRITE else 'read'} of {size}"


def _coordinates(number: int, extent: Sequence[int]) -> tuple[int, int, int]:
    row, x = divmod(number, extent[0])
    return x, row % extent[1], row // extent[1]


def _lanes(bits: int) -> str:
    lanes = [lane for lane in range(bits.bit_length()) if bits >> lane & 1]
    if len(lanes) == 1:
        return f"lane {lanes[0]}"
    if lanes[-1] - lanes[0] + 1 == len(lanes):
        return f"lanes {lanes[0]} to {lanes[-1]}"
    return f"lanes {', '.join(map(str, lanes))}"
