"""What public kernel files commonly do gives CUDA's answer on every backend."""

import numpy as np
import pytest

import hsastream as hs
from tests.compiler.test_language import ONE, run

# Complex arithmetic, so that HIP's element-wise operators would give other answers.
OPERATORS = """
inline WHERE float2 operator*(float2 a, float2 b) {
    return make_float2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}
inline WHERE float2 operator/(const float2 &a, const float2 &b) {
    float norm = b.x * b.x + b.y * b.y;
    return a * make_float2(b.x / norm, -b.y / norm);
}
inline WHERE void operator*=(float2 &a, float2 b) { a = a * b; }
inline WHERE float2 operator+(float2 a, float b) { return make_float2(a.x + b, a.y); }
inline WHERE float2 operator-(float a, float2 b) { return make_float2(a - b.x, -b.y); }
inline WHERE void operator+=(float2 &a, float b) { a.x += b; }
extern "C" __global__ void own(float2 *z) {
    float2 a = z[0], b = z[1];
    z[0] = a * b, z[1] = a / b, z[2] = a + 1, z[3] = 2.0 - a;
    z[4] = a, z[4] *= b, z[5] = a, z[5] += 3;
}
"""
ELEMENTWISE = """
__device__ void operator*=(float2 &a, float2 b) { a.x = a.y = -1; }
extern "C" __global__ void elementwise(float2 *z, int2 *n) {
    float2 a = z[0], b = z[1];
    z[0] = a * b, z[1] = 2 * a / b - 1.0, z[2] = a, z[2] *= 3, z[2] += b;
    n[0] = n[0] * 2 + n[0];
}
"""
LIBRARY = """
#include <array>
#include <cufft.h>
#include <hipfft/hipfft.h>
#include <hip/hip_version.h>
#include <ranges>
#include <stdbool.h>
#include <cooperative_groups.h>
#include <cooperative_groups/scan.h>
static_assert(sizeof(cufftComplex) == 8 && sizeof(hipfftDoubleComplex) == 16);
namespace cg = cooperative_groups;
extern "C" __global__ void scans(const int *in, int *out) {
    auto block = cg::this_thread_block();
    int value = in[hipThreadIdx_x];
    out += 3 * threadIdx.x;
    out[0] = cg::inclusive_scan(cg::tiled_partition<32>(block), value);
    out[1] = cg::exclusive_scan(cg::tiled_partition<8>(block), value);
    out[2] = cg::inclusive_scan(cg::tiled_partition<16>(block), value, cg::greater<int>());
}
extern "C" __global__ void arrays(int *out) {
    constexpr std::array<int, 3> weights = {2, 3, 5};
    std::array<int, weights.size()> values;
    values.fill(out[0]);
    values.back() = weights[1];
    for (int value : values) out[1] += value;
    out[2] = values == weights, out[3] = sizeof(values);
    int plain[] = {4, 6};
    out[4] = std::ranges::size(values) + 10 * std::ranges::end(plain)[-1];
}
extern "C" __global__ void extremes(double *out, unsigned char small, int negative, unsigned big) {
    out[0] = min(small, 100) / 2, out[1] = max(negative, big), out[2] = min(small, big) / 2;
}
"""


@pytest.mark.parametrize("where", ["__device__", "__host__ __device__"])
async def test_a_source_gets_its_own_vector_operators(device, where):
    module = await device.compile(OPERATORS.replace("WHERE", where))
    a, b = 3 + 4j, 1 - 1j
    [z] = await run(device, module["own"], np.array([a, b, 0, 0, 0, 0], np.complex64), **ONE)
    assert z.tolist() == [a * b, a / b, a + 1, 2 - a, a * b, a + 3]


async def test_hips_operators_remain_beside_a_sources(device, backend):
    if backend == "cuda":
        with pytest.raises(hs.CompileError, match="no operator"):
            await device.compile(ELEMENTWISE)
        return
    kernel = (await device.compile(ELEMENTWISE))["elementwise"]
    z, n = await run(device, kernel, np.float32([3, 4, 2, 8, 0, 0]), np.int32([1, 5]), **ONE)
    assert (z.tolist(), n.tolist()) == ([6, 32, 2, 0, 11, 20], [3, 15])


async def test_scans_arrays_and_mixed_extremes(device):
    module = await device.compile(LIBRARY, ["-std=c++20"])
    values = np.random.default_rng(0).integers(-99, 99, 64, np.int32)
    _, out = await run(device, module["scans"], values, np.zeros((64, 3), "i4"), grid=1, block=64)
    assert out[:, 0].tolist() == values.reshape(-1, 32).cumsum(1).ravel().tolist()
    assert out[:, 1].tolist() == (values.reshape(-1, 8).cumsum(1).ravel() - values).tolist()
    assert out[:, 2].tolist() == np.maximum.accumulate(values.reshape(-1, 16), 1).ravel().tolist()
    [out] = await run(device, module["arrays"], np.int32([7, 0, 9, 0, 0]), **ONE)
    assert out.tolist() == [7, 17, 0, 12, 63]
    [out] = await run(device, module["extremes"], np.zeros(3), 7, -1, 9, **ONE)
    assert out.tolist() == [3, 2**32 - 1, 3]


async def test_hip_source_finds_its_platform(device, backend):
    module = await device.compile(
        """
    #include <hip/hip_runtime.h>
    #include <math.h>
    extern "C" __global__ void platform(int *out) {
    #ifdef __HIP_PLATFORM_AMD__
        out[0] = 1;
    #endif
    #ifdef __HIP_PLATFORM_NVIDIA__
        out[1] = std::is_same<int, int>::value;
    #endif
    }""",
        language="hip",
    )
    [out] = await run(device, module["platform"], np.zeros(2, np.int32), **ONE)
    assert out.tolist() == ([1, 0] if backend == "hsa" else [0, 1])


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("__global__ void k(hipTextureObject_t t) {}", "Textures and surfaces"),
        ("__global__ void k(hipSurfaceObject_t t) {}", "Textures and surfaces"),
        ("#include <rocprim/absent.hpp>", "vendor's library"),
    ],
)
async def test_what_no_backend_has_is_explained(device, source, advice):
    with pytest.raises(hs.CompileError, match=advice):
        await device.compile(source)
