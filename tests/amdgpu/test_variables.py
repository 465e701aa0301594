"""Which variables each kernel uses, as read from the output of the GPU compilers."""

import struct
from functools import partial

import lz4.block
import pytest
import zstandard

from hsastream.abi import usage
from hsastream.abi.references import Variable
from hsastream.amdgpu import code_object
from hsastream.amdgpu import variables as amdgpu
from hsastream.backends.cuda import fatbin
from hsastream.backends.cuda import variables as cuda
from hsastream.backends.cuda.compiler import NvrtcCompiler
from hsastream.backends.cuda.toolkit import find_toolkit
from hsastream.errors import CompileError
from tests import toolchain

DRIVER = 13000
SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define CALLEE __device__ __attribute__((noinline))
__device__ int direct, pointed, called, indirect, stored;
__device__ int *pointer = &pointed, *slot;
CALLEE void callee() { called++; }
CALLEE void target() { indirect++; }
__device__ void (*function)() = target;
KERNEL names() { direct = 1; }
KERNEL follows() { *pointer = 1; }
KERNEL calls() { callee(); }
KERNEL jumps() { function(); }
KERNEL is_given(void (**given)()) { (*given)(); }
KERNEL stores() { slot = &stored; }
KERNEL loads() { *slot = 1; }
KERNEL counts(int* out) { static int count; *out = count++; }
KERNEL plain(int* out) { *out = 1; }
"""
USED = {
    "names": {"direct"},
    "follows": {"pointer", "pointed"},
    "calls": {"called"},
    "jumps": {"function", "indirect"},
    "is_given": {"indirect"},
    "stores": {"slot", "stored"},
    "loads": {"slot", "stored"},
    "counts": {"_ZZ6countsE5count"},
    "plain": set(),
}
CONSTANTS = """
__constant__ int table[4];
__device__ int other;
extern "C" __global__ void indexes(int* out, int i) { *out = table[i]; }
extern "C" __global__ void generic(const int** in, int* out, int i) { *out = (i ? table : *in)[i]; }
extern "C" __global__ void maths(double* out) { *out = sin(*out); }
"""


def used(references, kernel):
    variables = (references.variables[node] for node in references.reached(kernel))
    return {variable.name: variable.writable for variable in variables}


def of_amdgpu(binary):
    return amdgpu.references(binary, code_object.parse(binary))


def check(references, exact):
    for kernel, expected in USED.items():
        found = set(used(references, kernel))
        assert found == expected if kernel in exact else found >= expected, kernel


@pytest.mark.parametrize("arch", ["gfx942", "gfx1030", "gfx1100", "gfx1200"])
def test_amdgpu_code(arch):
    check(of_amdgpu(toolchain.hiprtc(SOURCE, arch=arch)), set(USED) - {"jumps", "is_given"})


def test_amdgpu_code_with_no_report_uses_all_of_its_variables():
    references = of_amdgpu(toolchain.stripped(toolchain.hiprtc(SOURCE)))
    assert set(used(references, "plain")) >= {"direct", "called", "slot", ""}


def test_the_device_library_has_no_variables_that_count():
    source = """extern "C" __global__ void k(double** out) {
        **out = sin(**out); printf("%f", **out); *out = (double*)malloc(8); }"""
    assert of_amdgpu(toolchain.hiprtc(source)).variables == {}


def test_an_amdgpu_address_that_lies_outside_a_small_array():
    source = """__device__ int before; __device__ char small[3]; static __device__ char own[3];
        extern "C" __global__ void far(long i) { small[i + 70000] = 1; }
        extern "C" __global__ void local(long i) { own[i - 70000]++; }"""
    references = of_amdgpu(toolchain.hiprtc(source))
    assert used(references, "far") == {"small": True}
    assert used(references, "local") == {"_ZL3own": True}


def test_what_a_report_leaves_out_counts_as_used():
    variables = {0: Variable("a", 4, True), 4: Variable("b", 4, True), 8: Variable("c", 4, False)}
    binary = usage.attach(b"code", {"k": ["a"], "a": [], "b": []})
    references = usage.references(binary, variables, ["k", "other"])
    assert set(used(references, "k")) == {"a", "c"}
    assert set(used(references, "other")) == {"a", "b", "c"}


def test_an_amdgpu_address_that_lies_in_a_distant_variable():
    """Odd sizes keep the arrays from counting as pointers, which would tie them together."""
    offsets = [
        sign * 2049 * count - step for sign in (1, -1) for count in (1, 3) for step in (0, 9)
    ]
    source = "__device__ int scalar, a[2049], b[2049], c[2049], d[2049];"
    source += "__constant__ int fixed[2049], more[2049];"
    cases = [(array, offset) for array in ("a", "d", "more") for offset in offsets]
    for index, (array, offset) in enumerate(cases):
        body = f"*out = {array}[i + {offset}];"
        source += f'extern "C" __global__ void k{index}(long i, int* out) {{ {body} }}'
    references = of_amdgpu(toolchain.hiprtc(source))
    assert [
        case for at, case in enumerate(cases) if case[0] not in used(references, f"k{at}")
    ] == []


def test_an_amdgpu_constant_in_its_own_section_is_only_read():
    mark = f'__attribute__((section("{amdgpu.CONSTANT_SECTION}")))'
    references = of_amdgpu(toolchain.hiprtc(mark + CONSTANTS))
    assert used(references, "indexes") == used(references, "generic") == {"table": False}
    assert used(references, "maths") == {}


def test_the_state_of_openmp_is_not_listed():
    source = """void f(int *x, int n) {
        #pragma omp target teams distribute parallel for
        for (int i = 0; i < n; i++) x[i]++;
    }"""
    assert of_amdgpu(toolchain.openmp(source)).variables == {}


def cubin(source, capability, *options):
    try:
        if capability not in find_toolkit(DRIVER).capabilities:
            pytest.skip(f"this NVRTC has no sm_{capability}")
    except CompileError as error:
        pytest.skip(str(error))
    return NvrtcCompiler(capability, DRIVER, bytes).compile(source, options).code


@pytest.mark.parametrize("capability", [75, 80, 90, 100, 120])
def test_cubins(capability):
    (references,) = cuda.references(cubin(SOURCE, capability))
    check(references, USED)
    names = [f"v{index}" for index in range(8)]
    body = "".join(f"{name} = 1;" for name in names)
    many = f'__device__ int {", ".join(names)}; extern "C" __global__ void k() {{ {body} }}'
    (references,) = cuda.references(cubin(many, capability))
    assert set(used(references, "k")) == set(names)
    (references,) = cuda.references(cubin(CONSTANTS, capability))
    assert used(references, "indexes") == used(references, "generic") == {"table": False}
    assert used(references, "maths") == {}


@pytest.mark.parametrize("option", ["-G", "-rdc=true"])
def test_cubins_whose_functions_stand_apart(option):
    (references,) = cuda.references(cubin(SOURCE, 90, option))
    check(references, {"plain"})


def fatbin_entry(kind, capability, code, flags=0, compress=bytes):
    payload = compress(code)
    fields = kind, 64, len(payload) + 3, len(payload), capability, flags, len(code)
    return struct.pack("<H2xIQI8xI8xQ8xQ", *fields) + payload + bytes(3)


@pytest.mark.parametrize(
    "packing",
    [(), (0x2000, partial(lz4.block.compress, store_size=False)), (0x8000, zstandard.compress)],
    ids=["plain", "lz4", "zstd"],
)
def test_a_fatbin_gives_the_code_for_the_gpu(packing):
    entries = [(2, 90, cubin(SOURCE, 90)), (1, 75, b"older"), (1, 80, b"newer"), (1, 120, b"later")]
    body = b"".join(fatbin_entry(*entry, *packing) for entry in entries)
    whole = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body
    assert [code.rstrip(b"\0") for code in fatbin.code_for(whole, 100)] == [b"newer"]
    found = cuda.references(*fatbin.code_for(whole, 90))
    assert ["direct" in used(each, "names") for each in found] == [True]
