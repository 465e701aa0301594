"""Ways to say how large a launch is, and their check against the kernel and the device."""

import functools
import math
import operator
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from hsastream.abi.packet import Geometry, Triple
from hsastream.amdgpu import openmp
from hsastream.amdgpu.openmp import Teams
from hsastream.backends.base import Entry, Limits
from hsastream.errors import GeometryError

Size = int | Sequence[int]

_DEFAULT_BLOCKS = {1: (256,), 2: (16, 16), 3: (8, 8, 4)}
_TEAMS_VARIABLES = {
    "OMP_NUM_TEAMS": "most_teams",
    "OMP_TEAMS_THREAD_LIMIT": "most_threads",
    "LIBOMPTARGET_AMDGPU_TEAMS_PER_CU": "teams_per_unit",
    "LIBOMPTARGET_MIN_THREADS_FOR_LOW_TRIP_COUNT": "fewest_threads",
}
_REUSE_VARIABLE = "LIBOMPTARGET_REUSE_BLOCKS_FOR_HIGH_TRIP_COUNT"
_YES, _NO = ("", "1", "true", "yes", "on"), ("0", "false", "no", "off")


class Cover(tuple[int, ...]):
    """A grid of whole groups, counted in work-items. A tuple is the quickest thing to make."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"cover({tuple(self) if len(self) > 1 else self[0]})"


class Exactly(tuple[int, ...]):
    """A grid whose last group may be partial, counted in work-items."""

    offset: tuple[int, ...] = ()

    def __repr__(self) -> str:
        offset = f", offset={self.offset}" if self.offset else ""
        return f"exactly({tuple(self) if len(self) > 1 else self[0]}{offset})"


class _Shifted(Exactly):
    """One with an offset. `native/launch` does not know this type, so leaves it to `resolve`."""


Items = Cover | Exactly
Grid = Size | Cover | Exactly | Teams


def _sizes(value: Any, what: str, least: int = 0) -> tuple[int, ...]:
    """`torch.compile` traces this. It may not know `|`, and `index` would fix a dynamic size."""
    plain = isinstance(value, (tuple, list)) and not isinstance(value, (Cover, Exactly))
    try:
        given = value if plain else (value,)
        sizes = tuple([size if type(size) is int else operator.index(size) for size in given])
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise GeometryError(f"{what} must be 1 to 3 integers of at least {least}, but is {value!r}")
    return sizes


def cover(items: Size, *more: int) -> Cover:
    """A grid of whole groups with at least this many work-items.

    The kernel needs a bounds check, as the last group may reach past the end.

    Args:
      items: A count, or a tuple of up to three.
      more: The other dimensions, if they are not given as a tuple.

    Raises:
      GeometryError: if a count is negative or no integer.

    Example::

        await stream.launch(blur, image, out, grid=hs.cover((width, height)))
    """
    if type(items) is int and items >= 0 and not more:
        return Cover((items,))
    return Cover(_sizes((items, *more) if more else items, "the count given to cover"))


def exactly(items: Size, *, offset: Size | None = None) -> Exactly:
    """A grid of just this many work-items, for a kernel whose last group may be partial.

    Args:
      items: A count, or a tuple of up to three.
      offset: OpenCL's global offset, with as many dimensions.

    Raises:
      GeometryError: if a count is negative or no integer.
    """
    if type(items) is int and items >= 0 and offset is None:
        return Exactly((items,))
    counts = _sizes(items, "the count given to exactly")
    if offset is None:
        return Exactly(counts)
    grid = _Shifted(counts)
    grid.offset = _sizes(offset, "offset")
    if len(grid.offset) != len(counts):
        raise GeometryError(f"offset {offset} needs as many dimensions as the grid {items}")
    return grid


def _clause(value: object, name: str, least: int) -> int | None:
    if value is None:
        return None
    if not isinstance(value, Integral) or int(value) < least:
        raise GeometryError(f"{name} must be an integer of at least {least}, but is {value!r}")
    return int(value)


def _setting(variable: str, text: str) -> int:
    try:
        return int(text.strip() or 0)
    except ValueError:
        raise GeometryError(f"{variable} must be an integer, but is {text!r}") from None


@functools.lru_cache(maxsize=1024)
def _intern_teams(
    trip_count: int | None, num_teams: int | None, thread_limit: int | None, reuse: str, *texts: str
) -> Teams:
    if (word := reuse.strip().lower()) not in _YES + _NO:
        raise GeometryError(f"{_REUSE_VARIABLE} must be true or false, but is {reuse!r}")
    numbers = zip(_TEAMS_VARIABLES.values(), map(_setting, _TEAMS_VARIABLES, texts), strict=True)
    settings = {field: number for field, number in numbers if number > 0}
    return Teams(trip_count, num_teams, thread_limit, reuse_teams=word in _YES, **settings)


def teams(
    trip_count: int | None = None, num_teams: int | None = None, thread_limit: int | None = None
) -> Teams:
    """The launch that OpenMP would choose for a loop, under the environment as it is now.

    There may be fewer work-items than iterations, so the kernel must stride over its loop.

    Args:
      trip_count: How many iterations the loop has, if that is known.
      num_teams: As OpenMP's clause.
      thread_limit: As OpenMP's clause.

    Raises:
      GeometryError: if an argument, or one of OpenMP's environment variables, is not valid.
    """
    return _intern_teams(
        _clause(trip_count, "trip_count", 0),
        _clause(num_teams, "num_teams", 1),
        _clause(thread_limit, "thread_limit", 1),
        *(os.environ.get(variable, "") for variable in (_REUSE_VARIABLE, *_TEAMS_VARIABLES)),
    )


def _triple(sizes: Sequence[int], fill: int = 1) -> Triple:
    x, y, z = (*sizes, fill, fill, fill)[:3]
    return x, y, z


def cluster_of(cluster: Size | None) -> Triple | None:
    return None if cluster is None else _triple(_sizes(cluster, "cluster", 1))


def default_block(entry: Entry, grid: Grid) -> tuple[int, ...]:
    if required := entry.info.reqd_workgroup_size:
        return required[: max(axis + 1 for axis in range(3) if axis == 0 or required[axis] > 1)]
    if not isinstance(grid, Items):
        raise GeometryError(
            f"grid={grid!r} counts groups, so it needs block= too; or pass grid=hs.cover(items)"
        )
    block, most = list(_DEFAULT_BLOCKS[len(grid)]), entry.info.max_flat_workgroup_size
    if len(block) == 1:
        return (min(block[0], most),)
    while math.prod(block) > most:
        block[block.index(max(block))] //= 2
    return tuple(block)


def _check_block(entry: Entry, limits: Limits, block: Triple) -> None:
    info = entry.info
    if info.reqd_workgroup_size and block != tuple(info.reqd_workgroup_size):
        raise GeometryError(f"the kernel requires block={info.reqd_workgroup_size}, not {block}")
    if math.prod(block) > info.max_flat_workgroup_size:
        raise GeometryError(
            f"block={block} has {math.prod(block)} work-items, "
            f"but the kernel allows at most {info.max_flat_workgroup_size}"
        )
    if any(map(operator.gt, block, limits.block)):
        raise GeometryError(f"block={block} exceeds the device's limit of {limits.block}")


def _check_grid(entry: Entry, limits: Limits, geometry: Geometry) -> None:
    if entry.environment and max(geometry.items[1:]) > 1:
        raise GeometryError("an OpenMP kernel has one dimension: use grid=hs.teams(trip_count)")
    for axis, name in enumerate("xyz"):
        items, size, groups = geometry.items[axis], geometry.block[axis], geometry.groups[axis]
        if items > limits.items[axis]:
            raise GeometryError(
                f"{groups} groups of {size} make {items} work-items in {name}, but the limit is "
                f"{limits.items[axis]}: use fewer groups, and a loop in the kernel"
            )
        if groups > limits.groups[axis]:
            raise GeometryError(
                f"the grid has {groups} groups in {name}, but the limit is {limits.groups[axis]}"
            )
        if items % size and not entry.partial_groups:
            raise GeometryError(
                f"{items} work-items in {name} are not whole groups of {size}, and the kernel "
                "allows no partial group: use hs.cover, with a bounds check in the kernel"
            )


def _check_together(entry: Entry, geometry: Geometry) -> None:
    """For groups that run at once: those of a cluster, or of a cooperative grid."""
    groups, cluster = geometry.groups, entry.cluster or (1, 1, 1)
    if any(map(operator.mod, groups, cluster)):
        raise GeometryError(f"a grid of {groups} groups is not whole clusters of {cluster}")
    if any(map(operator.mod, geometry.items, geometry.block)):
        raise GeometryError("a cooperative launch has only whole groups: use hs.cover")
    most = entry.resident_groups(math.prod(geometry.block), geometry.shared)
    if math.prod(groups if entry.cooperative else cluster) > most:
        whole = (
            f"a cooperative grid of {groups}" if entry.cooperative else f"a cluster of {cluster}"
        )
        raise GeometryError(
            f"{whole} groups must all run at once, but with block={geometry.block} and "
            f"shared={geometry.shared} only {most} can: see kernel.resident_groups"
        )


def _check_shared(entry: Entry, limits: Limits, shared: int) -> int:
    if not hasattr(shared, "__index__") or shared < 0:
        raise GeometryError(f"shared must be a count of bytes, but is {shared!r}")
    fixed = entry.info.group_segment_fixed_size
    if fixed + shared > limits.shared_bytes:
        raise GeometryError(
            f"{shared} bytes of dynamic and {fixed} of static shared memory (LDS) "
            f"exceed the device's {limits.shared_bytes}"
        )
    return int(shared)


def _resolve_teams(
    entry: Entry, limits: Limits, asked: Teams, block: Size | None, shared: int
) -> Geometry:
    fixed = entry.info.reqd_workgroup_size if block is None else _sizes(block, "block", 1)
    if fixed and math.prod(fixed) != fixed[0]:
        raise GeometryError(f"teams have one dimension, but the block is {fixed}")
    if fixed and asked.thread_limit and fixed[0] > asked.thread_limit:
        raise GeometryError(f"a block of {fixed[0]} exceeds thread_limit={asked.thread_limit}")
    capacity = openmp.Capacity(
        threads=min(limits.block[0], entry.info.max_flat_workgroup_size),
        teams=min(limits.groups[0], limits.items[0] // limits.block[0]),
        compute_units=limits.compute_units,
        warp_size=entry.info.wavefront_size,
    )
    kernel = entry.environment or openmp.KernelEnvironment()
    count, threads = openmp.shape(asked, kernel, capacity, fixed[0] if fixed else None)
    return replace(resolve(entry, limits, count, threads, shared), mode=kernel.mode)


def resolve(
    entry: Entry, limits: Limits, grid: Grid | None, block: Size | None, shared: int
) -> Geometry:
    if grid is None:
        raise GeometryError("a launch needs grid=: a count of groups, or hs.cover(items)")
    if isinstance(grid, Teams):
        return _resolve_teams(entry, limits, grid, block, shared)
    counts = tuple(grid) if isinstance(grid, Items) else _sizes(grid, "grid")
    sizes = default_block(entry, grid) if block is None else _sizes(block, "block", 1)
    full = _triple(sizes)
    _check_block(entry, limits, full)
    pairs = list(zip(_triple(counts), full, strict=True))
    offset: tuple[int, ...] = ()
    if not isinstance(grid, Items):
        items = [groups * size for groups, size in pairs]
    elif isinstance(grid, Exactly):
        items, offset = list(_triple(counts)), grid.offset
    else:
        items = [-(-count // size) * size for count, size in pairs]
    if any(offset) and not entry.global_offsets:
        raise GeometryError(
            "the kernel takes no global offset, as only OpenCL has one: pass it as an argument"
        )
    shared = _check_shared(entry, limits, shared)
    geometry = Geometry(
        _triple(items), full, max(len(counts), len(sizes)), shared, _triple(offset, 0)
    )
    _check_grid(entry, limits, geometry)
    if (entry.cooperative or entry.cluster) and all(geometry.items):
        _check_together(entry, geometry)
    return geometry
