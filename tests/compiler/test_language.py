"""The kernel language, in source that HIP, CUDA and the cpu backend all accept."""

import numpy as np
import pytest

import hsastream as hs

ONE = {"grid": 1, "block": 1}

PORTABLE = r"""
#define KERNEL extern "C" __global__ void
#ifdef __HIPCC_RTC__
#define WARP(name, ...) name(__VA_ARGS__)
#else
#define WARP(name, ...) name##_sync(0xffffffffu, __VA_ARGS__)
#endif
"""

GROUPS = r"""
KERNEL places(unsigned* out, unsigned* sizes) {
    unsigned x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    unsigned z = blockIdx.z * blockDim.z + threadIdx.z;
    unsigned i = (z * gridDim.y * blockDim.y + y) * gridDim.x * blockDim.x + x;
    out[i] += x + 100 * y + 10000 * z;
    if (i == 0) {
        dim3 block(blockDim.x, blockDim.y, blockDim.z);
        sizes[0] = gridDim.x, sizes[1] = gridDim.y, sizes[2] = gridDim.z;
        sizes[3] = block.x, sizes[4] = block.y, sizes[5] = block.z;
    }
}

KERNEL __launch_bounds__(64) transpose(const float* __restrict__ in, float* __restrict__ out,
                                       int width, int height) {
    __shared__ float tile[8][9];
    int x = blockIdx.x * 8, y = blockIdx.y * 8;
    tile[threadIdx.y][threadIdx.x] = in[(y + threadIdx.y) * width + x + threadIdx.x];
    __syncthreads();
    out[(x + threadIdx.y) * height + y + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}

template <class T, int Size>
__global__ void __launch_bounds__(2 * Size) total(const T* in, T* out) {
    extern __shared__ __attribute__((aligned(16))) unsigned char raw[];
    T* sums = reinterpret_cast<T*>(raw);
    sums[threadIdx.x] = in[blockIdx.x * blockDim.x + threadIdx.x];
    __syncthreads();
#pragma unroll
    for (int step = Size; step > 0; step /= 2) {
        if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];
        __syncthreads();
    }
    if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}
template __global__ void total<int, 64>(const int*, int*);
template __global__ void total<double, 32>(const double*, double*);

extern __shared__ int everywhere[];
__device__ __forceinline__ int mirrored(int value) {
    everywhere[threadIdx.x] = value;
    __syncthreads();
    return everywhere[blockDim.x - 1 - threadIdx.x];
}
KERNEL mirror(int* data) {
    extern __shared__ int same[];
    __shared__ int apart[96];
    apart[threadIdx.x] = 1000 * threadIdx.x;
    int value = mirrored(data[threadIdx.x]);
    data[threadIdx.x] = value + apart[(threadIdx.x + 1) % 96] + same[1];
}

KERNEL leave_early(int* data, int n) {
    __shared__ int seen[128];
    if (threadIdx.x >= n) return;
    seen[threadIdx.x] = data[threadIdx.x];
    __syncthreads();
    data[threadIdx.x] = seen[n - 1 - threadIdx.x];
}

KERNEL poll(int* out) {
    int t = threadIdx.x;
    int* mine = out + 5 * t;
    mine[0] = __syncthreads_count(t % 3 == 0);
    mine[1] = !!__syncthreads_and(t < 1000);
    mine[2] = !!__syncthreads_and(t != 70);
    mine[3] = !!__syncthreads_or(t == 70);
    mine[4] = !!__syncthreads_or(t > 1000);
}
"""

