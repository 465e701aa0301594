"""A request of a 16 KiB upload, eight kernels and a small download, through hsastream and HIP.

It races the host's time to queue a request. On the virtual GPU it also counts the system-scope
fences and the interrupts of requests that are awaited one by one. There, kernels are retired unrun
unless `--check` is given, which also checks every contender's answer.
"""

import ctypes
import os
import sys
import time
from collections.abc import Awaitable, Callable
from ctypes import c_int, c_size_t, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import trio
from numpy.typing import NDArray

import hsastream as hs
from benchmarks.common import command_line, race
from benchmarks.peers import c_loops
from hsastream.bench.hip import Hip
from tests import vgpu
from tests.vgpu import control

SOURCE = r"""
extern "C" __global__ void step(const unsigned* in, unsigned* out, int shift) {
    int i = blockIdx.x * 256 + threadIdx.x;
    out[i] = in[i] + in[(i + shift) % 4096];
}
"""
ITEMS, BLOCK, KERNELS, RESULT_ITEMS = 4096, 256, 8, 68
IN_FLIGHT, COUNTED = 32, 50
FRAME = np.random.default_rng(0).integers(0, 256, ITEMS, np.uint32)

_TO_DEVICE, _TO_HOST, _CAPTURE_RELAXED = 1, 2, 2

Array = NDArray[Any]


class Way(NamedTuple):
    queue: Callable[[], Awaitable[object]]
    wait: Callable[[Any], Awaitable[object]]  # takes what `queue` returned
    result: Array


def expected() -> Array:
    values = FRAME
    for shift in range(KERNELS):
        values = values + np.roll(values, -shift)
    return values[:RESULT_ITEMS]


async def our_ways(device: hs.Device) -> dict[str, Way]:
    step, stream = (await device.compile(SOURCE))["step"], device.open_stream()
    pair = [device.empty(ITEMS, np.uint32) for _ in range(2)]
    frame, result = (device.empty(n, np.uint32, memory="host") for n in (ITEMS, RESULT_ITEMS))
    pinned, answer, groups = np.asarray(frame), pair[0][:RESULT_ITEMS], ITEMS // BLOCK
    steps = [(pair[shift % 2], pair[1 - shift % 2], shift) for shift in range(KERNELS)]
    kernels = [step.bind(*arguments, grid=groups, block=BLOCK) for arguments in steps]
    copies = device.bind_copy(pair[0], frame), device.bind_copy(result, answer)
    graph = device.graph([copies[0], *kernels, copies[1]])

    async def plain() -> hs.Future:
        await stream.copy(pair[0], FRAME)
        for x, y, shift in steps:
            await stream.launch(step, x, y, shift, grid=groups, block=BLOCK)
        return await stream.copy(result, answer)

    async def replay() -> hs.Future:
        pinned[:] = FRAME
        return await stream.launch(graph)

    async def wait(future: hs.Future) -> None:
        await future

    seen = np.asarray(result)
    return {"hsastream": Way(plain, wait, seen), "hsastream, a graph": Way(replay, wait, seen)}


def hip_ways(hip: Hip) -> dict[str, Way]:
    """HIP at its best: pinned memory, prepared arguments, and one wait for the stream."""

    def pinned_array(items: int) -> Array:
        address = hip.create("hipHostMalloc", c_size_t(4 * items), 0)
        return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint)), [items])

    def copy(target: c_void_p, source: c_void_p, array: Array, kind: int) -> Callable[[], int]:
        size = c_size_t(array.nbytes)
        return partial(hip.library.hipMemcpyAsync, target, source, size, kind, hip.stream)

    def launch(*values: Any) -> Callable[[], int]:
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        vars(pointers)["values"] = values  # keeps them alive
        arguments = step, ITEMS // BLOCK, 1, 1, BLOCK, 1, 1, 0, hip.stream, pointers, None
        return partial(hip.library.hipModuleLaunchKernel, *arguments)

    def way(calls: list[Callable[[], int]]) -> Way:
        async def queue() -> None:
            frame[:] = FRAME
            for call in calls:
                if status := call():
                    raise hs.Error(f"HIP failed with status {status}")

        async def wait(_: None) -> None:
            hip.wait()

        return Way(queue, wait, result)

    step = hip.create("hipModuleGetFunction", hip.load(SOURCE), b"step")
    pair = [hip.create("hipMalloc", c_size_t(FRAME.nbytes)) for _ in range(2)]
    frame, result = pinned_array(ITEMS), pinned_array(RESULT_ITEMS)
    calls = [
        copy(pair[0], c_void_p(frame.ctypes.data), frame, _TO_DEVICE),
        *(launch(pair[shift % 2], pair[1 - shift % 2], c_int(shift)) for shift in range(KERNELS)),
        copy(c_void_p(result.ctypes.data), pair[0], result, _TO_HOST),
    ]
    graph = c_void_p()
    hip.call("hipStreamBeginCapture", hip.stream, _CAPTURE_RELAXED)
    statuses = [call() for call in calls]
    hip.call("hipStreamEndCapture", hip.stream, ctypes.byref(graph))
    assert not any(statuses), statuses
    executable = hip.create("hipGraphInstantiate", graph, None, None, c_size_t(0))
    replay = partial(hip.library.hipGraphLaunch, executable, hip.stream)
    functions = hip.library.hipMemcpyAsync, hip.library.hipModuleLaunchKernel, step
    places = c_void_p(frame.ctypes.data), *pair, c_void_p(result.ctypes.data)
    sizes = ITEMS, KERNELS, RESULT_ITEMS
    from_c = partial(c_loops().queue_request, *functions, hip.stream, *places, *sizes)
    return {
        "HIP, through ctypes": way(calls),
        "HIP, from C": way([from_c]),
        "HIP, a graph": way([replay]),
    }


async def host_time(way: Way, count: int) -> float:
    """The thread's own CPU time, as the virtual GPU's threads share its cores."""
    total = 0.0
    for _ in range(count // IN_FLIGHT):
        start = time.thread_time()
        for _ in range(IN_FLIGHT):
            last = await way.queue()
        total += time.thread_time() - start
        await way.wait(last)
    return total


async def count_requests(way: Way, requests: int) -> control.Counts:
    for _ in range(requests):
        await way.wait(await way.queue())
    while not control.drained():  # an interrupt trails its signal
        await trio.lowlevel.checkpoint()
    return control.take_counts()


async def main() -> None:
    check = "have the virtual GPU run the kernels, and check the answers"
    options = command_line(__doc__, run_kernels="--check" in sys.argv, check=check)
    # In KiB. Later releases default to this; 6.3 would send both copies to its copy engines.
    os.environ.setdefault("GPU_FORCE_BLIT_COPY_SIZE", "16")
    async with hs.open_device(options.device) as device:
        ways = await our_ways(device) | hip_ways(Hip(device))
        for name, way in ways.items():
            way.result[:] = 0
            await way.wait(await way.queue())
            if options.check or not vgpu.active():
                np.testing.assert_array_equal(way.result, expected(), name)
            if vgpu.active():
                await count_requests(way, 1)
                counts = (await count_requests(way, COUNTED))._asdict()
                print(f"{name}:", ", ".join(f"{n / COUNTED:g} {k}" for k, n in counts.items()))
        if not (options.check and vgpu.active()):
            contenders = {name: partial(host_time, way) for name, way in ways.items()}
            await race(device, "To queue a request", contenders, 8 * IN_FLIGHT, options.rounds)


if __name__ == "__main__":
    trio.run(main)
