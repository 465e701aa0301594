"""An error that is kept holds none of its request's buffers, and can still be read."""

import contextlib
import gc
import traceback

import numpy as np
import pytest

import hsastream as hs
from tests import loops
from tests.kit import ONE, until

SIZE = 1 << 20
SOURCE = """#include <hsastream/rpc.h>
__global__ void ask(char*) { hs_call(1); }
__global__ void say(char*) { printf("a"); }
__global__ void trap(char*) { __trap(); }"""


def failing(buffer):
    def innermost(local):
        raise KeyError(local.size)

    def function(*_):
        try:
            innermost(buffer)
        except KeyError as error:
            cause = error
        try:
            innermost(buffer)
        except KeyError as error:
            raise ExceptionGroup("both", [error]) from cause

    return function


async def given_back(device):
    def few():
        gc.collect()
        return device.statistics().pool_used_bytes < SIZE

    await until(few)


@loops.each
@pytest.mark.parametrize("source", ["external", "ask", "say", "trap"])
async def test_an_error_that_is_kept_holds_no_buffer(source):
    async def request():
        buffer = device.empty(SIZE, np.int8)
        function = failing(buffer)
        async with device.open_stream(on_print=function, handlers={1: function}) as stream:
            if source == "external":
                await stream.launch(device.external(function, writes=[buffer, spoiled]))
            else:
                await stream.launch(module[source], buffer, uses=[spoiled], **ONE)

    async def read():
        unrelated = device.empty(SIZE, np.int8)
        await spoiled.download()
        return unrelated

    async with hs.open_device("cpu") as device:
        module, spoiled = await device.compile(SOURCE), device.zeros(1, np.int8)
        for step in (request, read):
            with contextlib.suppress(ExceptionGroup, hs.KernelFault):
                await step()
                pytest.fail("it did not raise")
            await given_back(device)
        with pytest.raises((ExceptionGroup, hs.KernelFault)) as caught:
            await spoiled.download()
    text = "".join(traceback.format_exception(caught.value))
    assert source == "trap" or ("in innermost" in text and "raise KeyError(local.size)" in text)
