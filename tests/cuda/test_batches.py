"""Backlogs, which go to the driver as graphs. These need an NVIDIA GPU."""

import contextlib
import random

import numpy as np
import pytest
import trio

import hsastream as hs
from tests.cuda.test_gpu import gated, needs_a_gpu, opened  # noqa: F401
from tests.kit import ONE, run_script

SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define LAST (blockIdx.x == gridDim.x - 1 && threadIdx.x == blockDim.x - 1)
KERNEL hold(const volatile int* open, int until) { while (*open < until) {} }
KERNEL paint(int* x, int value) { x[blockIdx.x * blockDim.x + threadIdx.x] = value; }
KERNEL mix(unsigned* x, unsigned n) { if (LAST) *x = *x * 31 + n + gridDim.x + blockDim.x; }
struct Long { unsigned words[100]; };
KERNEL mix_long(unsigned* x, Long l) {
    extern __shared__ unsigned lds[];
    volatile unsigned local[500];
    ((volatile unsigned*)lds)[15000] = local[*x % 500] = l.words[99];
    *x = *x * 31 + lds[15000] + local[*x % 500];
}
KERNEL speak(unsigned* x) { printf("%u", *x); }
KERNEL nothing() {}
KERNEL fail(int how) {
    if (how == 1 && LAST) __trap();
    if (how == 2 && LAST) *(volatile int*)4096 = 1;
    assert(how != 3);
}
"""


async def fill_window(stream, module):
    """Behind a gate, what is launched after these can only go out in batches."""
    for _ in range(300):
        await stream.launch(module["nothing"], **ONE)


async def test_each_launch_of_a_batch_completes_and_is_visible_while_the_next_spins():
    async with opened() as (device, base), device.open_stream() as other:
        module = await device.compile(SOURCE)
        flag, canvas = device.zeros(1, np.int32, "host"), device.zeros(1 << 18, np.int32, "host")
        await flag.download(), await canvas.download()
        painted, futures = hs.unordered(canvas), []
        async with contextlib.AsyncExitStack() as stack:
            stream = await stack.enter_async_context(device.open_stream())
            stack.callback(np.asarray(flag).fill, 1000)
            await stream.launch(module["hold"], flag, 1, **ONE)
            await fill_window(stream, module)
            for step in range(1, 100):
                futures += [
                    await stream.launch(module["paint"], painted, step, grid=1024, block=256)
                ]
                await stream.launch(module["hold"], flag, step + 1, **ONE)
            for step, future in enumerate(futures, 1):
                follower = await other.launch(base["nothing"], **ONE, after=[future])
                assert not follower.done()
                np.asarray(flag)[0] = step
                while not future.done():
                    await trio.lowlevel.checkpoint()
                assert (np.asarray(canvas) == step).all()
                await follower


async def test_mixed_kernels_geometries_and_arguments_run_in_order():
    chance, value, said, heard = random.Random(0), 0, [], []
    async with opened() as (device, _), device.open_stream(on_print=heard.append) as stream:
        module, x = await device.compile(SOURCE), device.zeros(1, np.uint32)
        for _ in range(10_000):
            n, kind = chance.randrange(3), chance.randrange(40)
            if kind < 25:
                grid, block = chance.choice([(1, 1), (300, 1024), (7, 32)])
                await stream.launch(module["mix"], x, n, grid=grid, block=block)
                value = (value * 31 + n + grid + block) % 2**32
            elif kind < 32:
                words = np.full(100, n, np.uint32).view([("words", np.uint32, 100)])[0]
                await stream.launch(module["mix_long"], x, words, **ONE, shared=64_000)
                value = (value * 31 + 2 * n) % 2**32
            elif kind < 39:
                await stream.launch(module["nothing"], **ONE)
            else:
                await stream.launch(module["speak"], x, **ONE)
                said.append(str(value))
        assert await x.download() == [value]
    assert [message.text for message in heard] == said


async def test_batches_of_any_kernels_go_out_beside_held_ones():
    words = np.zeros((), [("words", np.uint32, 100)])[()]
    async with opened(queues=9) as (device, module), contextlib.AsyncExitStack() as held:
        more, sums = await device.compile(SOURCE), device.zeros(8, np.uint32)
        for index in range(8):
            stream = await held.enter_async_context(gated(device, module))
            for _ in range(100):
                own = sums[index : index + 1]
                await stream.launch(more["mix_long"], own, words, **ONE, shared=64_000)
                await stream.launch(more["nothing"], grid=999, block=1024)
        x = await device.upload(np.int32([0]))
        async with device.open_stream() as stream:
            for n in range(3000):
                await stream.launch(module["add"], x, n, **ONE)
        assert await x.download() == [sum(range(3000))]


@pytest.mark.parametrize(("how", "good"), [(1, 0), (2, 320), (3, 333)])
def test_a_fault_in_the_last_block_names_its_launch(how, good):
    script = f"""
    from tests.cuda.test_batches import SOURCE

    async def main():
        async with hs.open_device() as device:
            module, flag = await device.compile(SOURCE), device.zeros(1, "i4", "host")
            await flag.download()
            try:
                async with device.open_stream() as stream:
                    await stream.launch(module["hold"], flag, 1, **ONE)
                    hows = [0] * {good} + [{how}] + [0] * {min(good, 50)}
                    fail = module["fail"]
                    futures = [await stream.launch(fail, how, grid=99, block=64) for how in hows]
                    await trio.sleep(0.05)  # the backend's thread dozes off
                    np.asarray(flag)[0] = 1
            except hs.KernelFault as fault:
                print(*map(futures.index, fault.candidates), "how != 3" in str(fault))

    trio.run(main)
    """
    assert run_script("cuda", script).stdout == f"{good} {how == 3}\n"
