"""What the host's compilers make of kernels, and the language beyond its portable part."""

import re
import shutil
import struct
import subprocess

import numpy as np
import pytest

import hsastream as hs
from hsastream.backends import cpu
from hsastream.backends.cpu.compiler import HostCompiler
from hsastream.backends.cpu.program import HostProgram
from hsastream.bench.overhead import SAXPY
from hsastream.compiler.base import Image
from tests.compiler.test_language import GROUPS, MATH, ONE, PORTABLE, TYPES, WARPS, run

SOURCE = r"""
#include <hip/hip_runtime.h>
#include <hip/hip_fp16.h>
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <math.h>

__device__ float4 operator+(float4 a, float4 b) { return make_float4(a.x - b.x, 0, 0, 0); }
__global__ void mixed(float* out) {
    float2 v = 2 * make_float2(1, 2) + make_float2(1, 1);
    out[0] = std::sqrt(out[0]) + pow(out[0], 2) + pow(out[0], 0.5) + abs(-out[0]) + isnan(out[0]);
    out[1] = v.y + (make_float4(5, 0, 0, 0) + make_float4(1, 0, 0, 0)).x;
    out[2] = __half(2048) + __half(1);
    out[3] = __expf(0.0f) + cospif(1.0f) + sinpif(0.5f) + (clock64() > 0);
    out[4] = __float2int_rz(1e20f) == INT32_MAX && __float2uint_rn(-3.0f) == 0;
}

template <class V> __global__ void reverse(V* data) {
    extern __shared__ V scratch[];
    scratch[threadIdx.x] = data[threadIdx.x];
    __syncwarp();
    data[threadIdx.x] = scratch[blockDim.x - 1 - threadIdx.x];
}
template __global__ void reverse(T*);

static __global__ void diverge(unsigned* out) {
    unsigned t = threadIdx.x, value = t;
    if (t >= 16) value = __shfl_xor_sync(0xffff0000, value, 1);
    out[t] = __shfl_sync(0xffffffff, value, 16);
    if (t % 2) value = __activemask();
    out[32 + t] = __shfl(value, 1);
}

namespace {
__global__ void count(int* out) { atomicAdd_block(out + blockIdx.x, 1); }
}
__global__ void count_together(int* out) { out[blockIdx.x] = __syncthreads_count(1); }
"""
FAR = """
__global__ void far(unsigned* out, unsigned first) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= first) out[i - first] = i;
}
"""


@pytest.fixture(params=["g++", "clang++"])
def compiler(request, monkeypatch):
    path = shutil.which(request.param) or shutil.which(f"{request.param}-19")
    if not path:
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("CXX", path)
    return HostCompiler()


@pytest.fixture
async def device(compiler):
    async with hs.open_device("cpu") as device:
        yield device


@pytest.fixture
async def module(device):
    return await device.compile(SOURCE, ["-DT=short", "-O2", "-std=c++17"])


async def test_our_overloads_give_way_to_the_users_and_the_librarys(device, module):
    (out,) = await run(device, module["mixed"], np.full(5, 4, np.float32), **ONE)
    assert out.tolist() == [24, 9, 2048, 2, 1]


async def test_dynamic_shared_memory_of_a_templates_type(device, module):
    data = np.arange(20, dtype=np.int16)
    (out,) = await run(device, module["reverse<short>"], data, grid=1, block=20, shared=40)
    np.testing.assert_array_equal(out, data[::-1])


async def test_lanes_that_diverge_meet_again(device, module):
    (out,) = await run(device, module["diverge"], np.zeros(64, np.uint32), grid=1, block=32)
    assert out.tolist() == [17] * 32 + [0xAAAAAAAA] * 32


async def test_the_last_group_may_be_partial(device, module):
    for name in ("_ZN12_GLOBAL__N_15countEPi", "count_together"):
        args = module[name], np.zeros(3, np.int32)
        (out,) = await run(device, *args, grid=hs.exactly(2051), block=1024)
        assert out.tolist() == [1024, 1024, 3]


async def test_indices_pass_the_largest_int(device):
    module = await device.compile(FAR)
    first = 2**31 - 2000
    args = module["far"], np.zeros(4000, np.uint32), first
    (out,) = await run(device, *args, grid=hs.exactly(first + 4000), block=1000)
    assert out.tolist() == list(range(first, first + 4000))


def test_each_kernel_is_described(compiler):
    image = compiler.compile(PORTABLE + GROUPS + WARPS + MATH + TYPES, [])
    first, second = HostProgram(image.code), HostProgram(image.code)
    infos = {entry.info.name: entry.info for entry in first.entries}
    assert set(image.probes) == {*infos, "counter", "weights"}
    assert [(arg.offset, arg.size) for arg in infos["structs"].args] == [
        *[(0, 1), (8, 24), (64, 64), (128, 2), (136, 8)]
    ]
    assert infos["structs"].kernarg_segment_align == 64
    shared = {name: infos[name].group_segment_fixed_size for name in ("mirror", "poll", "places")}
    assert shared == {"mirror": 384, "poll": 0, "places": 0}
    bounds = sorted(info.max_flat_workgroup_size for info in infos.values())
    assert bounds[:4] == [64, 64, 128, 1024]
    assert first.variable("weights")[1] == 16
    assert first.variable("weights") != second.variable("weights")
    assert first.variable("weigh") is None
    first.unload()
    second.unload()


