"""Members that `alignas` has moved, complex numbers, and ctypes scalars."""

import ctypes

import numpy as np
import pytest

import hsastream as hs
from hsastream.compiler.probe import read_probe
from hsastream.native._launch import unwrap
from tests.amdgpu.test_variables import DRIVER, NvrtcCompiler, cubin
from tests.kit import ONE

STRUCTS = {
    "Kept": "{ double d; char a; char b; }",
    "Arrays": "{ const int* p; short s[3]; Kept k; volatile int* q; int2 v; int n, m; bool b; }",
    "Wide": "{ alignas(16) int n; int m; }",
    "Named": "{ char c; Either e; double* p; }",
    "Complex": "{ char c; thrust::complex<float> z; int n; char b; thrust::complex<float>* p; }",
    "Moved": "{ double d; char a; alignas(4) char b; }",
    "Pointing": "{ int* p; char a; __attribute__((aligned(2))) char b; int n; }",
    "Aliased": "{ double d; char a; Spaced b; }",
    "Nested": "{ int n; Moved inner; }",
    "Derived": ": Kept { char e; alignas(4) char f; }",
    "Anonymous": "{ double d; char a; union { char b; bool c; }; }",
    "Unnamed": "{ double d; char a; struct { char b; }; }",
    "Bits": "{ double d; char a; char b : 3; }",
}
LAST_OFFSETS = {"Kept": 9, "Arrays": 56, "Wide": 4, "Named": 8, "Complex": 24}
SOURCE = """
#include <thrust/complex.h>
#define KERNEL extern "C" __global__ void
union Either { int i; float f; };
typedef char Spaced __attribute__((aligned(4)));
"""
SOURCE += "".join(f"struct {n} {body}; KERNEL k{n}({n}*) {{}}\n" for n, body in STRUCTS.items())
SOURCE += """
namespace { struct Private { double d; char a, b; }; }
KERNEL secret(Private*) {}
KERNEL kept(Kept s, int* out) { *out = s.b; }
KERNEL moved(Moved s, int* out) { *out = s.b; }
KERNEL field(Complex s) { *s.p = s.z; }
KERNEL scale(thrust::complex<float>* x, thrust::complex<double> by) { *x *= by; }
KERNEL numbers(int* out, int i, float f, bool b, size_t p, int2 v) { *out = i + f + b + p + v.y; }
"""


@pytest.fixture
async def module(device):
    return await device.compile(SOURCE)


def check_offsets(members_of):
    for name, offset in LAST_OFFSETS.items():
        assert members_of(name)[-1][:1] == (offset,), name
        assert all(member.size for member in members_of(name)), name
    for name in ("Moved", "Pointing", "Aliased", "Nested", "Derived", "Anonymous", "Unnamed"):
        assert members_of(name)[-1].kind == "o", name


async def test_offsets_are_verified(module):
    signatures = {name: unwrap(module[f"k{name}"]) for name in STRUCTS}
    check_offsets(lambda name: signatures[name].parameters[0].ctype.members)


@pytest.mark.parametrize("size", ["", "0"])
async def test_a_struct_with_an_open_array_compiles(device, size):
    if device.backend == "cuda":
        pytest.skip("NVRTC takes no such array")
    source = f"""struct S {{ double d; char a, b; char rest[{size}]; }};
        extern "C" __global__ void k(S*, int) {{}}"""
    assert unwrap((await device.compile(source))["k"]).parameters[1].dtype == "int32"


def test_nvrtc_verifies_offsets():
    cubin("", 90)  # skips without NVRTC
    probes = NvrtcCompiler(90, DRIVER, bytes).compile(SOURCE, []).probes
    assert {f"k{name}" for name in STRUCTS} <= probes.keys()
    assert read_probe(probes["secret"])[0].members[-1].offset == 9
    check_offsets(lambda name: read_probe(probes[f"k{name}"])[0].members)
    assert [each.dtype for each in read_probe(probes["scale"])] == ["complex64", "complex128"]


async def test_a_moved_member_takes_a_dtype_and_no_tuple(device, module):
    out = device.zeros(1, np.int32)
    with pytest.raises(hs.ArgumentError, match="compiler has not told"):
        module["moved"].bind((1.0, 2, 3), out, **ONE)
    dtype = np.dtype({"names": ["b"], "formats": ["i1"], "offsets": [12], "itemsize": 16})
    async with device.open_stream() as stream:
        await stream.run(module["moved"], np.array([(3,)], dtype)[0], out, **ONE)
    assert await out.download() == [3]


async def test_complex_numbers(device, module):
    x, reals = device.zeros(1, np.complex64), device.zeros(2, np.float64)
    async with device.open_stream() as stream:
        await stream.run(module["field"], (0, 1 + 2j, 0, 0, x), **ONE)
        await stream.run(module["scale"], x, 1j, **ONE)
        await stream.run(module["scale"], x, np.complex128(2), **ONE)
    assert await x.download() == [-4 + 2j]
    for name, args in [("scale", (reals, 1j)), ("field", ((0, 1j, 0, 0, reals),))]:
        with pytest.raises(hs.ArgumentError, match="expected a complex64 buffer"):
            module[name].bind(*args, **ONE)


def scalars():
    lanes = 0, ctypes.c_short(16)
    return ctypes.c_int(2), ctypes.c_float(4), ctypes.c_bool(True), ctypes.c_void_p(8), lanes


async def test_ctypes_scalars(device, module):
    out, (first, *rest) = device.zeros(3, np.int32), scalars()
    graph = device.graph([module["numbers"].bind(out[1:], hs.placeholder("i"), *rest, **ONE)])
    async with device.open_stream() as stream:
        await stream.run(module["numbers"], out, first, *rest, **ONE)
        bound = graph.bind(i=first)
        first.value = 100
        await stream.run(bound)
        await stream.run(module["kept"], (1.0, first, ctypes.c_char(b"A")), out[2:], **ONE)
    assert list(await out.download()) == [31, 31, 65]
    for wrong in (ctypes.c_float(1), ctypes.c_uint(2**31), ctypes.c_char_p(b"text")):
        with pytest.raises(hs.ArgumentError, match="parameter 2"):
            module["numbers"].bind(out, wrong, *rest, **ONE)
    with pytest.raises(hs.ArgumentError, match="expected a Buffer"):
        module["numbers"].bind(ctypes.c_void_p(64), first, *rest, **ONE)


def test_a_direct_call_takes_ctypes_scalars():
    out = np.zeros(1, np.int32)
    hs.jit(SOURCE)["numbers"](out, *scalars(), **ONE)
    assert out[0] == 31
