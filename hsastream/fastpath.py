"""Straight-line code for the common launch, generated for each list of parameters.

A loop over the parameters would cost more than the rest of a launch. The generated function makes
every check but that of the thread, which the ring makes. It returns None, having done nothing,
unless all pass and the launch can be published at once. The general path then queues the launch or
explains what is wrong with it.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from hsastream import shortcut
from hsastream.future import Future
from hsastream.native._core import lib
from hsastream.parameters import Local, Mismatch, Number, Parameter, Pointer, Supplied

FastPath = Callable[..., Future | None]

_TEMPLATE = """
def launch(lane, queue, target, args, grid, block, shared, after):
    try:
        {fetch}
        if not ({checks}):
            return None
        {prepare}
    except DECLINED:
        return None
    if after is not NOTHING or not ({ours}):
        return shortcut(lane, queue, {kernel}, {packed}, ({reads}), ({writes}), after)
    position = {publish}
    if position == 0:
        return None
    lane.last = {records}future = Future()
    future.kernel = {kernel}
    future._lane = lane
    future._queue = queue
    future._position = position
    queue.works.append(future)
    queue.kept.append({kept})
    return future
"""
_BAD_INPUT = (AttributeError, LookupError, TypeError, ValueError, OverflowError, struct.error)
_NAMES = {
    "DECLINED": (*_BAD_INPUT, Mismatch),
    "Future": Future,
    "NOTHING": shortcut.NOTHING,
    "hs_launch": lib.hs_launch,
    "hs_launch_bound": lib.hs_launch_bound,
    "shortcut": shortcut.launch,
}


def _build(
    names: dict[str, Any],
    fetch: list[str],
    checks: list[str],
    writes: dict[int, bool],
    **parts: str,
) -> FastPath:
    """`writes` tells, for each `a{i}` that is a buffer, whether the kernel may write to it."""
    fetch += [f"s{i} = a{i}._segment" for i in writes]
    ours = [f"s{i}.owner is lane" if w else f"lane in s{i}.readers" for i, w in writes.items()]
    records = (f"s{i}.writer = " if w else f"s{i}.readers[lane] = " for i, w in writes.items())
    source = _TEMPLATE.format(
        fetch="; ".join(fetch),
        checks=" and ".join([*checks, "target._scheduler is lane.scheduler"]),
        ours=" and ".join(ours) or "True",
        reads="".join(f"a{i}, " for i in writes if not writes[i]),
        writes="".join(f"a{i}, " for i in writes if writes[i]),
        records="".join(records),
        **parts,
    )
    namespace = _NAMES | names
    exec(compile(source, "<hsastream fast path>", "exec"), namespace)
    launch: FastPath = namespace["launch"]
    return launch


def _unpack(count: int, source: str) -> str:
    return f"[{', '.join(f'a{i}' for i in range(count))}] = {source}"


def for_kernel(parameters: Sequence[Parameter], pack: Callable[..., bytes]) -> FastPath:
    names: dict[str, Any] = {"pack": pack}
    checks, values, writes, i = [], [], {}, -1
    for parameter in parameters:
        if isinstance(parameter, Local) or (
            isinstance(parameter, Supplied) and parameter.group_bytes
        ):
            return decline  # these shape the plan, or need memory of their own
        i += not isinstance(parameter, Supplied)
        if isinstance(parameter, Supplied):
            values.append(str(parameter.value))
        elif isinstance(parameter, Pointer):
            names[f"tags{i}"], writes[i] = parameter.accepted, parameter.writes
            checks.append(f"a{i}._tag in tags{i}")
            values.append(f"a{i}._address")
        elif isinstance(parameter, Number) and parameter.divisor == 1:
            names[f"types{i}"] = parameter.types
            checks.append(f"type(a{i}) in types{i}")
            values.append(f"a{i}")
        else:
            names[f"convert{i}"] = parameter.convert
            values.append(f"convert{i}(a{i})")
    return _build(
        names,
        [_unpack(i + 1, "args")],
        checks,
        writes,
        prepare="plan = target._plans[grid, block, shared].native; "
        f"packed = pack({', '.join(values)})",
        packed="plan, packed",
        publish="hs_launch(queue.ring, plan, packed)",
        kernel="target",
        kept="args",
    )


@functools.lru_cache(maxsize=256)
def for_bound(reads: int, writes: int) -> FastPath:
    """For a `Bound` whose `_buffers` are this many that it reads, then those that it writes."""
    checks = ["grid is None", "block is None", "shared == 0", "not args"]
    return _build(
        {},
        [_unpack(reads + writes, "target._buffers")],
        checks,
        {i: i >= reads for i in range(reads + writes)},
        prepare="",
        packed="target._plan.native, target._packed",
        publish="hs_launch_bound(queue.ring, target._native)",
        kernel="target.kernel",
        kept="target",
    )


def decline(*_: object) -> None:
    """The fast path of what has none."""