@pytest.mark.parametrize(
    "statement", ["*out = tex2D<float>(0, 0, 0);", "*out = absent();", 'asm("bar.sync 0;");']
)
def test_what_is_lacking_is_reported_at_the_users_line(compiler, statement):
    source = f"__device__ float absent();\n__global__ void k(float* out) {{\n{statement}\n}}"
    with pytest.raises(hs.CompileError, match=r"kernel\.hip:3"):
        compiler.compile(source, [])


def test_a_global_that_needs_code_is_refused(compiler):
    with pytest.raises(hs.CompileError, match="constant initialiser"):
        compiler.compile('int x = printf("run on the host");', [])


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(hs.CompileError, match=r"no-such-compiler.*CXX"):
        HostCompiler().compile("", [])


def elf_header(machine):
    fields = struct.pack("<HHIQQQIHHHHHH", 3, machine, 1, 0, 0, 0, 0, 64, 56, 0, 64, 0, 0)
    return b"\x7fELF\x02\x01\x01" + bytes(9) + fields


@pytest.mark.parametrize(
    ("code", "vendor"),
    [
        (elf_header(224), "AMDGPU"),
        (b"__CLANG_OFFLOAD_BUNDLE__" + bytes(8), "AMDGPU"),
        (elf_header(190), "NVIDIA"),
        (b".version 8.0\n.target sm_80\n", "NVIDIA"),
    ],
)
def test_gpu_binaries_are_refused(code, vendor):
    backend = cpu.open_backend(cpu.discover()[0], -1, 1)
    with pytest.raises(hs.LoadError, match=f"{vendor}.*the CPU cannot run it"):
        backend.load(Image(code))
    backend.close(stuck=False)


async def test_a_threads_first_launch_keeps_its_float_arguments(device):
    source = """__global__ void k(float a, double b, double* out) { *out = a + b + threadIdx.x; }
    __global__ void large(int* out) { __shared__ int s[9999]; s[*out] = 1; *out = s[1]; }"""
    kernel = (await device.compile(source))["k"]
    (out,) = await run(device, kernel, 1.5, 20.0, np.zeros(1), **ONE)
    assert out[0] == 21.5


def test_saxpy_runs_on_vector_instructions(compiler, tmp_path):
    if not shutil.which("objdump"):
        pytest.skip("objdump is not installed")
    library = tmp_path / "saxpy.so"
    library.write_bytes(compiler.compile(SAXPY, []).code)
    listing = subprocess.check_output(["objdump", "-d", library], text=True)
    assert re.search(r"\b(v?mulps|vfmadd\d+ps)\b|\bfm(la|ad|ul)\s+[vz]\d+\.4?s", listing)


TEXTBOOK = r"""
#include <cuda_runtime.h>
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdint.h>

__constant__ float taps[3] = {1, 2, 4};
__global__ void blur(const float* __restrict__ in, float* __restrict__ out, int64_t n) {
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
        float sum = 0;
        for (int k = -1; k <= 1; k++)
            sum += taps[k + 1] * in[std::min(std::max<int64_t>(i + k, 0), n - 1)];
        out[i] = std::sqrt(std::abs(sum));
    }
}

int main() { std::printf("on the host"); }
"""


async def test_a_file_written_for_nvcc(device):
    kernel, x = (await device.compile(TEXTBOOK))["blur"], np.arange(100, dtype=np.float32)
    _, out = await run(device, kernel, x, np.zeros_like(x), 100, grid=2, block=8)
    expected = np.sqrt(np.correlate(np.pad(x, 1, "edge"), [1, 2, 4]))
    np.testing.assert_allclose(out, expected, rtol=1e-6)


async def test_a_variable_that_cannot_be_named_leaves_the_others_checked(device):
    module = await device.compile("""
        class Secret { static int kept; };
        int Secret::kept;
        namespace ns { extern "C" { __device__ float bare; __global__ void k() { bare = 1; } } }
    """)
    assert module.variable("Secret::kept", np.int32).shape == (1,)
    with pytest.raises(hs.ArgumentError, match="bare is declared as float"):
        module.variable("bare", np.int32)


async def test_kernels_of_one_name_that_cannot_be_told_apart_are_refused(device):
    with pytest.raises(hs.CompileError, match=r"cannot find the declaration of .* kernel k"):
        await device.compile("""
            #define OPEN namespace n {
            __global__ void k(int*) {}
            OPEN extern "C" __global__ void k(float*) {} }
        """)
