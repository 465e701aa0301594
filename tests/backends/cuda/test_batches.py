"""Backlogs, which go to the driver as graphs. These need an NVIDIA GPU."""

import contextlib
import random

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.native._launch import unwrap
from tests.backends.cuda.test_gpu import gated, needs_a_gpu, opened  # noqa: F401
from tests.kit import ONE, run_script, until

SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define LAST (blockIdx.x == gridDim.x - 1 && threadIdx.x == blockDim.x - 1)
KERNEL hold(const volatile int* open, int until) { while (*open < until) {} }
// These two take the address of `Words` as a number, so only their code shows that they wait.
KERNEL step(long long address, int n) {
    volatile int* words = (volatile int*)address;
    words[1] = n;
    __threadfence_system();
    while (words[0] < n) {}
}
KERNEL spin(const volatile int* flag, long long address) {
    volatile int* words = (volatile int*)address;
    words[1] = 1;
    __threadfence_system();
    while (!*flag && !words[0]) {}
}
KERNEL relay(int* out, const int* in) { *out = *in; }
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
KERNEL work(int how, int* out) {
    if (blockIdx.x != gridDim.x - 1 || threadIdx.x) return;
    if (!how) { *out = 1; return; }
    if (how == 2) __trap();
    for (long long start = clock64(); clock64() - start < 100000;) {}
    asm volatile("st.global.u32 [%0], 1;" ::"l"((char*)out + 1));
}
"""
MISALIGNED, TRAP = 1, 2  # the first halts only its own multiprocessor, so a graph can run past it
FAULTY = 100  # among 200 launches


class Words:
    """Host memory: how far a kernel may go, and how far it has come."""

    @classmethod
    async def make(cls, device):
        self = cls()
        self.buffer = device.zeros(2, np.int32, "host")
        await self.buffer.download()
        self.view = np.asarray(self.buffer)
        self.address = self.view.ctypes.data
        return self


async def warm_up(stream, kernel, *args, **geometry):
    """Only a kernel that has been seen to be short joins a batch."""
    await stream.run(kernel, *args, **geometry)
    for _ in range(100):
        await stream.launch(kernel, *args, **geometry)
    await stream.run(kernel, *args, **geometry)


async def fill_window(stream, module):
    """Behind a gate, what is launched after these stays in the ring."""
    for _ in range(300):
        await stream.launch(module["nothing"], **ONE)


@contextlib.asynccontextmanager
async def backlog(device, stream, module):
    """The backend finds all that the block launches at once, when the block ends."""
    gate = await Words.make(device)
    try:
        await stream.launch(module["hold"], gate.buffer, 1, **ONE)
        await fill_window(stream, module)
        yield
    finally:
        gate.view[0] = 1


async def count_late(held):
    """How many of a backlog's 40 launches are still incomplete when the next one has begun."""
    async with opened() as (device, base), device.open_stream() as other:
        module, words = await device.compile(SOURCE), await Words.make(device)
        unwrap(module).catalogue.find("step").may_wait = False  # to see inside a batch
        tasks, futures, late = [], [], 0
        async with contextlib.AsyncExitStack() as stack:
            stream = await stack.enter_async_context(device.open_stream())
            stack.callback(words.view.fill, 1000)
            await other.run(base["nothing"], **ONE)
            await warm_up(stream, module["step"], words.address, 0, **ONE)
            async with backlog(device, stream, module):
                for n in range(1, 41):
                    futures.append(await stream.launch(module["step"], words.address, n, **ONE))
                    tasks.append(unwrap(futures[-1] if held else futures.pop()))
            for n, task in enumerate(tasks[:-1], 1):
                words.view[0] = n
                await until(lambda n=n: words.view[1] == n + 1)
                for _ in range(2):  # after which the backend has looked at every stream
                    await other.run(base["nothing"], **ONE)
                late += task.queue.completed() < task.position
        return late


async def test_launches_whose_futures_are_held_complete_one_by_one():
    assert await count_late(held=True) == 0


async def test_launches_whose_futures_are_dropped_complete_together():
    # Another process's turn on the GPU makes the kernel look too long to join a batch.
    tries = []
    while len(tries) < 10 and max(tries, default=0) < 20:
        tries.append(await count_late(held=False))
    assert max(tries) >= 20, tries