WARPS = r"""
KERNEL warp_size(int* out) { *out = warpSize; }

KERNEL shuffles(const int* in, int* out, double* wide) {
    int t = threadIdx.x, n = blockDim.x, value = in[t];
    out[t] = WARP(__shfl, value, 5);
    out[n + t] = WARP(__shfl_up, value, 3);
    out[2 * n + t] = WARP(__shfl_down, value, 3);
    out[3 * n + t] = WARP(__shfl_xor, value, 9);
    out[4 * n + t] = WARP(__shfl_down, value, 2, 8);
    wide[t] = WARP(__shfl_xor, value + 0.5, 1);
}

KERNEL votes(const int* in, unsigned long long* out) {
    int t = threadIdx.x, n = blockDim.x;
    out[t] = WARP(__ballot, in[t] & 1);
    out[n + t] = !!WARP(__any, t == 3);
    out[2 * n + t] = !!WARP(__all, t != 3);
}

__device__ int warp_sum(int value) {
    for (int step = warpSize / 2; step; step /= 2) value += WARP(__shfl_down, value, step);
    return value;
}
KERNEL block_sum(const int* in, int* out) {
    __shared__ int sums[32];
    int t = threadIdx.x, value = warp_sum(in[blockIdx.x * blockDim.x + t]);
    if (t % warpSize == 0) sums[t / warpSize] = value;
    __syncthreads();
    if (t < warpSize) {
        value = warp_sum(t < blockDim.x / warpSize ? sums[t] : 0);
        if (t == 0) sums[0] = value;
    }
    __syncthreads();
    out[blockIdx.x * blockDim.x + t] = sums[0];
}

KERNEL atomics(const int* in, int* ints, unsigned* bits, unsigned long long* wide, float* single,
               double* twice) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, value = in[i];
    atomicAdd(ints, value);
    atomicSub(ints + 1, value);
    atomicMin(ints + 2, value);
    atomicMax(ints + 3, value);
    atomicAdd_system(ints + 4, 1);
    if (atomicCAS(ints + 5, 0, 7) == 0) atomicAdd(ints + 6, 1);
    atomicAdd(ints + 8, atomicExch(ints + 7, 3));
    atomicOr(bits, 1u << i % 20);
    atomicXor(bits + 1, (unsigned)value);
    atomicAnd(bits + 2, ~(1u << i % 20));
    atomicInc(bits + 3, 9u);
    atomicAdd(wide, 1ull << 33);
    atomicAdd(single, (float)value);
    atomicAdd(twice, value * 0.5);
}

KERNEL histogram(const int* in, int* out) {
    __shared__ int bins[8];
    if (threadIdx.x < 8) bins[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(bins + (in[blockIdx.x * blockDim.x + threadIdx.x] & 7), 1);
    __threadfence_block();
    __syncthreads();
    if (threadIdx.x < 8) atomicAdd(out + threadIdx.x, bins[threadIdx.x]);
    __threadfence();
}
"""

REAL = {
    "sqrtf(x)": np.sqrt,
    "rsqrtf(x)": lambda x: x**-0.5,
    "expf(x)": np.exp,
    "__expf(x)": np.exp,
    "logf(x)": np.log,
    "sinf(x)": np.sin,
    "cos(x)": np.cos,
    "tanhf(x)": np.tanh,
    "powf(x, 1.5f)": lambda x: x**1.5,
    "floorf(x)": np.floor,
    "fabsf(1 - x)": lambda x: abs(1 - x),
    "fmaf(x, x, 1)": lambda x: x * x + 1,
    "fminf(x, 1)": lambda x: np.minimum(x, 1),
    "fmaxf(sqrtf(-x), x)": lambda x: x,
    "max(x, 1.0f)": lambda x: np.maximum(x, 1),
    "__saturatef(x - 1)": lambda x: np.clip(x - 1, 0, 1),
    "__fdividef(1, x)": lambda x: 1 / x,
    "sqrt((double)x)": np.sqrt,
    "__int_as_float(__float_as_int(x) + (1 << 23))": lambda x: 2 * x,
}
WHOLE = {
    "__popc(x)": int.bit_count,
    "__clz(x)": lambda x: 32 - x.bit_length(),
    "__ffs(x)": lambda x: (x & -x).bit_length(),
    "__brev(x)": lambda x: int(f"{x:032b}"[::-1], 2),
    "__popcll(x * 0x100000001ull)": lambda x: 2 * x.bit_count(),
    "__umulhi(x, 0x9e3779b9u)": lambda x: x * 0x9E3779B9 >> 32,
    "min(x, 77u)": lambda x: min(x, 77),
    "abs((int)(x & 255) - 128)": lambda x: abs((x & 255) - 128),
    "__float2int_rn((x & 255) * 0.5f)": lambda x: round((x & 255) * 0.5),
}


def table(name, ctype, expressions):
    rows = "".join(f"out[{row} * blockDim.x + t] = {text};" for row, text in enumerate(expressions))
    return f"""KERNEL {name}(const {ctype}* in, {ctype}* out) {{
        int t = threadIdx.x; {ctype} x = __ldg(in + t); {rows} }}\n"""


