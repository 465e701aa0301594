"""The record that a checked launch takes to the detector."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from hsastream.abi.info import KernelInfo
from hsastream.backends.base import Inspection, Reach
from hsastream.backends.cpu.checking.layout import Layout, Region
from hsastream.backends.cpu.checking.wording import Report
from hsastream.native._cpu import ffi, lib

_GROUP_SEGMENT, _COMPLETION_SIGNAL = slice(28, 32), slice(56, 64)  # of a dispatch packet
_WORD = 4  # bytes to a cell of shadow


class HostInspection(Inspection):
    def __init__(
        self, layout: Layout, kernel: KernelInfo, image: bytes, reach: Sequence[Reach]
    ) -> None:
        dynamic = int.from_bytes(image[_GROUP_SEGMENT], "little") - kernel.group_segment_fixed_size
        shared = layout.shared(kernel.name, dynamic)
        given = [_region(each) for each in reach if each.label]
        self._layout = layout
        self._regions = [*shared, *_mark_fixed([*given, *layout.variables]), *layout.unwatched]
        cells, count = _assign_cells(self._regions)
        self._table = ffi.new(
            "hs_region[]",
            [
                (
                    each.address % 2**64,
                    each.size,
                    cell,
                    ffi.cast("uint8_t *", each.written),
                    each.flags,
                )
                for each, cell in zip(self._regions, cells, strict=True)
            ],
        )
        start, size = layout.own
        self._check = ffi.new("hs_check *", (self._table, len(cells), count, start % 2**64, size))
        self._check.may_wait = any(each.concurrent for each in reach)
        changed = bytearray(image)
        changed[_COMPLETION_SIGNAL] = int(ffi.cast("uintptr_t", self._check)).to_bytes(8, "little")
        self.image = bytes(changed)

    def finding(self, describe: Callable[[int], str | None]) -> str | None:
        if self._check.finding.kind == lib.HS_NOTHING:
            return None
        placed = zip(self._regions, self._table, strict=True)
        regions = [region._replace(address=row.address) for region, row in placed]
        return Report(self._check.finding, regions, self._layout, self.image, describe).text()


def _region(reach: Reach) -> Region:
    flags = lib.HS_REGION_WRITABLE * reach.writable
    return Region(reach.address, reach.size, flags, reach.label, reach.item_size, reach.written)


def _mark_fixed(regions: Sequence[Region]) -> Iterator[Region]:
    """Flags those that overlap nothing writable."""
    writable = sorted(each for each in regions if each.flags & lib.HS_REGION_WRITABLE)
    starts = [each.address for each in writable]
    ends = [0, *accumulate((each.address + each.size for each in writable), max)]
    for region in regions:
        fixed = ends[bisect_left(starts, region.address + region.size)] <= region.address
        yield region._replace(flags=region.flags | lib.HS_REGION_FIXED * fixed)


def _assign_cells(regions: Sequence[Region]) -> tuple[list[int], int]:
    """Each region's first cell, and the number of cells. A word has one, however it is reached."""
    cells, count, end = [0] * len(regions), 0, None
    for index, region in sorted(enumerate(regions), key=lambda pair: pair[1].address):
        if region.flags & (lib.HS_REGION_UNWATCHED | lib.HS_REGION_FIXED):
            continue
        first, last = region.address // _WORD, -(-(region.address + region.size) // _WORD)
        end = first if end is None else max(end, first)
        cells[index] = count - (end - first)
        count += max(last - end, 0)
        end = max(end, last)
    return cells, count
