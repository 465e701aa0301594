"""The headers and functions that kernels may use give CUDA's answers on every backend."""

import math
from fractions import Fraction
from statistics import NormalDist

import numpy as np
import pytest

from tests.compiler.test_language import ONE, run

NAMES = """
    cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h device_functions.h
    device_atomic_functions.h vector_types.h vector_functions.h math_functions.h math_constants.h
    hip/hip_runtime.h hip/hip_runtime_api.h hip/hip_common.h hip/hip_vector_types.h
    hip/device_functions.h hip/math_functions.h hip/hip_math_constants.h hip/hip_complex.h
    cstdint cinttypes stdint.h inttypes.h cmath climits cfloat limits type_traits utility
"""
STANDARD = """
__device__ uint unasked(ushort a, uchar b, ulong *c) { return c == NULL ? a * M_PI_2 : b; }
static_assert(INT_MAX + 1u == 1u << 31 && FLT_MAX > 3e38 && SHRT_MIN == -32768, "");
"""
STANDARD += "".join(f"#include <{name}>\n" for name in NAMES.split())
STANDARD += r"""
using namespace std;
enum class Small : short {};
struct Record { char tag; double value; };
static_assert(offsetof(Record, value) == 8);
static_assert(is_integral_v<const int> && !is_integral_v<float> && is_signed_v<const float>);
static_assert(is_unsigned_v<unsigned char> && !is_unsigned_v<int *> && !is_signed_v<Small>);
static_assert(is_same_v<decay_t<const int (&)[3]>, const int *> && is_pointer_v<int *const>);
static_assert(is_same_v<make_unsigned_t<const long long>, const unsigned long long>);
static_assert(is_same_v<common_type_t<char, float, int>, float> && extent_v<int[2][5], 1> == 5);
static_assert(is_same_v<underlying_type_t<Small>, short> && is_convertible_v<int, double>);
static_assert(conjunction_v<true_type, is_enum<Small>> && !disjunction_v<false_type, is_void<int>>);
static_assert(is_trivially_copyable_v<pair<int, int> *> && is_copy_constructible_v<Small>);
static_assert(is_same_v<make_index_sequence<3>, index_sequence<0, 1, 2>>);
static_assert(UINT64_C(1) << 63 == uintmax_t(INTMAX_MAX) + 1 && sizeof(uint_least16_t) == 2);

template <class T> __device__ void describe(double *out) {
    typedef numeric_limits<T> L;
    out[0] = L::lowest(), out[1] = L::max(), out[2] = L::min(), out[3] = L::epsilon();
}
extern "C" __global__ void standard(double *out) {
    describe<signed char>(out), describe<unsigned>(out + 4), describe<long long>(out + 8);
    describe<float>(out + 12), describe<const double>(out + 16);
    auto both = make_pair(1, 2);
    swap(both.first, both.second);
    out[20] = both.first, out[21] = exchange(both.second, 7), out[22] = std::move(both.second);
    out[23] = -numeric_limits<float>::infinity();
    out[24] = CUDART_PI_F, out[25] = HIP_LN2, out[26] = std::lround(2.5), out[27] = CUDART_INF_F;
}

extern "C" __global__ void complexes(const cuComplex *a, const hipFloatComplex *b, float2 *out) {
    cuComplex x = a[threadIdx.x], y = b[threadIdx.x];
    out += 4 * threadIdx.x;
    out[0] = cuCdivf(x, y), out[1] = hipCdivf(hipCsubf(x, y), cuConjf(y));
    out[2] = make_hipFloatComplex(hipCabsf(x), cuCimagf(y));
    cuDoubleComplex wide = cuComplexFloatToDouble(x), turn = make_cuDoubleComplex(0.5, 2);
    out[3] = cuComplexDoubleToFloat(cuCfma(wide, turn, wide));
}
"""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def each(name, inputs, output, expressions):
    """A kernel in which each thread stores the expressions of its own `a`, `b` and `c`."""
    stores = "".join(f"    *out++ = {expression};\n" for expression in expressions)
    return f"""
extern "C" __global__ void {name}(const {inputs} *in, {output} *out) {{
    {inputs} a = in[3 * threadIdx.x], b = in[3 * threadIdx.x + 1], c = in[3 * threadIdx.x + 2];
    out += {len(expressions)} * threadIdx.x;
{stores}}}
"""


