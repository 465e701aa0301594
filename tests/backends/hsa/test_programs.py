"""What comes with a loaded binary: init and fini kernels, the heap, and several code objects."""

import gc
import io
import queue
from contextlib import redirect_stdout
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import trio
from structlog.testing import capture_logs

import hsastream as hs
from hsastream.backends.hsa import program
from hsastream.backends.hsa.heap import DeviceHeap
from hsastream.engine import leftovers
from hsastream.native._launch import unwrap
from tests import loops, toolchain
from tests.backends.hsa.harness import PATIENCE
from tests.backends.hsa.running import run, with_binaries
from tests.kit import open_kit, until

LIFE = r"""
__device__ volatile int state;
__device__ __attribute__((constructor)) void up() { state += 41; printf("up\n"); }
__device__ __attribute__((destructor)) void down() { printf("down %d\n", state); }
extern "C" __global__ void step(int *out) { *out = ++state; }
"""
LAST_READER = r"""
__device__ int *kept;
extern "C" __global__ void keep(int *p) { kept = p; }
__device__ __attribute__((destructor)) void down() { printf("read %d\n", *kept); }
"""
COUNTER = """
__device__ volatile int state;
extern "C" __global__ void step(int *out) { *out = ++state; }
"""
BROKEN = """
[[gnu::visibility("protected")]] volatile int state;
[[gnu::{}]] static void broken() {{ {} }}
"""
TRAP, SPIN = "if (!state) __builtin_trap();", "while (!state) __builtin_amdgcn_s_sleep(9);"
HEAP = """
extern "C" __global__ void take(int **blocks, int words) {
    int *block = blocks[threadIdx.x] = threadIdx.x % 2 ? new int[words] : (int *)malloc(4l * words);
    if (block) block[0] = block[words - 1] = threadIdx.x;
}
extern "C" __global__ void give(int **blocks, int words, int *sums) {
    int *block = blocks[threadIdx.x];
    sums[threadIdx.x] = block[0] + block[words - 1];
    if (threadIdx.x % 2) delete[] block; else free(block);
}
"""
UNIT = """
template <class T> __global__ void put(T *out) {{ *out = 5; }}
template __global__ void put<int>(int *);
static __global__ __attribute__((used)) void own(int *out) {{ *out = {number}; }}
static __global__ __attribute__((used)) void same(int *out) {{ *out = 8; }}
namespace inner {{
template <class T> static __global__ void scale(T *out) {{ *out = 10 * {number}; }}
template __global__ void scale<int>(int *);
}}
static __device__ volatile int secret = 100 * {number};
static __global__ __attribute__((used)) void tell(int *out) {{ *out = secret; }}
__device__ int {name}_total = {number}, twice = {number};
extern "C" __global__ void {name}(int *out) {{ *out = {name}_total + twice; }}
"""


def broken(kind: str, body: str):
    return partial(toolchain.freestanding, BROKEN.format(kind, body))


async def result(device, kernel) -> int:
    out = device.zeros(1, np.int32)
    await run(device, kernel, out)
    return int((await out.download())[0])


@with_binaries(life=partial(toolchain.hip, LIFE))
async def test_init_runs_first_and_fini_last(life):
    with redirect_stdout(io.StringIO()) as printed:
        async with hs.open_device("hsa") as device:
            kept = await device.load(life)
            assert printed.getvalue() == "up\n" and list(kept) == ["step"]
            assert await result(device, kept["step"]) == 42
            await device.load(life)
            gc.collect()
            with trio.fail_after(60):
                while "down" not in printed.getvalue():
                    await trio.sleep(0.005)
    assert printed.getvalue() == "up\nup\ndown 41\ndown 42\n"


async def export_and_close(binary: bytes):
    """A DLPack capsule of the module's `state` after one step, and a way to read it."""
    async with hs.open_device("hsa") as device:
        module = await device.load(binary)
        await result(device, module["step"])
        state, rocr = module.variable("state", np.int32), unwrap(device).engine.backend._gpu.rocr
        return state.__dlpack__(stream=-1), partial(rocr.read, state.address, 4)


async def check_export_outlives_device(binary: bytes, value: int) -> None:
    unloaded, unload = queue.SimpleQueue(), program.HsaProgram.unload
    program.HsaProgram.unload = lambda self: unloaded.put(unload(self))
    capsule, read = await export_and_close(binary)
    gc.collect()
    assert read() == np.int32(value).tobytes() and unloaded.empty()
    del capsule
    gc.collect()
    unloaded.get(timeout=PATIENCE)


@with_binaries(counter=partial(toolchain.hip, COUNTER))
async def test_an_exported_variable_outlives_its_device(counter):
    await check_export_outlives_device(counter, 1)


