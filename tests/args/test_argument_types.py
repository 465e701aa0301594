"""Promise 1: bytes are never reinterpreted because their sizes happen to agree."""

from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import hsastream as hs
from tests.kit import ONE

SOURCE = r"""
#include <hip/hip_bf16.h>
enum Mode { Off, On = 7 };
struct Pair { int n; float scale; };
struct Nested { float first; float2 v; Pair pairs[2]; const int* p; Mode mode; char name[4]; };
struct Bits { int low : 4, high : 4; };
struct Either { int tag; union { int i; float f; }; };
struct Made { float x; __device__ Made(float y) : x(y) {} };
struct Incomplete;
__global__ void real(float* out, float x) { out[0] = x; out[1] = 0; }
__global__ void brain(float* out, __hip_bfloat16 x) { out[0] = __bfloat162float(x); out[1] = 0; }
__global__ void mode(float* out, Mode m) { out[0] = m; out[1] = 0; }
__global__ void vector(float* out, float2 v) { out[0] = v.x; out[1] = v.y; }
__global__ void vectors(float* out, const float4* v) { out[0] = v->x; out[1] = v->w; }
__global__ void pair(float* out, Pair p) { out[0] = p.n; out[1] = p.scale; }
__global__ void pairs(float* out, const Pair* p) { out[0] = p->n; out[1] = p->scale; }
__global__ void nested(float* out, Nested n) { out[0] = n.v.x; out[1] = n.pairs[1].scale; }
__global__ void opaque(float* out, Bits b, Either e, Made m, Incomplete*) {
    out[0] = b.high; out[1] = e.f + m.x;
}
__device__ float weights[4], *where;
// __device__ int weights;
namespace outer { namespace inner { __device__ int count = 5; } __constant__ float2 point; }
#define type int
"""
PAIR = np.dtype("i4,f4")


def record(value, dtype):
    return np.array(value, dtype)[()]


def nested(vector_offset):
    formats = ["f4", ("f4", 2), (PAIR, 2), "u8", "i4", "S4"]
    offsets = [0, vector_offset, 16, 32, 40, 44]
    dtype = np.dtype({"names": list("abcdef"), "formats": formats, "offsets": offsets})
    return record((1, (2, 3), [(4, 5), (6, 7)], 0, 7, b"abc"), dtype)


@pytest.fixture
async def module(device):
    return await device.compile(SOURCE, ["-DN=4", "-DT=float"])


async def test_what_is_valid_is_taken(device, module):
    cases = [
        *(("real", [half], [0.5, 0]) for half in (Fraction(1, 2), Decimal("0.5"))),
        *(("real", [kind(0.5)], [0.5, 0]) for kind in (np.longdouble, ml_dtypes.bfloat16)),
        ("brain", [ml_dtypes.float8_e5m2(1.5)], [1.5, 0]),
        ("brain", [-np.inf], [-np.inf, 0]),
        ("mode", [7], [7, 0]),
        *(("vector", [v], [0, 3]) for v in (3j, np.complex128(3j), record((0, 3), "f4,f4"))),
        ("vectors", [await device.upload(np.array([(1, 2, 3, 4)], "f4,f4,f4,f4"))], [1, 4]),
        ("pair", [record((3, 1.5), PAIR)], [3, 1.5]),
        ("pair", [record((3, 1.5), PAIR).view("V8")], [3, 1.5]),
        ("pairs", [await device.upload(np.array([(3, 1.5)], PAIR))], [3, 1.5]),
        ("nested", [nested(8)], [2, 7]),
        ("opaque", [np.int32(0x30), record((0, 1.5), PAIR), np.float32(2), None], [3, 3.5]),
    ]
    out = device.zeros(2, np.float32)
    async with device.open_stream() as stream:
        for name, args, expected in cases * 2:
            await stream.launch(module[name], out, *args, **ONE)
            assert list(await out.download()) == expected, (name, args)


async def test_a_size_that_agrees_is_not_enough(device, module):
    cases = [
        ("real", np.longdouble("1e400"), "out of range"),
        ("real", 3j, "expected a real number"),
        ("real", np.timedelta64(1, "s"), "expected a real number"),
        ("brain", 3.4e38, "out of range for bfloat16"),
        ("vector", np.float64(3), "a tuple of 2"),
        ("vector", 1e39j, "out of range"),
        ("vector", record((1, 2), "i4,i4"), "float32 at byte 0"),
        ("vectors", device.empty(1, np.complex128), "float32 at byte 0"),
        ("pair", np.float64(3), "int32 at byte 0"),
        ("pair", record((1, 2), "i4,i4"), "float32 at byte 4"),
        ("pair", record((1, 2), ">i4,>f4"), "byte order"),
        ("pairs", device.empty(1, "f4,f4"), "int32 at byte 0"),
        ("nested", nested(4), "float32 at byte 12"),
    ]
    out = device.zeros(2, np.float32)
    for name, value, message in cases * 2:
        with pytest.raises(hs.ArgumentError, match=message):
            module[name].bind(out, value, **ONE)


