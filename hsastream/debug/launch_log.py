"""`HSASTREAM_TRACE=1`: an event for each launch, with the facts that explain its occupancy."""

import math
import sys

import structlog

from hsastream.engine.above import Observer
from hsastream.engine.ops import Kind
from hsastream.engine.task import Task
from hsastream.native._launch import Op


class LaunchLog(Observer):
    def submitted(self, task: Task) -> None:
        if task.op.kind == Kind.KERNEL:
            _record(task.op, task.order.stream.name)


def _record(op: Op, stream: str) -> None:
    """The variable is itself the request to see these, so they do not wait for a configuration."""
    if structlog.is_configured():
        log = structlog.get_logger("hsastream")
    else:
        renderer = structlog.processors.LogfmtRenderer(key_order=["event"])
        log = structlog.wrap_logger(structlog.PrintLogger(sys.stderr), processors=[renderer])
    info, grid, block = op.subject.info, op.grid, op.block
    geometry = op.signature.resolve(grid, block, op.shared)
    log.info(
        "launch",
        name=op.subject.name,
        stream=stream,
        mode=geometry.mode,
        groups=math.prod(geometry.groups),
        group_size=math.prod(geometry.block),
        asked=f"grid={grid!r}" + ("" if block is None else f", block={block!r}"),
        trip_count=getattr(grid, "trip_count", None),
        lds=info.group_segment_fixed_size + geometry.shared,
        sgprs=info.sgpr_count,
        vgprs=info.vgpr_count,
        sgpr_spills=info.sgpr_spill_count,
        vgpr_spills=info.vgpr_spill_count,
    )