@with_binaries(life=partial(toolchain.hip, LIFE))
async def test_fini_runs_though_a_variable_is_exported(life):
    with redirect_stdout(io.StringIO()) as printed:
        await check_export_outlives_device(life, 42)
    assert printed.getvalue() == "up\ndown 42\n"


@loops.each
@with_binaries(
    init_traps=broken("constructor", TRAP),
    init_spins=broken("constructor", SPIN),
    fini_traps=broken("destructor", TRAP),
    fini_spins=broken("destructor", SPIN),
)
async def test_init_and_fini_that_fail(init_traps, init_spins, fini_traps, fini_spins):
    program.FINI_SECONDS = 0.3
    with capture_logs() as events:
        async with hs.open_device("hsa") as device:
            with pytest.raises(
                hs.LoadError, match=r"init kernel amdgcn.device.init failed: a trap"
            ):
                await device.load(init_traps)
            await device.load(fini_spins)
        program.FINI_SECONDS = 15
        async with hs.open_device("hsa") as device:
            await device.load(fini_traps)
        async with hs.open_device("hsa", grace=0) as device:
            async with loops.cancel_scope(0.2) as waiting:
                await device.load(init_spins)
    reasons = [event["reason"] for event in events if event["event"] == "fini_failed"]
    assert len(reasons) == 2 and "still running" in reasons[0] and "a trap" in reasons[1]
    assert waiting.cancelled_caught


@loops.each
@with_binaries(reader=partial(toolchain.hip, LAST_READER))
async def test_fini_finds_the_memory_of_a_device_that_closed_stuck(reader):
    with capture_logs() as events, redirect_stdout(io.StringIO()) as printed:
        async with loops.cancel_scope() as scope, open_kit("hsa", grace=0.05) as kit:
            async with kit.device.open_stream() as stream:
                module = await kit.device.load(reader)
                await stream.fill(x := kit.device.empty(2 << 20, np.int32), 42)
                await stream.run(module["keep"], x, grid=1, block=1)
                gate = await kit.hold(stream)
                kit._gates.clear()
                await gate.reached()
                scope.cancel()
        await until(lambda: not leftovers._kept)
    assert "kernel_stuck" in [event["event"] for event in events]
    assert printed.getvalue() == "read 42\n"


@with_binaries("gfx942", binary=partial(toolchain.hiprtc, HEAP))
async def test_the_heap_is_shared_by_a_devices_modules(binary):
    async with hs.open_device("hsa") as device:
        take = (await device.load(binary)).kernel("take", signature="void*, int")
        give = (await device.load(binary)).kernel("give", signature="void*, int, int*")
        blocks, sums = device.zeros(6, np.uint64), device.zeros(6, np.int32)
        for words in (3, 700, 5000):  # from two kinds of slab, then from the host
            await run(device, take, blocks, words, block=6)
            addresses = np.sort(await blocks.download())
            assert addresses[0] and np.diff(addresses).min() >= 4 * words
            await run(device, give, blocks, words, sums, block=6)
            assert (await sums.download()).tolist() == [0, 2, 4, 6, 8, 10]
        await run(device, take, blocks, 2**31 - 1)  # more than the device has
        assert (await blocks.download())[0] == 0


def test_a_slab_is_aligned_to_its_size_whatever_rocr_returns():
    slab, freed = 2 << 20, []
    starts = iter([slab + 4096, 4 * slab + 4096])
    allocator = SimpleNamespace(allocate=lambda size, memory: next(starts), free=freed.append)
    heap = DeviceHeap(allocator)
    assert heap.blocks.allocate(slab) == 5 * slab
    heap.release()
    assert freed == [slab + 4096, 4 * slab + 4096]


@with_binaries(
    library=partial(
        toolchain.host_library, UNIT.format(name="one", number=1), UNIT.format(name="two", number=2)
    )
)
async def test_translation_units_make_one_module(library):
    async with hs.open_device("hsa") as device:
        module = await device.load(library)
        results = [(name, await result(device, module[name])) for name in sorted(module)]
        assert results == [
            *(("inner::scale<int>#1", 10), ("inner::scale<int>#2", 20), ("one", 2)),
            *(("own#1", 1), ("own#2", 2), ("put<int>", 5), ("same", 8)),
            *(("tell#1", 100), ("tell#2", 200), ("two", 4)),
        ]
        assert module["own(int *)#2"] is module["own#2"]
        assert (await module.variable("two_total", np.int32).download()).tolist() == [2]
        with pytest.raises(hs.LoadError, match=r"2 translation units.*'own#1', 'own#2'"):
            module["own"]
        with pytest.raises(hs.LoadError, match="each have their own 'twice'"):
            module.variable("twice", np.int32)
