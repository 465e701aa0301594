"""Backlogs, which go to the driver as graphs. These need an NVIDIA GPU."""

import contextlib
import random

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.backends.cuda import backend, marks
from hsastream.native._launch import unwrap
from tests.cuda.test_gpu import gated, needs_a_gpu, opened  # noqa: F401
from tests.kit import ONE, run_script

SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define LAST (blockIdx.x == gridDim.x - 1 && threadIdx.x == blockDim.x - 1)
KERNEL hold(const volatile int* open, int until) { while (*open < until) {} }
KERNEL tick(volatile int* flags, volatile int* canvas, int* ticks) {
    int step = *ticks + 1;
    if (LAST) {
        flags[1] = step;
        __threadfence_system();
    }
    while (flags[0] < step) {}
    canvas[threadIdx.x] = step;
    __syncthreads();
    if (LAST) *ticks = step;
}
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
KERNEL fail(int how, char* out) {
    if (how == 1 && LAST) __trap();
    if (how == 2 && LAST) *(volatile int*)4096 = 1;
    assert(how != 3);
}
KERNEL fail_later(int how, char* count) {
    if (!LAST || ++*(int*)count != 777) return;
    if (how == 1) __trap();
    *(volatile int*)4096 = 1;
}
KERNEL misalign(int how, char* out) {
    if (!how || !LAST) return;
    for (long long start = clock64(); clock64() - start < 100000;) {}
    asm volatile("st.global.u32 [%0], 1;" ::"l"(out + 1));
}
"""


async def fill_window(stream, module):
    """Behind a gate, what is launched after these can only go out in batches."""
    for _ in range(300):
        await stream.launch(module["nothing"], **ONE)


@pytest.fixture(params=["as on this GPU", "as before sm_90"])
def either_marks(request, monkeypatch):
    if request.param == "as before sm_90":
        monkeypatch.setattr(marks, "start_early", lambda _: False)
    backend._own_code.cache_clear()
    yield
    backend._own_code.cache_clear()


async def test_each_launch_of_a_batch_completes_and_is_visible_while_the_next_spins():
    async with opened() as (device, base), device.open_stream() as other:
        assert all(unwrap(device).engine.backend._engine._graphs.values())  # or nothing is batched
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


async def test_each_launch_of_a_repeated_batch_completes_with_its_kernel(either_marks):
    async with opened() as (device, base), device.open_stream() as stream:
        assert all(unwrap(device).engine.backend._engine._graphs.values())
        other = device.open_stream()
        tick = (await device.compile(SOURCE))["tick"]
        flags, canvas = (device.zeros(size, np.int32, "host") for size in (2, 1024))
        ticks, view = device.zeros(1, np.int32), np.asarray(flags)
        bound = tick.bind(flags, canvas, ticks, grid=1, block=1024)
        try:
            futures = [await stream.launch(bound) for _ in range(800)]
            for step, future in enumerate(futures, 1):
                while view[1] != step:
                    await trio.lowlevel.checkpoint()
                await other.run(base["nothing"], **ONE)
                follower = await other.launch(base["nothing"], **ONE, after=[future])
                with trio.move_on_after(0.0005):
                    await follower
                assert not future.done() and not follower.done()
                view[0] = step
                while not future.done():
                    await trio.lowlevel.checkpoint()
                assert (np.asarray(canvas) == step).all()
                await follower
        finally:
            view[0] = 1000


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


def blamed(kernel, hows, grid):
    """The indices of the fault's candidates, and its message."""
    script = f"""
    from tests.cuda.test_batches import SOURCE

    async def main():
        async with hs.open_device() as device:
            module, flag = await device.compile(SOURCE), device.zeros(1, "i4", "host")
            kernel, out = module["{kernel}"], await device.upload(np.zeros(8, np.int8))
            await flag.download()
            try:
                async with device.open_stream() as stream:
                    await stream.launch(module["hold"], flag, 1, **ONE)
                    futures = [
                        await stream.launch(kernel, how, out, grid={grid} if how else 1, block=64)
                        for how in {hows}
                    ]
                    await trio.sleep(0.05)  # the backend's thread dozes off
                    np.asarray(flag)[0] = 1
            except hs.KernelFault as fault:
                print(*map(futures.index, fault.candidates))
                print(fault)

    trio.run(main)
    """
    indices, _, message = run_script("cuda", script).stdout.partition("\n")
    return [int(index) for index in indices.split()], message


@pytest.mark.parametrize(("how", "good"), [(1, 0), (1, 340), (2, 320), (3, 333)])
def test_a_fault_in_the_last_block_names_its_launch(how, good):
    candidates, message = blamed("fail", [0] * good + [how] + [0] * min(good, 50), grid=99)
    assert candidates == [good]
    assert ("how != 3" in message) == (how == 3)


def test_a_misaligned_last_store_of_one_block_names_its_launch():
    candidates, _ = blamed("misalign", [0] * 340 + [1] + [0] * 50, grid=1)
    assert candidates == [340]


def test_a_misaligned_last_store_of_many_blocks_fails_its_batch():
    candidates, message = blamed("misalign", [0] * 340 + [1] + [0] * 200, grid=5000)
    assert len(candidates) == 1 and 340 <= candidates[0] < 340 + 32
    assert "MISALIGNED" in message and "timing=True" in message


@pytest.mark.parametrize(("how", "grid"), [(1, 1), (2, 5000)])
def test_a_fault_in_a_repeated_batch_names_its_launch(how, grid):
    candidates, _ = blamed("fail_later", [how] * 900, grid=grid)
    assert candidates == [776]