MATH = table("real", "float", REAL) + table("whole", "unsigned", WHOLE)

TYPES = r"""
#ifdef __CUDACC_RTC__
#include <cuda_fp16.h>
#endif

KERNEL vectors(const float4* in, float2* out, uchar4* bytes, int* sizes) {
    float4 v = in[threadIdx.x];
    float3 w = make_float3(v.x, v.y, v.z);
    out[threadIdx.x] = make_float2(w.x + w.z, w.y * v.w);
    bytes[threadIdx.x] = make_uchar4(threadIdx.x, 1, 2, 3);
    sizes[0] = sizeof(int3), sizes[1] = alignof(float4), sizes[2] = alignof(short2);
}

KERNEL halves(const __half* in, __half* out, float* wide) {
    int t = threadIdx.x;
    out[t] = __hmul(in[t], __float2half(0.3f));
    wide[t] = __half2float(in[t]);
}

struct Mixed { char tag; double scale; short shift; };
struct alignas(64) Aligned { int values[16]; };
KERNEL structs(char first, Mixed mixed, Aligned aligned, short last, double* out) {
    out[0] = first, out[1] = mixed.tag, out[2] = mixed.scale, out[3] = mixed.shift;
    out[4] = aligned.values[0], out[5] = aligned.values[15], out[6] = last;
}

KERNEL own_copy(Mixed mixed, int* out) {
    mixed.shift += threadIdx.x;
    out[threadIdx.x] = mixed.shift;
}

namespace outer { namespace inner {
__device__ __noinline__ int triple(int x) { return 3 * x; }
__global__ void scale(int* data) { data[threadIdx.x] = triple(data[threadIdx.x]); }
__global__ void scale(float* data) { data[threadIdx.x] *= 0.5f; }
} }

__device__ int counter = 40;
__constant__ float weights[4];
KERNEL weigh(float* out) {
    out[threadIdx.x] = 2 * weights[threadIdx.x];
    atomicAdd(&counter, 1);
}
"""


@pytest.fixture
def rng():
    return np.random.default_rng(7)


