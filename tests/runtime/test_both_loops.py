"""The tests of streams, cancellation, hooks and faults, run again on asyncio.

They are written with anyio, whose scopes cancel again at every await, as a Starlette server's do.
`test_asyncio.py` covers asyncio's own ways to cancel, and has the few that also run on `cuda`.
"""

import asyncio
import contextlib
import inspect

from tests.api import test_streams
from tests.engine import test_faults, test_progress, test_spoiled
from tests.kit import open_kit
from tests.runtime import test_rpc

TRIO_ONLY = {
    test_streams.test_everything_else_is_a_checkpoint,
    # asyncio learns that an anyio scope was cancelled only once the task has yielded.
    test_streams.test_launch_always_checks_for_cancellation_and_yields_on_a_budget,
}
OPENED = {"kit", "device", "talkers"}  # async fixtures, which pytest would run in trio


def on_asyncio(test):
    parameters = inspect.signature(test).parameters.values()
    wanted = {each.name for each in parameters if each.default is each.empty}

    async def run(values):
        values["backend"] = values["surviving"]
        async with contextlib.AsyncExitStack() as stack:
            if wanted & OPENED:
                kit = await stack.enter_async_context(open_kit(values["backend"]))
                values |= {"kit": kit, "device": kit.device}
            if "talkers" in wanted:
                values["talkers"] = await kit.device.compile(test_rpc.SOURCE + test_rpc.TALKERS)
            await test(**{name: values[name] for name in wanted})

    def again(**values):
        asyncio.run(run(values))

    names = sorted(wanted - OPENED - {"backend"} | {"surviving"})
    again.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    )
    again.pytestmark = [mark for mark in getattr(test, "pytestmark", ()) if mark.name != "trio"]
    return again


for module in (test_faults, test_progress, test_rpc, test_spoiled, test_streams):
    for name, function in inspect.getmembers(module, inspect.iscoroutinefunction):
        if name.startswith("test_") and function not in TRIO_ONLY:
            globals()[name] = on_asyncio(function)
