"""The harness, awaited from asyncio."""

import asyncio

import hsastream as hs
from tests.kit import ONE, open_kit


def test_sweeps_and_concurrency_run_and_time_out():
    async def main():
        async with open_kit("cpu") as kit:
            device, bound = kit.device, kit["nothing"].bind(**ONE)

            async def never(n):
                await asyncio.Event().wait()

            quick = {"warmup": 0, "max_time": 0.01}
            swept = await hs.bench.sweep(device, lambda n: bound, axes={"n": [1, 2, 3]}, **quick)
            assert (swept.stopped, [row.median > 0 for row in swept]) == (None, [True] * 3)
            stopped = await hs.bench.sweep(device, never, axes={"n": [1]}, timeout=0.01)
            assert stopped.stopped == "timed out"
            sizes = {"streams": [1, 2], "in_flight": [2], "duration": 0.01}
            assert len((await hs.bench.concurrency(device, bound, **sizes)).rows) == 2

    asyncio.run(main())
