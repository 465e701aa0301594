"""What depends on how `cpu` checks: the compiler, the shadow memory, and running on one thread."""

import shutil

import numpy as np
import pytest

import hsastream as hs
from hsastream.backends.cpu.compiler import HostCompiler
from tests.conftest import require
from tests.kit import run_script

SOURCE = r"""
#define KERNEL extern "C" __global__ void
struct Pair { double a, b; };
__device__ __noinline__ float4 made(float4 v) { return make_float4(v.w, v.z, v.y, v.x); }
__device__ int table[4], beside[4];
KERNEL by_value(float* y, int i) { ((float4*)y)[i] = made(((float4*)y)[0]); }
KERNEL in_header(float* y, int i) { atomicAdd(y + 4 * i, 1.0f); }
KERNEL in_libc(float* y, int i) { float own[3] = {}; memcpy(y + 4 * i, own, sizeof own); }
KERNEL global(float* y, int i) { table[2 * i] = 1; beside[0] = 1; }
KERNEL heap(float* y, int i) { int* p = (int*)malloc(8); p[i] = 1; y[0] = p[i]; free(p); }
KERNEL aligned(float* y, int i) { *(Pair*)(y + 2) = {1, 2}; *(float4*)(y + 6 - 2 * i) = {}; }
KERNEL other_warp(int* y) {
    __shared__ int flag;
    if (threadIdx.x == 0) flag = 0;
    __syncthreads();
    if (threadIdx.x == 63) { y[0] = 5; __threadfence_block(); atomicExch(&flag, 1); }
    if (threadIdx.x == 0) { while (!atomicAdd(&flag, 0)) {} y[1] = y[0]; }
}
KERNEL later_group(int* y) { if (blockIdx.x) atomicExch(y, 1); else while (!atomicAdd(y, 0)) {} }
"""
FAULTS = {
    "by_value": "out-of-bounds write to y (parameter 1): index 8 of 8",
    "in_header": "y (parameter 1): index 8 of 8",
    "in_libc": "out-of-bounds write to y (parameter 1): index 8 of 8",
    "global": "out-of-bounds write to table: index 4 of 4",
    "heap": "out-of-bounds write",
    "aligned": "misaligned write to y (parameter 1): index 2 of 8",
}


async def run(device, kernel, *arguments, grid=1, block=1):
    async with device.open_stream() as stream:
        await stream.launch(kernel, *arguments, grid=grid, block=block)


@pytest.mark.parametrize("compilers", [["g++"], ["clang++-19", "clang++"]], ids=["gcc", "clang"])
async def test_each_compiler_shows_every_access_at_the_users_line(compilers, monkeypatch):
    if not (found := [name for name in compilers if shutil.which(name)]):
        pytest.skip(f"{compilers[-1]} is not installed")
    monkeypatch.setenv("CXX", found[0])
    async with hs.open_device("cpu", check=True) as device:
        module = await device.compile(SOURCE)
        for name, headline in FAULTS.items():
            await run(device, module[name], device.zeros(8, np.float32), 1)
            with pytest.raises(hs.KernelFault) as caught:
                await run(device, module[name], device.zeros(8, np.float32), 2)
            line = SOURCE[: SOURCE.index(f"KERNEL {name}(")].count("\n") + 1
            assert headline in str(caught.value) and f" kernel.hip:{line}, " in str(caught.value)


async def test_a_wait_for_another_warp_ends_and_one_for_a_later_group_is_reported():
    async with hs.open_device("cpu", check=True) as device:
        module, y = await device.compile(SOURCE), device.zeros(2, np.int32)
        await run(device, module["other_warp"], y, block=64)
        assert list(await y.download()) == [5, 5]
        with pytest.raises(hs.KernelFault, match="endless wait on y"):
            await run(device, module["later_group"], device.zeros(1, np.int32), grid=2)


def test_an_old_compiler_is_refused():
    compiler = HostCompiler(checked=True)
    compiler.version = "g++ (Debian 10.2.1-6) 10.2.1 20210110\n"
    with pytest.raises(hs.CompileError, match=r"checking on cpu needs GCC 12.*10\.2\.1"):
        compiler.compile(SOURCE, [])


def test_checked_code_is_cached_apart():
    assert HostCompiler(checked=True).identity != HostCompiler().identity


def test_shadow_memory_follows_what_is_touched_and_stays_within_its_bound():
    script = """
    import numpy as np
    SIZE = 32 << 20
    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
    async def main():
        async with hs.open_device(check=True) as device, device.open_stream() as stream:
            module = await device.compile(
                "__global__ void k(int* y) { y[blockIdx.x * blockDim.x + threadIdx.x] = 1; }"
            )
            y = device.empty(SIZE // 4, np.int32)
            await y.wait_idle()
            before = peak()
            for groups in 1, SIZE // 1024:
                await stream.run(module["k"], y, grid=groups, block=256)
                print((peak() - before) / SIZE)
    trio.run(main)
    """
    little, whole = map(float, run_script("cpu", script).stdout.split())
    assert little < 0.5 and 1 < whole <= 8


@pytest.mark.parametrize(
    ("directive", "place"), [("#line 1", "kernel.hip:3"), ('#line 40 "made.py"', "made.py:42")]
)
async def test_a_report_after_a_comment_and_a_line_directive(directive, place):
    source = f"\n\n{directive}\n__global__ void k(int* counts)  // one each\n{{\ncounts[1] = 1; }}"
    async with hs.open_device(require("cpu"), check=True) as device:
        kernel, counts = (await device.compile(source))["k"], device.zeros(1, np.int32)
        with pytest.raises(hs.KernelFault, match=r"write to counts \(parameter 1\)") as caught:
            await device.open_stream().run(kernel, counts, grid=1, block=1)
    _, access, text, *_ = str(caught.value).splitlines()
    assert f" at {place}, " in access and text.strip() == "counts[1] = 1; }"