async def run(device, kernel, *args, **geometry):
    """Uploads the arrays among the arguments, and returns what they hold after the launch."""
    args = [await device.upload(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    async with device.open_stream() as stream:
        await stream.run(kernel, *args, **geometry)
    return [await arg.download() for arg in args if isinstance(arg, hs.Buffer)]


async def build(device, source, language=None):
    return await device.compile(PORTABLE + source, language=language)


async def test_grids_of_one_to_three_dimensions(device):
    kernel = (await build(device, GROUPS))["places"]
    for grid, block in [((3,), (37,)), ((2, 3), (5, 4)), ((2, 3, 2), (4, 3, 5))]:
        groups, sizes = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        z, y, x = np.indices(np.multiply(groups, sizes)[::-1], np.uint32)
        args = np.zeros_like(x), np.zeros(6, np.uint32)
        out, seen = await run(device, kernel, *args, grid=grid, block=block)
        np.testing.assert_array_equal(out, x + 100 * y + 10000 * z)
        assert tuple(seen) == groups + sizes


async def test_static_shared_memory(device, rng):
    kernel = (await build(device, GROUPS))["transpose"]
    matrix = rng.random((16, 24), np.float32)
    args = matrix, np.zeros((24, 16), np.float32), 24, 16
    _, out = await run(device, kernel, *args, grid=(3, 2), block=(8, 8))
    np.testing.assert_array_equal(out, matrix.T)
    assert kernel.info.group_segment_fixed_size == 8 * 9 * 4
    assert kernel.info.max_flat_workgroup_size == 64


async def test_dynamic_shared_memory_in_a_template(device, rng):
    module = await build(device, GROUPS)
    for name, dtype, block in [("total<int, 64>", "i4", 128), ("total<double, 32>", "f8", 64)]:
        data = rng.integers(-99, 99, (3, block)).astype(dtype)
        geometry = {"grid": 3, "block": block, "shared": data[0].nbytes}
        _, out = await run(device, module[name], data, np.zeros(3, dtype), **geometry)
        np.testing.assert_array_equal(out, data.sum(axis=1))
        assert module[name].info.max_flat_workgroup_size == block


async def test_dynamic_shared_arrays_coincide_apart_from_static_ones(device, rng):
    kernel = (await build(device, GROUPS))["mirror"]
    data = rng.integers(0, 99, 96, np.int32)
    (out,) = await run(device, kernel, data, grid=1, block=96, shared=data.nbytes)
    np.testing.assert_array_equal(out, data[::-1] + 1000 * np.roll(np.arange(96), -1) + data[1])


async def test_a_barrier_does_not_wait_for_those_who_returned(device):
    kernel = (await build(device, GROUPS))["leave_early"]
    (out,) = await run(device, kernel, np.arange(128, dtype=np.int32), 70, grid=1, block=128)
    assert out.tolist() == [*range(69, -1, -1), *range(70, 128)]


async def test_barriers_that_count(device):
    kernel = (await build(device, GROUPS))["poll"]
    (out,) = await run(device, kernel, np.zeros((128, 5), np.int32), grid=1, block=128)
    assert out.tolist() == [[43, 1, 0, 1, 0]] * 128


async def warp_module(device):
    module = await build(device, WARPS, "hip")
    (size,) = await run(device, module["warp_size"], np.zeros(1, np.int32), **ONE)
    assert size[0] == module["warp_size"].info.wavefront_size
    return module, int(size[0])


async def test_shuffles(device, rng):
    module, size = await warp_module(device)
    data, t = rng.integers(0, 999, 128, np.int32), np.arange(128)
    args = data, np.zeros((5, 128), np.int32), np.zeros(128)
    _, out, wide = await run(device, module["shuffles"], *args, grid=1, block=128)
    lane = t % size
    sources = [
        t - lane + 5,
        np.where(lane >= 3, t - 3, t),
        np.where(lane + 3 < size, t + 3, t),
        t ^ 9,
        np.where(t % 8 < 6, t + 2, t),
    ]
    np.testing.assert_array_equal(out, data[sources])
    np.testing.assert_array_equal(wide, data[t ^ 1] + 0.5)


async def test_votes(device, rng):
    module, size = await warp_module(device)
    data = rng.integers(0, 999, 128, np.int32)
    args = data, np.zeros((3, 128), np.uint64)
    _, out = await run(device, module["votes"], *args, grid=1, block=128)
    bits = (data & 1).astype(np.uint64).reshape(-1, size) << np.arange(size, dtype=np.uint64)
    np.testing.assert_array_equal(out[0], bits.sum(axis=1).repeat(size))
    np.testing.assert_array_equal(out[1:], [np.arange(128) < size, np.arange(128) >= size])


async def test_one_warp_shuffles_while_the_others_wait(device, rng):
    module, _ = await warp_module(device)
    data = rng.integers(0, 999, (2, 256), np.int32)
    _, out = await run(device, module["block_sum"], data, np.zeros_like(data), grid=2, block=256)
    np.testing.assert_array_equal(out, data.sum(axis=1, keepdims=True).repeat(256, axis=1))


async def test_atomics(device, rng):
    module = await build(device, WARPS, "hip")
    data = rng.integers(-99, 99, 256, np.int32)
    args = [np.zeros(9, np.int32), np.array([0, 0, 2**32 - 1, 0], np.uint32)]
    args += [np.zeros(1, dtype) for dtype in (np.uint64, np.float32, np.float64)]
    _, ints, bits, *sums = await run(device, module["atomics"], data, *args, grid=4, block=64)
    total = data.sum()
    assert ints.tolist() == [total, -total, data.min(), data.max(), 256, 7, 1, 3, 3 * 255]
    parity = np.bitwise_xor.reduce(data.view(np.uint32))
    assert bits.tolist() == [2**20 - 1, parity, 2**32 - 2**20, 256 % 10]
    assert [each[0] for each in sums] == [256 << 33, total, total / 2]

    _, bins = await run(device, module["histogram"], data, np.zeros(8, np.int32), grid=4, block=64)
    np.testing.assert_array_equal(bins, np.bincount(data & 7))


async def test_math_functions(device, rng):
    kernel = (await build(device, MATH))["real"]
    x = rng.uniform(0.1, 3, 32).astype(np.float32)
    _, out = await run(device, kernel, x, np.zeros((len(REAL), 32), np.float32), grid=1, block=32)
    for row, (text, function) in zip(out, REAL.items(), strict=True):
        np.testing.assert_allclose(row, function(x), rtol=1e-5, atol=1e-6, err_msg=text)


async def test_integer_intrinsics(device, rng):
    kernel = (await build(device, MATH))["whole"]
    x = np.array([0, 1, 2**31, 2**32 - 1, *rng.integers(0, 2**32, 28)], np.uint32)
    _, out = await run(device, kernel, x, np.zeros((len(WHOLE), 32), np.uint32), grid=1, block=32)
    for row, (text, function) in zip(out, WHOLE.items(), strict=True):
        assert row.tolist() == [function(each) for each in x.tolist()], text


async def test_vector_types(device, rng):
    kernel = (await build(device, TYPES))["vectors"]
    v = rng.random((8, 4), np.float32)
    args = v, np.zeros((8, 2), np.float32), np.zeros((8, 4), np.uint8), np.zeros(3, np.int32)
    _, out, small, sizes = await run(device, kernel, *args, grid=1, block=8)
    np.testing.assert_array_equal(out.T, [v[:, 0] + v[:, 2], v[:, 1] * v[:, 3]])
    assert small.tolist() == [[t, 1, 2, 3] for t in range(8)]
    assert sizes.tolist() == [12, 16, 4]


async def test_half_precision(device, rng):
    kernel = (await build(device, TYPES))["halves"]
    x = rng.uniform(-100, 100, 32).astype(np.float16)
    args = x, np.zeros_like(x), np.zeros(32, np.float32)
    _, out, wide = await run(device, kernel, *args, grid=1, block=32)
    np.testing.assert_array_equal(out, x * np.float16(0.3))
    np.testing.assert_array_equal(wide, x)


async def test_structs_by_value(device):
    module = await build(device, TYPES)
    layout = np.dtype([("tag", "i1"), ("scale", "f8"), ("shift", "i2")], align=True)
    mixed = np.array((2, 3.5, -4), layout)[()]
    aligned = np.array((range(5, 21),), [("values", "i4", 16)])[()]
    (out,) = await run(device, module["structs"], 1, mixed, aligned, 6, np.zeros(7), **ONE)
    assert out.tolist() == [1, 2, 3.5, -4, 5, 20, 6]

    (out,) = await run(device, module["own_copy"], mixed, np.zeros(8, np.int32), grid=1, block=8)
    assert out.tolist() == list(range(-4, 4))


async def test_overloads_in_a_namespace(device):
    module = await build(device, TYPES)
    for ctype, dtype, factor in [("int", np.int32, 3), ("float", np.float32, 0.5)]:
        kernel = module[f"outer::inner::scale({ctype}*)"]
        (out,) = await run(device, kernel, np.arange(4, dtype=dtype), grid=1, block=4)
        np.testing.assert_array_equal(out, np.arange(4) * factor)


async def test_device_and_constant_globals(device):
    module = await build(device, TYPES)
    async with device.open_stream() as stream:
        await stream.copy(module.variable("weights", np.float32), np.arange(4, dtype=np.float32))
    (out,) = await run(device, module["weigh"], np.zeros(4, np.float32), grid=1, block=4)
    assert out.tolist() == [0, 2, 4, 6]
    assert await module.variable("counter", np.int32).download() == 44


async def test_source_as_nvcc_users_write_it(device):
    source = """
    #include <algorithm>
    #include <cfloat>
    #include <cmath>
    #include <cstdint>
    #include <cstdio>
    #include <cuda_runtime.h>
    __global__ void largest(const int32_t* __restrict__ in, int32_t* out) {
        int32_t value = std::min(__ldg(in + threadIdx.x), INT32_MAX);
        for (int offset = 16; offset; offset /= 2)
            value = std::max(value, __shfl_down_sync(0xffffffff, value, offset));
        __syncwarp();
        if (threadIdx.x % 32 == 0) out[threadIdx.x / 32] = value;
    }"""
    values, out = (
        np.random.default_rng(0).integers(1000, size=(4, 32), dtype="i4"),
        device.zeros(4, "i4"),
    )
    largest = (await device.compile(source))["largest"]
    async with device.open_stream() as stream:
        await stream.launch(largest, await device.upload(values), out, grid=1, block=128)
    assert np.array_equal(await out.download(), values.max(1))