async def evaluate(device, kernel, rows, dtype, count):
    out = np.zeros((len(rows), count), dtype)
    return (await run(device, kernel, rows, out, grid=1, block=len(rows)))[1]


def parts(word, dtype):
    return np.array([word], "i8").astype("u4").view(dtype).astype(int)


def packed(dtype, operation):
    return lambda a, b, _: operation(parts(a, dtype), parts(b, dtype)).astype(dtype).view("u4")[0]


U32 = 2**32
INTEGERS = {
    "__hadd(a, b)": lambda a, b, c: (a + b) >> 1,
    "__rhadd(a, b)": lambda a, b, c: (a + b + 1) >> 1,
    "__uhadd(a, b)": lambda a, b, c: (a % U32 + b % U32) >> 1,
    "__urhadd(a, b)": lambda a, b, c: (a % U32 + b % U32 + 1) >> 1,
    "umin(a, b)": lambda a, b, c: min(a % U32, b % U32),
    "min(a, uint(b)) | 0": lambda a, b, c: min(a % U32, b % U32),
    "max(uint(a), b) | 0": lambda a, b, c: max(a % U32, b % U32),
    "min(1LL * a, 1ULL * b) & 255": lambda a, b, c: min(a % U32**2, b % U32**2) & 255,
    "llmax(a, b)": lambda a, b, c: max(a, b),
    "__funnelshift_lc(a, b, c & 63)": lambda a, b, c: (b * U32 + a % U32) << min(c & 63, 32) >> 32,
    "__funnelshift_rc(a, b, c & 63)": lambda a, b, c: (b * U32 + a % U32) >> min(c & 63, 32),
    "__dp4a(a, b, c)": lambda a, b, c: parts(a, "i1") @ parts(b, "i1") + c,
    "__dp4a(uint(a), uint(b), uint(c))": lambda a, b, c: parts(a, "u1") @ parts(b, "u1") + c,
    "__dp2a_hi(a, b, c)": lambda a, b, c: parts(a, "i2") @ parts(b, "i1")[2:] + c,
    "__vsub4(a, b)": packed("u1", np.subtract),
    "__vaddss2(a, b)": packed("i2", lambda x, y: np.clip(x + y, -32768, 32767)),
    "__vsubus4(a, b)": packed("u1", lambda x, y: np.clip(x - y, 0, 255)),
    "__vcmpgts4(a, b)": packed("i1", lambda x, y: -1 * (x > y)),
    "__vabsdiffu4(a, b)": packed("u1", lambda x, y: abs(x - y)),
    "__vmins2(a, b)": packed("i2", np.minimum),
    "__vavgu2(a, b)": packed("u2", lambda x, y: (x + y + 1) // 2),
}
EXACT = {
    "__fadd_{}(a, b)": lambda a, b, c: a + b,
    "__fsub_{}(a, b)": lambda a, b, c: a - b,
    "__fmul_{}(a, b)": lambda a, b, c: a * b,
    "__fdiv_{}(a, b)": lambda a, b, c: a / b,
    "__frcp_{}(a)": lambda a, b, c: 1 / a,
    "__fmaf_{}(a, b, c)": lambda a, b, c: a * b + c,
    "__double2float_{}(double(a) * b)": lambda a, b, c: a * b,
    "__int2float_{}(__float_as_int(a))": lambda a, b, c: int(np.float32(a).view("i4")),
}
WAYS = ("rd", "ru", "rz")
SPECIAL = {
    "normcdfinv(a)": lambda a, b, c: NormalDist().inv_cdf(a),
    "erfinv(b)": lambda a, b, c: NormalDist().inv_cdf((b + 1) / 2) / math.sqrt(2),
    "erfcinv(a)": lambda a, b, c: -NormalDist().inv_cdf(a / 2) / math.sqrt(2),
    "erfcx(c)": lambda a, b, c: math.exp(c * c) * math.erfc(c),
    "norm3d(a, b, c)": math.hypot,
    "rnorm4d(a, b, c, 1.0)": lambda a, b, c: 1 / math.hypot(a, b, c, 1),
}
INTRINSICS = (
    each("integers", "int", "unsigned", INTEGERS)
    + each("directed", "float", "float", [text.format(way) for text in EXACT for way in WAYS])
    + each("special", "double", "double", SPECIAL)
    + each("unfused", "float", "float", ["__fadd_rn(__fmul_rn(a, a), b)", "__saturatef(c)"])
    + r"""
extern "C" __global__ void hints(const float4 *in, float4 *out, const char *from, char *to) {
    __stcs(out, __ldcs(in)), __stcg(out + 1, __ldcg(in + 1)), __stwb(out + 2, __ldca(in + 2));
    __stwt(out + 3, __ldcv(in + 3)), __stcg(to + 1, __ldlu(from)), __stwt(to, __ldcg(from + 1));
}
"""
)

# Each gives the exact result, which the kernel rounds once.
PAIRS = {
    "a * b": lambda a, b, c: a * b,
    "__hsub2(a, b)": lambda a, b, c: a - b,
    "__hadd2_sat(a, b)": lambda a, b, c: np.clip(a + b, 0, 1),
    "__hfma2(a, b, c)": lambda a, b, c: a * b + c,
    "__hfma2_relu(a, b, c)": lambda a, b, c: np.maximum(a * b + c, 0),
    "__hmax2(a, __hneg2(b))": lambda a, b, c: np.maximum(a, -b),
    "__hlt2(a, b)": lambda a, b, c: 1.0 * (a < b),
    "h2floor(__habs2(a))": lambda a, b, c: np.floor(abs(a)),
    "__lowhigh2highlow(c)": lambda a, b, c: c[:, ::-1],
}
NARROW = "#include <cuda_fp16.h>\n#include <hip/hip_bf16.h>\n" + "".join(
    f"""
extern "C" __global__ void {name}_pairs(const float2 *in, float2 *out, float2 *sum) {{
    in += 3 * threadIdx.x, out += {len(PAIRS) + 1} * threadIdx.x;
    {one}2 a = __float22{name}2_rn(in[0]), b = __float22{name}2_rn(in[1]);
    {one}2 c = __floats2{name}2_rn(in[2].x, in[2].y);
    {"".join(f"*out++ = __{name}22float2({text});" for text in PAIRS)}
    *out = make_float2(__hadd(a.x, b.x), __low2{name}(a) * __high2{name}(b));
    __shared__ {one}2 total;
    if (threadIdx.x == 0) total = __float2{name}2_rn(0);
    __syncthreads();
    atomicAdd(&total, __floats2{name}2_rn(1, -2));
    __syncthreads();
    if (threadIdx.x == 0) *sum = make_float2(__low2float(total), __high2float(total));
}}
"""
    for name, one in [("half", "__half"), ("bfloat16", "__nv_bfloat16")]
)


async def test_standard_headers(device):
    (out,) = await run(device, (await device.compile(STANDARD))["standard"], np.zeros(28), **ONE)
    whole = [[info.min, info.max, info.min, 0] for info in map(np.iinfo, ("i1", "u4", "i8"))]
    real = [[info.min, info.max, info.tiny, info.eps] for info in map(np.finfo, ("f4", "f8"))]
    others = [[2, 1, 7, -np.inf], [np.float32(np.pi), math.log(2), 3, np.inf]]
    np.testing.assert_array_equal(out.reshape(-1, 4), np.array(whole + real + others, float))


async def test_the_users_macros_do_not_break_the_headers(device):
    headers = "".join(f"#include <{name}>\n" for name in [*NAMES.split(), "cuda_bf16.h"])
    source = headers + 'extern "C" __global__ void k(T *out) { *out = N + Part + Z; }'
    module = await device.compile(source, options=["-DT=int", "-DN=1", "-DPart=2", "-DZ=4"])
    (out,) = await run(device, module["k"], np.zeros(1, "i4"), **ONE)
    assert out.tolist() == [7]


async def test_complex_numbers_do_not_overflow_on_the_way(device, rng):
    a, b = ((rng.normal(size=(2, 8, 2)) @ [1, 1j]) * np.logspace(-30, 30, 8)).astype("c8")
    kernel = (await device.compile(STANDARD))["complexes"]
    *_, out = await run(device, kernel, a, b, np.zeros((8, 4), "c8"), grid=1, block=8)
    a, b = a.astype("c16"), b.astype("c16")
    expected = [a / b, (a - b) / b.conj(), abs(a) + 1j * b.imag, a * (1.5 + 2j)]
    np.testing.assert_allclose(out.T, expected, rtol=1e-5)


async def test_integer_intrinsics(device, rng):
    rows = rng.integers(-(2**31), 2**31, (64, 3), np.int32)
    rows[:3] = [[2**31 - 1] * 3, [-(2**31)] * 3, [-1, 0, 32]]
    kernel = (await device.compile(INTRINSICS))["integers"]
    out = await evaluate(device, kernel, rows, "u4", len(INTEGERS))
    for column, (text, model) in zip(out.T, INTEGERS.items(), strict=True):
        assert column.tolist() == [int(model(*row)) % U32 for row in rows.tolist()], text


def rounded(exact, way):
    near = np.float32(float(exact))
    around = [float(np.nextafter(near, np.float32(to))) for to in (-np.inf, near, np.inf)]
    if way == "ru" or (way == "rz" and exact < 0):
        return min(value for value in around if value >= exact)
    return max(value for value in around if value <= exact)


async def test_directed_rounding(device, rng):
    rows = (rng.normal(size=(32, 3)) * 10.0 ** rng.integers(-15, 15, (32, 3))).astype("f4")
    rows[0] = 2, -2, 4
    kernel = (await device.compile(INTRINSICS))["directed"]
    out = await evaluate(device, kernel, rows, "f4", len(EXACT) * len(WAYS))
    cases = [(text, way) for text in EXACT for way in WAYS]
    for column, (text, way) in zip(out.T, cases, strict=True):
        exact = [EXACT[text](*map(Fraction, row)) for row in rows.tolist()]
        assert column.tolist() == [rounded(value, way) for value in exact], text.format(way)


async def test_rounded_arithmetic_is_not_fused_and_nan_saturates_to_zero(device):
    rows = np.array([[1 + 2**-13, -1, np.nan]], "f4")
    out = await evaluate(device, (await device.compile(INTRINSICS))["unfused"], rows, "f4", 2)
    assert out.tolist() == [[2**-12, 0]]


async def test_special_functions(device):
    tails = [*np.logspace(-200, -2, 7), *np.linspace(0.1, 0.999, 9)]
    rows = np.stack([tails, np.linspace(-0.999, 0.999, 16), np.linspace(-5, 25, 16)], axis=1)
    kernel = (await device.compile(INTRINSICS))["special"]
    out = await evaluate(device, kernel, rows, "f8", len(SPECIAL))
    expected = [[model(*row) for model in SPECIAL.values()] for row in rows]
    np.testing.assert_allclose(out, expected, rtol=1e-12)


async def test_loads_and_stores_with_cache_hints(device, rng):
    data, letters = rng.random((4, 4), np.float32), np.array([1, 2, 3], "i1")
    kernel = (await device.compile(INTRINSICS))["hints"]
    _, out, _, swapped = await run(device, kernel, data, 0 * data, letters, 9 + letters, **ONE)
    np.testing.assert_array_equal(out, data)
    assert swapped.tolist() == [2, 1, 12]


def narrowed(values, digits):
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 2**digits), exponent - digits)


async def test_pairs_of_16_bit_floats(device, rng):
    module = await device.compile(NARROW)
    rows = (rng.uniform(0.5, 4, (32, 3, 2)) * rng.choice([-1, 1], (32, 3, 2))).astype("f4")
    for name, digits in [("half", 11), ("bfloat16", 8)]:
        args = rows, np.zeros((32, len(PAIRS) + 1, 2), "f4"), np.zeros(2, "f4")
        _, out, total = await run(device, module[f"{name}_pairs"], *args, grid=1, block=32)
        a, b, c = narrowed(rows.astype(float), digits).swapaxes(0, 1)
        exact = [model(a, b, c) for model in PAIRS.values()]
        exact.append(np.stack([a[:, 0] + b[:, 0], a[:, 0] * b[:, 1]], axis=1))
        np.testing.assert_array_equal(out, narrowed(np.stack(exact, axis=1), digits), name)
        assert total.tolist() == [32, -64]
