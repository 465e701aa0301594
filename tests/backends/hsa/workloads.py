"""The same work through HIP or through hsastream. Prints the rig's counts for each, as JSON.

The arguments are "hip" or "hsastream", and SOURCE's code object.
"""

import ctypes
import json
import sys
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np
import trio

import hsastream as hs
from tests.backends.hsa.harness import eventually
from tests.vgpu import control
from tests.vgpu.selftest import hip

SOURCE = 'extern "C" __global__ void step(unsigned *x) { x[blockIdx.x * 64 + threadIdx.x] += 1; }'
ITEMS = 1 << 19  # so many that HIP's copies use the copy engines, as ours do
TOUCHED, KERNELS, STEPS = 64, 20, 5
NAMES = ("chain", "graph", "pipeline")


def take_counts():
    eventually(control.drained)
    return control.take_counts()


def check(result, rounds):
    assert (result[:TOUCHED] == rounds * KERNELS).all() and not result[TOUCHED:].any()


def through_hip(code):
    module, stream = hip.Module(code), hip.create("hipStreamCreate")
    zeros, result = hip.shared_words(ITEMS), hip.shared_words(ITEMS)
    x = hip.upload(zeros)

    def kernels():
        for _ in range(KERNELS):
            module.launch("step", 1, TOUCHED, x, stream=stream)

    def copy(target, source):
        hip.call("hipMemcpyAsync", target, source, c_size_t(4 * ITEMS), hip.COPY_DEFAULT, stream)

    def pipeline():
        copy(x, hip.address(zeros))
        kernels()
        copy(hip.address(result), x)

    captured = c_void_p()
    hip.call("hipStreamBeginCapture", stream, 0)
    kernels()
    hip.call("hipStreamEndCapture", stream, ctypes.byref(captured))
    graph = hip.create("hipGraphInstantiate", captured, None, None, c_size_t(0))
    counts = {}
    steps = kernels, lambda: hip.call("hipGraphLaunch", graph, stream), pipeline
    for name, step in zip(NAMES, steps, strict=True):
        for repeats in (1, STEPS):  # the first warms up
            take_counts()
            for _ in range(repeats):
                step()
                hip.call("hipStreamSynchronize", stream)
        counts[name] = take_counts()
        if step is not pipeline:
            hip.download(x, result)
        check(result, 1 if step is pipeline else len(counts) * (1 + STEPS))
    return counts


async def through_hsastream(code):
    async with hs.open_device("hsa") as device, device.open_stream() as stream:
        kernel = (await device.load(code))["step"]
        zeros, result = (device.empty(ITEMS, np.uint32, memory="host") for _ in range(2))
        np.asarray(zeros)[:] = 0
        x = await device.upload(np.zeros(ITEMS, np.uint32))
        graph = device.graph([kernel.bind(x, grid=1, block=TOUCHED)] * KERNELS)

        async def kernels():
            for _ in range(KERNELS):
                future = await stream.launch(kernel, x, grid=1, block=TOUCHED)
            return future

        async def pipeline():
            await stream.copy(x, zeros)
            await kernels()
            return await stream.copy(result, x)

        counts = {}
        steps = kernels, lambda: stream.launch(graph), pipeline
        for name, step in zip(NAMES, steps, strict=True):
            for repeats in (1, STEPS):
                take_counts()
                for _ in range(repeats):
                    await (await step())
            counts[name] = take_counts()
            if step is pipeline:
                check(np.asarray(result), 1)
            else:
                check(await x.download(), len(counts) * (1 + STEPS))
        return counts


if __name__ == "__main__":
    launcher, code = sys.argv[1], Path(sys.argv[2]).read_bytes()
    print(json.dumps(through_hip(code) if launcher == "hip" else trio.run(through_hsastream, code)))
