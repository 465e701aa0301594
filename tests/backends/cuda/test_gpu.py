"""What only the cuda backend has to get right. These need an NVIDIA GPU."""

import contextlib
import ctypes
import os
import shutil
import time

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.backends import availability
from hsastream.native._launch import unwrap
from tests.backends.cuda.sources import HANDWRITTEN
from tests.conftest import require
from tests.kit import cuda_threads, run_script

SOURCE = r"""
extern "C" __global__ void gate(const volatile int* open) { while (!*open) {} }
extern "C" __global__ void add(int* x, int n) { *x += n; }
extern "C" __global__ void nothing() {}
extern "C" __global__ void last_group(unsigned* out) {
    if (blockIdx.x == gridDim.x - 1 && !threadIdx.x) *out = blockIdx.x;
}
extern "C" __global__ void far_shared(int* out, int words) {
    extern __shared__ int lds[];
    if (threadIdx.x) lds[words - 1] = 7;
    __syncthreads();
    if (!threadIdx.x) *out = lds[words - 1];
}
extern "C" __global__ void deep_stack(int* x) {
    volatile int local[1000];
    for (int i = 0; i < 1000; i++) local[i] = i + 1;
    *x = local[*x];
}
struct Wide { int words[8000]; };
extern "C" __global__ void wide(int* x, Wide w) { *x += w.words[7999]; }
"""


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if reason := availability("cuda").reason:
        pytest.skip(reason)


@contextlib.asynccontextmanager
async def opened(**options):
    async with hs.open_device("cuda", **options) as device:
        module = await device.compile(SOURCE)
        with trio.fail_after(60):
            yield device, module


@contextlib.asynccontextmanager
async def gated(device, module):
    """A stream that is held until the block ends."""
    flag = device.zeros(1, np.int32, "host")
    async with device.open_stream() as stream:
        await stream.launch(module["gate"], flag, grid=1, block=1)
        try:
            yield stream
        finally:
            np.asarray(flag)[0] = 1


def test_sixteen_held_streams_do_not_hold_up_another():
    """In a new process, as the first device that is opened decides the driver's connections."""
    script = "from tests.backends.cuda.test_gpu import pass_sixteen; trio.run(pass_sixteen)"
    run_script("cuda", script, env=os.environ)


async def pass_sixteen():
    async with opened(queues=17) as (device, module), contextlib.AsyncExitStack() as held:
        for _ in range(16):
            stream = await held.enter_async_context(gated(device, module))
            await stream.copy(device.empty(99, np.int32), device.zeros(99, np.int32, "host"))
            await stream.launch(module["nothing"], grid=1, block=1)
        x = await device.upload(np.int32([1]))
        async with device.open_stream() as stream:
            await stream.launch(module["add"], x, 2, grid=1, block=1)
        assert await x.download() == [3]


@pytest.mark.parametrize("work", ["small", "wide", "host copy", "host fill"])
async def test_a_full_ring_behind_a_gate_holds_up_nobody(work):
    async with opened() as (device, module):
        x, y = device.zeros(1, np.int32), device.zeros(1, np.int32, "host")
        here, there = (device.zeros(1 << 16, np.int64, "host") for _ in range(2))
        wide = np.ones((), [("words", np.int32, 8000)])[()]
        async with gated(device, module) as held, device.open_stream() as free:
            for _ in range(1000):
                if work == "small":
                    await held.launch(module["add"], x, 1, grid=1, block=1)
                elif work == "wide" and not held.statistics().backlog:
                    with contextlib.suppress(trio.WouldBlock):
                        held.launch_nowait(module["wide"], x, wide, grid=1, block=1)
                elif work == "host copy":
                    await held.copy(here, there)
                elif work == "host fill":
                    await held.fill(here, 0)
            queued = held.statistics()
            await free.run(module["add"], y, 5, grid=1, block=1)
            assert np.asarray(y)[0] == 5
        launches = queued.in_flight + queued.backlog - 1
        assert await x.download() == [0 if "host" in work else launches]


async def test_a_first_launch_beside_a_gate_grows_no_local_memory():
    async with opened() as (device, module), gated(device, module):
        x = await device.upload(np.int32([41]))
        async with device.open_stream() as stream:
            await stream.launch(module["deep_stack"], x, grid=1, block=1)
        assert await x.download() == [42]


async def test_a_load_that_waits_for_a_gate_stalls_no_stream():
    async with opened() as (device, module), trio.open_nursery() as nursery:
        x = device.zeros(1, np.int32)
        async with gated(device, module), device.open_stream() as stream:
            nursery.start_soon(device.compile, SOURCE)
            for _ in range(3000):
                await stream.run(module["add"], x, 1, grid=1, block=1)
            assert await x.download() == [3000]


async def test_device_memory_comes_and_goes_beside_a_gate():
    async with opened() as (device, module), gated(device, module):
        backend = unwrap(device).engine.backend
        for size, memory in ((1 << 16, "device"), (3 << 16, "device"), (1 << 30, "device")):
            address = backend.allocate(size, memory)
            assert address % 4096 == 0
            await trio.to_thread.run_sync(backend.free, address, size, memory)
        with pytest.raises(hs.OutOfMemory):
            backend.allocate(2 * device.limits.memory_bytes >> 16 << 16, "device")


