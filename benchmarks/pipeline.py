"""Many clients, each with an upload, eight kernels and a download, on trio and on asyncio."""

import argparse
import asyncio
import gc
import sys
from dataclasses import replace
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line
from hsastream.bench import pipeline
from hsastream.bench.cupy_pipeline import rival_for
from hsastream.bench.heats import with_ratios
from hsastream.bench.request_cost import request_cost


async def measure(loop: str, options: argparse.Namespace, whole: hs.bench.Report) -> bool:
    """Whether any contender failed."""
    failed = False
    async with hs.open_device(options.device) as device:
        ours, (rival, note) = await pipeline.Pipeline.make(device), rival_for(device)
        print(f"{device} on {loop}", note, "", sep="\n")
        for heat in pipeline.heats(ours, rival, quick=options.quick):
            gc.collect()  # or the last race's streams and buffers are freed within this one
            report = await heat.run(device, options.rounds)
            rates = (f"{1 / row.median:,.0f}" if row.samples else "-" for row in report)
            print(f"{with_ratios(report)}Requests a second: {'; '.join(rates)}\n", flush=True)
            whole.describe("requests", device)
            whole.rows += [
                replace(row, params={"loop": loop, "race": heat.title}) for row in report
            ]
            failed |= any(row.error for row in report)
        heat = await request_cost(device, quick=options.quick)
        print(with_ratios(await heat.run(device, options.rounds)), flush=True)
    return failed


if __name__ == "__main__":
    switches = {"quick": "only show that the races run", "save": "write pipeline.json"}
    options, whole = command_line(__doc__, 5, run_kernels=True, **switches), hs.bench.Report()
    failed = trio.run(measure, "trio", options, whole)
    failed |= asyncio.run(measure("asyncio", options, whole))
    if options.save:
        whole.save("pipeline.json")
    sys.exit(failed)