@pytest.mark.parametrize("awaited", ["a host flag", "an unordered buffer", "a plain buffer"])
async def test_what_needs_an_unheld_launch_finishes_while_a_later_kernel_spins(awaited):
    async with opened() as (device, _), device.open_stream() as other:
        module, words = await device.compile(SOURCE), await Words.make(device)
        flag = device.zeros(1, np.int32, "host" if "host" in awaited else "device")
        x, y, z = (device.zeros(1, np.int32) for _ in range(3))
        for buffer in (flag, x, y, z):
            await buffer.download()
        spin = module["spin"], hs.unordered(flag) if "unordered" in awaited else flag, words.address
        async with contextlib.AsyncExitStack() as stack:
            stream = await stack.enter_async_context(device.open_stream())
            stack.callback(words.view.fill, 1)
            words.view[0] = 1
            await other.run(module["relay"], z, y, **ONE)
            await warm_up(stream, module["paint"], x, 0, **ONE)
            await warm_up(stream, *spin, **ONE)
            words.view[:] = 0
            async with backlog(device, stream, module):
                for value in range(1, 11):
                    await stream.launch(module["paint"], x, value, **ONE)
                    await stream.launch(module["paint"], y, -value, **ONE)
                spinning = await stream.launch(*spin, **ONE)
            await until(lambda: words.view[1])  # so the batches were cut before anybody asked
            await other.run(module["relay"], z, y, **ONE)
            assert (await x.download(), await z.download()) == ([10], [-10])
            assert not spinning.done()


async def test_each_held_launch_of_a_backlog_completes_and_is_visible_while_the_next_spins():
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


async def report_a_fault(how, held, first):
    """Awaits launch `first`, if any, and prints the candidates. Then tries to read the output."""
    async with hs.open_device() as device, device.open_stream() as stream:
        module, tasks, futures = await device.compile(SOURCE), [], {}
        result, rest = device.zeros(4, np.int32), device.zeros(4, np.int32)
        await result.download()
        await warm_up(stream, module["work"], 0, rest, grid=5000, block=64)
        async with backlog(device, stream, module):
            for index in range(200):
                args, grid = ((how, result), 5000) if index == FAULTY else ((0, rest), 1)
                futures[index] = await stream.launch(module["work"], *args, grid=grid, block=64)
                tasks.append(unwrap(futures[index] if index in held else futures.pop(index)))
            await trio.sleep(0.05)  # the backend's thread dozes off
        if first is not None:
            try:
                await futures[first]
            except hs.KernelFault as fault:
                print(*(tasks.index(unwrap(future)) for future in fault.candidates))
        try:
            print("downloaded", await result.download())
        except (hs.KernelFault, hs.DeviceLost):
            print("refused")


def outcome(how, held, first):
    """The lines that `report_a_fault` prints, in a process that can lose its device."""
    script = f"""
    from tests.backends.cuda.test_batches import report_a_fault

    try:
        trio.run(report_a_fault, {how}, {held}, {first})
    except (hs.KernelFault, hs.DeviceLost):
        pass  # closing reports a fault that only a download has met
    """
    return run_script("cuda", script).stdout.splitlines()


def test_a_late_fault_reaches_its_own_future_and_its_output_cannot_be_read():
    candidates, download = outcome(MISALIGNED, held=[FAULTY], first=FAULTY)
    assert (int(candidates.split()[-1]), download) == (FAULTY, "refused")


def test_the_output_of_a_late_fault_cannot_be_read_though_its_future_was_dropped():
    assert outcome(MISALIGNED, held=[], first=None) == ["refused"]


@pytest.mark.parametrize("how", [MISALIGNED, TRAP])
def test_a_fault_names_its_launch_when_every_future_is_held(how):
    assert outcome(how, held=range(200), first=199) == [str(FAULTY), "refused"]


def test_a_fault_lists_its_batch_when_no_future_near_it_is_held():
    """On a shared GPU a kernel may seem too long to batch. `test_engine.py` has exact batches."""
    line, download = outcome(MISALIGNED, held=[199], first=199)
    candidates = [int(index) for index in line.split()]
    assert FAULTY in candidates and len(candidates) <= 64 and download == "refused"
    assert candidates == list(range(candidates[0], candidates[-1] + 1))