@pytest.mark.parametrize("memory", ["device", "host"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 8, 12, 16, 48, 1000])
async def test_fills_of_any_pattern_size(memory, size):
    dtype, count = np.dtype([("bytes", np.uint8, (size,))]), 3_000_000 // size
    value = np.frombuffer(np.random.default_rng(size).bytes(size), dtype)[0]
    async with hs.open_device("cuda") as device, device.open_stream() as stream:
        buffer, copy = (
            device.zeros(count + 2, dtype, memory),
            device.empty(count + 2, dtype, memory),
        )
        await stream.fill(buffer[1:-1], value)
        await stream.copy(copy, buffer)
        result = (await copy.download()).tobytes()
    assert result == bytes(size) + value.tobytes() * count + bytes(size)


async def test_more_than_four_billion_work_items():
    async with opened() as (device, module), device.open_stream() as stream:
        out = device.zeros(1, np.uint32)
        await stream.launch(module["last_group"], out, grid=2**24 + 1, block=256)
        assert await out.download() == [2**24]


async def test_all_of_shared_memory():
    async with opened() as (device, module), device.open_stream() as stream:
        out, size = device.zeros(1, np.int32), device.limits.shared_bytes
        await stream.launch(module["far_shared"], out, size // 4, grid=1, block=2, shared=size)
        assert await out.download() == [7]


async def test_a_timed_packet_lies_between_its_launch_and_its_completion():
    async with opened() as (device, module), device.open_stream(timing=True) as stream:
        out = device.zeros(1, np.uint32)
        for _ in range(3):
            before = time.monotonic()
            future = await stream.run(module["last_group"], out, grid=2**20, block=32)
            assert 0 < future.duration < time.monotonic() - before


@pytest.mark.parametrize(
    "options",
    ["-cubin", "-ptx", "-fatbin", "-fatbin -Xfatbin -compress-all", "-fatbin -arch=compute_75"],
)
async def test_binaries_from_nvcc(options, tmp_path):
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        pytest.skip("nvcc is not installed")
    source, binary = tmp_path / "add.cu", tmp_path / "add.bin"
    source.write_text('__device__ int total; extern "C" __global__ void add(int n) { total += n; }')
    async with hs.open_device("cuda") as device, device.open_stream() as stream:
        await trio.run_process(
            [nvcc, f"-arch={device.arch}", *options.split(), source, "-o", binary]
        )
        module = await device.load(binary)
        assert len(unwrap(module["add"]).entry.globals()) == 1
        await stream.run(module["add"], np.int32(9), grid=1, block=1)
        assert await module.variable("total", np.int32).download() == [9]
        with pytest.raises(hs.LoadError):
            await device.load(binary.read_bytes()[:-20])


async def test_loaded_ptx_prints_to_the_hook():
    heard = []
    async with hs.open_device("cuda") as device, device.open_stream(on_print=heard.append) as out:
        await out.run((await device.load(HANDWRITTEN))["hello"], grid=2, block=3)
    assert [message.text for message in heard] == ["hi\n"] * 6


async def test_a_whole_gpu_of_threads_waits_for_room_and_for_answers():
    source = """#include <hsastream/rpc.h>
    #define ITEM (blockIdx.x * blockDim.x + threadIdx.x)
    extern "C" __global__ void flood() { printf("%u", ITEM); }
    extern "C" __global__ void ask(int* out) { out[ITEM] = hs_call(1, -(long long)ITEM); }"""
    heard = []
    hooks = {"on_print": lambda message: heard.append(int(message.text)), "handlers": {1: abs}}
    async with opened() as (device, _), device.open_stream(**hooks) as stream:
        module, out = await device.compile(source), device.zeros(40_960, np.int32)
        await stream.run(module["flood"], grid=400, block=1024)
        await stream.run(module["ask"], out, grid=40, block=1024)
        assert list(await out.download()) == list(range(40_960))
    assert sorted(heard) == list(range(409_600))


async def test_ptx_errors_carry_the_assemblers_log():
    async with hs.open_device("cuda") as device:
        with pytest.raises(hs.LoadError, match="line 4"):
            await device.load(b".version 6.0\n.target sm_50\n.address_size 64\nnonsense;\n")


async def test_the_callers_context_is_left_alone():
    def current():
        context = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    before = current()
    async with opened() as (device, _):
        device.empty(1 << 22, np.uint8)
        assert current() == before


async def test_closing_ends_the_thread():
    before = cuda_threads()
    async with opened():
        assert cuda_threads() == before + 1
    assert cuda_threads() == before


def test_a_fault_is_named():
    script = """
    async def main():
        async with open_kit("cuda") as kit, kit.device.open_stream() as stream:
            await stream.launch(kit["trap"], **ONE)
    trio.run(main)
    """
    stderr = run_script("cuda", script, status=1).stderr
    assert "KernelFault: kernel trap" in stderr
    assert "CUDA_ERROR_" in stderr


def test_the_process_exits_past_a_kernel_that_never_ends():
    script = """
    async def main():
        async with open_kit("cuda", grace=0.1) as kit, kit.device.open_stream() as stream:
            await stream.launch(kit["gate"], kit.device.zeros(2, np.int32, "host"), **ONE)
            await trio.sleep(0)
            sys.exit(3)
    trio.run(main)
    """
    run_script("cuda", script, status=3)


async def test_local_memory_counts_as_spills_on_cuda():
    source = """extern "C" __global__ void pick(int* x) {
        int local[256];
        for (int i = 0; i < 256; i++) local[i] = x[i];
        local[x[256] & 255]++;
        *x = local[x[257] & 255];
    }"""
    async with hs.open_device(require("cuda")) as device:
        kernel = (await device.compile(source))["pick"]
        result = await hs.bench.measure(
            device, kernel.bind(device.zeros(258, np.int32), grid=1, block=1)
        )
    assert result.spills >= 256