async def test_fill_checks_the_range_of_every_dtype(device):
    cases = [
        (ml_dtypes.bfloat16, 1.5, [3.4e38, 1e39, 1j, "1"]),
        (ml_dtypes.float8_e4m3fn, 448, [500, np.inf, np.float32(-1000)]),
        (ml_dtypes.float8_e5m2, np.inf, [1e5]),
        (ml_dtypes.float4_e2m1fn, 6, [8, np.nan]),
        (ml_dtypes.int4, -8, [8, 0.5]),
        ("f4", ml_dtypes.bfloat16(2), [np.complex64(1j), np.longdouble("1e400")]),
        ("c8", 1 + 2j, [1e39j]),
        ("u8", 2**64 - 1, [-1, np.int64(-1), 2.0**64]),
        ("?", True, [2]),
        ("U2", "ab", ["abc"]),
        ("i1,f4", 3, [300, 1.5, (1, 1e39), (1,)]),
        ([("v", "i1", 2), ("w", "f2")], ([1, 2], 3), [([1, 200], 3), ([1, 2, 3], 3)]),
    ]
    async with device.open_stream() as stream:
        for dtype, good, bad in cases:
            buffer = device.empty(2, dtype)
            await stream.fill(buffer, good)
            for value in bad:
                with pytest.raises(hs.ArgumentError, match="cannot fill"):
                    await stream.fill(buffer, value)
            assert (await buffer.download()).tobytes() == np.array(good, dtype).tobytes() * 2


async def test_variables_go_by_their_names_and_types(module):
    assert await module.variable("outer::inner::count", np.int32).download() == [5]
    assert module.variable("weights", np.float32).shape == (4,)
    assert module.variable("where", np.uint64).shape == (1,)
    assert module.variable("outer::point", np.complex64).shape == (1,)
    for name, dtype in [("weights", "i4"), ("outer::point", "f8"), ("where", "f4")]:
        with pytest.raises(hs.ArgumentError, match=f"{name} is declared as"):
            module.variable(name, dtype)
    with pytest.raises(hs.LoadError, match="no global variable"):
        module.variable("outer::count", np.int32)


HEADER = """
typedef float real;
enum Mode { Off, On };
struct Pair { int n; float scale; };
__device__ real grid[2][4];
__constant__ Pair pairs[2];
__device__ volatile Mode mode;
namespace deep { using Cell = int4; __device__ Cell cells[2]; }
#define DECLARE(name) __device__ NUMBER name;
DECLARE(made)
namespace ns { namespace in {
extern "C" { __device__ int bare; }
extern "C" __global__ void k(float* out) {
    static int calls;
    *out = grid[1][1] + pairs[1].n + mode + deep::cells[1].x + made + bare + ++calls;
}
} }
"""


async def test_the_compiler_tells_the_types_of_variables(device, tmp_path):
    (tmp_path / "globals.h").write_text(HEADER)
    module = await device.compile('#include "globals.h"', [f"-I{tmp_path}", "-DNUMBER=double"])
    for name, good, count, bad in [
        ("grid", "f4", 8, ["i4", "f8"]),
        ("pairs", PAIR, 2, ["f4,i4", "f8", "i4"]),
        ("mode", "u4", 1, ["f4", "i2"]),
        ("deep::cells", "i4", 8, ["f4", "c16"]),
        ("made", "f8", 1, ["i8"]),
    ]:
        assert module.variable(name, good).shape == (count,)
        assert module.variable(name, "V4").nbytes == count * np.dtype(good).itemsize
        for dtype in bad:
            with pytest.raises(hs.ArgumentError, match=f"{name} is declared as"):
                module.variable(name, dtype)


async def test_a_c_kernel_goes_by_its_bare_name_and_by_its_namespace(device):
    module = await device.compile(HEADER, ["-DNUMBER=double"])
    assert list(module) == ["k"]
    assert module["ns::in::k"] is module["k"]
    assert "ns::in::k" in module
    assert "other::k" not in module
    out = device.zeros(1, np.float32)
    async with device.open_stream() as stream:
        await stream.run(module["k"], out, **ONE)
    assert await out.download() == [1]


SCOPED = r"""
#define KERNEL extern "C" __global__ void
__global__ void twin(int* out, int) { *out = -1; }
namespace outer::inner {  // a stray }
struct Unrelated { int twin; };
extern "C" __global__ void twin(float* out, float value) { *out = value; }
extern "C" { __global__ void block(float* out, float value) { *out = value; } }
}
namespace other { KERNEL made(float* out, float value) { *out = value; } }
"""
GUESSED_WRONG = """
#ifdef WRAPPED
namespace absent {
#endif
extern "C" __global__ void plain(float* out, float value) { *out = value; }
#ifdef WRAPPED
}
#endif
"""


@pytest.mark.parametrize(
    ("text", "names"),
    [(SCOPED, ["twin", "block", "made"]), (GUESSED_WRONG, ["plain"])],
    ids=["scoped", "guessed wrong"],
)
async def test_a_c_kernel_in_a_namespace_is_checked(device, tmp_path, text, names):
    (path := tmp_path / "kernels.cu").write_text(text)
    module, out = await device.compile(path), device.zeros(1, np.float32)
    async with device.open_stream() as stream:
        for value, name in enumerate(names, 1):
            await stream.run(module[name], out, value, **ONE)
            assert await out.download() == [value]
            with pytest.raises(hs.ArgumentError, match="expected a float32 buffer"):
                await stream.launch(module[name], out.view(np.int32), value, **ONE)


async def test_a_missing_await_and_an_array_for_a_struct_are_explained(device):
    module = await device.compile("struct P { int n; float s; }; __global__ void k(int*, P) {}")
    with pytest.raises(hs.ArgumentError, match=r"array\[\(\)\]"):
        module["k"].bind(None, np.zeros((), PAIR), **ONE)
    with pytest.raises(hs.ArgumentError, match="`await` is missing"):
        module["k"].bind(upload := device.upload([1]), np.zeros((), PAIR)[()], **ONE)
    upload.close()
