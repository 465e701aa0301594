"""NVRTC needs no GPU, so these run wherever it is installed."""

import pytest

from hsastream.backends.cuda import binary, marks, repeat, sanitizer
from hsastream.backends.cuda.backend import own_ptx
from hsastream.backends.cuda.compiler import DirectCompiler, NvrtcCompiler
from hsastream.backends.cuda.toolkit import find_toolkit
from hsastream.compiler import rtc
from hsastream.compiler.probe import read_probe
from hsastream.compiler.source import read_file
from hsastream.errors import CompileError, LoadError

DRIVER = 13000
KERNELS = """
__device__ __noinline__ int helper(int x) { return x + 1; }
extern "C" __global__ void plain(float a, const float* x, int* y) { *y = helper(a * *x); }
extern "C" __global__ void bare() {}
template <class T> __global__ void typed(T* x) { *x = 1; }
template __global__ void typed<double>(double*);
"""
NAMES = {"plain", "bare", "_Z5typedIdEvPT_"}


@pytest.fixture(scope="module")
def toolkit():
    try:
        return find_toolkit(DRIVER)
    except CompileError as error:
        pytest.skip(str(error))


@pytest.fixture
def compiler(toolkit):
    return NvrtcCompiler(90, DRIVER, bytes)


@pytest.mark.parametrize("which", [min, max])
def test_every_kernel_is_found_and_probed(toolkit, which):
    image = NvrtcCompiler(which(toolkit.capabilities), DRIVER, bytes).compile(KERNELS, ["-O3"])
    assert binary.identify(image.code) == "cubin"
    assert set(image.probes) == NAMES
    assert len(read_probe(image.probes["plain"])) == 3


def test_the_direct_call_learns_which_kernels_print_or_call(toolkit, compiler):
    source = """#include <hsastream/rpc.h>
    __device__ __noinline__ void say() { printf("x"); }
    extern "C" __global__ void prints() { say(); }
    extern "C" __global__ void asserts(int x) { assert(x); }
    extern "C" __global__ void calls() { hs_call(1); }"""
    direct = DirectCompiler(90, DRIVER)
    image = direct.compile(source, [])
    assert binary.identify(image.code) == "cubin"
    assert b"hs_vprintf" not in image.code
    notes = {name: value for name, value in image.probes.items() if "$" in name}
    assert notes == {"hs_rpc$prints": "1", "hs_rpc$calls": "2"}
    assert direct.identity != compiler.identity


def test_the_probe_tells_what_a_structs_pointers_point_at(compiler):
    source = """#include <cuda_fp16.h>
    struct Job { const float* in[2]; const float4* v; __half* h; void* any; int n; Job* next; };
    extern "C" __global__ void work(Job) {}"""
    (ctype,) = read_probe(compiler.compile(source, []).probes["work"])
    assert [member.offset for member in ctype.members] == list(range(0, 56, 8))
    targets = [member.target for member in ctype.members]
    assert [each and (each.dtype, each.size, each.const) for each in targets] == [
        ("float32", 4, True),
        ("float32", 4, True),
        ("float32", 16, True),
        ("float16", 2, False),
        (None, None, False),
        None,
        (None, 56, False),
    ]
    assert [member.offset for member in targets[-1].members] == list(range(0, 56, 8))


def test_a_gpu_newer_than_nvrtc_gets_ptx(toolkit):
    image = NvrtcCompiler(990, DRIVER, bytes).compile(KERNELS, [])
    assert binary.identify(image.code) == "ptx"
    assert set(image.probes) == NAMES


def test_a_gpu_older_than_nvrtc_is_refused(toolkit):
    with pytest.raises(CompileError, match="this GPU is sm_20"):
        NvrtcCompiler(20, DRIVER, bytes).compile(KERNELS, [])


def test_an_error_has_the_users_line(compiler):
    with pytest.raises(CompileError, match=r"kernel.hip\(2\).*missing"):
        compiler.compile("__global__ void k() {\n missing(); }", [])


def test_options_that_make_no_machine_code_are_refused(compiler):
    with pytest.raises(CompileError, match="real architecture"):
        compiler.compile(KERNELS, ["-arch=compute_90"])


def test_hip_source_and_c_headers(compiler):
    source = """
    #include <hip/hip_runtime.h>
    #include <cuda_runtime.h>
    #include <cassert>
    #include <cfloat>
    #include <cmath>
    #include <cstdint>
    #include <cstdio>
    extern "C" __global__ void k(std::uint64_t* out, float* x, std::size_t n) {
        assert(n < INT32_MAX && out != NULL);
        *out = __ballot(*x > FLT_MIN) + __any(n) + __all(n);
        *x = __shfl(*x, 0) + __shfl_up(*x, 1) + __shfl_down(*x, 1, 16) + __shfl_xor(*x, 1);
        printf("%f", std::sqrt(*x) + INFINITY);
    }"""
    assert set(compiler.compile(source, []).probes) == {"k"}


@pytest.mark.parametrize(
    ("header", "needs", "statement"),
    [
        ("hip/hip_fp16.h", "cuda_fp16.h", "*x = __half2float(__float2half(*x))"),
        ("cuda_bf16.h", "cuda_bf16.h", "*x = __bfloat162float(__float2bfloat16(*x))"),
        ("limits", "cuda/std/limits", "*x = std::numeric_limits<float>::max()"),
        ("type_traits", "cuda/std/type_traits", "*x = std::is_same_v<int, int32_t>"),
        ("cuda/atomic", "cuda/atomic", "cuda::atomic_ref<float>(*x) += 1"),
        ("cooperative_groups.h", "cuda/atomic", "cooperative_groups::this_thread_block().sync()"),
    ],
)
def test_toolkit_headers(compiler, toolkit, header, needs, statement):
    if not any((folder / needs).exists() for folder in toolkit.includes):
        pytest.skip(f"no CUDA toolkit here has {needs}")
    source = f'#include <{header}>\nextern "C" __global__ void k(float* x) {{ {statement}; }}'
    assert "k" in compiler.compile(source, []).probes


def test_a_cut_cubin_never_reaches_the_driver(compiler):
    code = compiler.compile(KERNELS, []).code
    code = code[: code.rindex(b'{"')]  # without the usage that follows it
    for size in (*range(0, len(code), 257), len(code) - 1):
        with pytest.raises(LoadError):
            binary.identify(code[:size])


@pytest.mark.parametrize(
    ("code", "given"),
    [
        (b"\x7fELF\2\1\1" + bytes(11) + b"\xe0\0\1" + bytes(43), "AMDGPU code object"),
        (b"__CLANG_OFFLOAD_BUNDLE__" + bytes(8), "AMDGPU"),
        (b"\x50\xed\x55\xba\1\0\x10\0\xff" + bytes(7), "fatbin cut to 16 of its 271"),
        (b"__global__ void k() {}", "start with b'__global'"),
    ],
)
def test_other_files_are_named(code, given):
    with pytest.raises(LoadError, match=given):
        binary.identify(code)


def test_ptx_may_have_a_bom_and_crlf():
    code = b"\xef\xbb\xbf" + own_ptx().replace("\n", "\r\n").encode()
    assert set(binary.kernel_names(code)) == {*repeat.NAMES, *marks.NAMES}


@pytest.mark.parametrize(
    ("declaration", "body", "shares"),
    [
        ("", "__shared__ volatile float s[9]; s[threadIdx.x] = sinf(*x); *x = s[1];", False),
        ("__device__ float g;", "g = *x;", True),
        ("__device__ float g = 3;", "g += *x;", True),
        ("__constant__ float* g;", "*g = *x;", True),
        ("", "static float g; *x = g++;", True),
    ],
)
def test_variables_are_found(compiler, declaration, body, shares):
    source = f'{declaration} extern "C" __global__ void k(float* x) {{ {body} }}'
    assert binary.has_variables(compiler.compile(source, []).code) == shares


def test_headers_may_start_with_a_byte_order_mark(compiler, tmp_path):
    (inner := tmp_path / "mes données").mkdir()
    (inner / "côté.h").write_text('#pragma once\n#include "b.h"\n#include "c.h"', "utf-8-sig")
    (inner / "b.h").write_text("#define NAME found")
    (inner / "c.h").write_text("#define TYPE int", "utf-8-sig", newline="\r\n")
    source = '#include "mes données/côté.h"\nextern "C" __global__ void NAME(TYPE x) {}'
    assert set(compiler.compile(source, [f"-I{tmp_path}"]).probes) == {"found"}


def test_a_marked_header_never_stands_in_for_its_namesake(compiler, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "a.h").write_text("#define VALUE 1")
    (tmp_path / "inner/a.h").write_text("#define VALUE 2", "utf-8-sig")
    (tmp_path / "inner/b.h").write_text('#include "a.h"\ntypedef int inner[VALUE];', "utf-8-sig")
    source = '#include "inner/b.h"\n#undef VALUE\n#include "a.h"\n'
    source += 'static_assert(VALUE == 1 && sizeof(inner) == 8); extern "C" __global__ void k() {}'
    assert "k" in compiler.compile(source, [f"-I{tmp_path}"]).probes
    with pytest.raises(CompileError, match=r"inner/a.h\(1\)"):
        compiler.compile('#define NAME "inner/a.h"\n#include NAME', [f"-I{tmp_path}"])


def test_macros_and_plain_helpers_need_no_care(compiler):
    source = """
    #ifndef T
    #define T int
    #endif
    #undef N
    #define N 8
    #include <algorithm>
    #include <cuda_fp16.h>
    static_assert(N == 8 && sizeof(T) == 2 && __cplusplus > 202000L);
    constexpr T twice(T x) { return 2 * x; }
    extern "C" __global__ void k(T* x) { *x = std::max(twice(*x), *x); }"""
    options = ["-DT=short", "-DN=4", "-ffast-math", "-gline-tables-only", "-std=gnu++2a"]
    assert set(compiler.compile(source, options).probes) == {"k"}


def test_a_header_beside_the_source_comes_before_ours(compiler, tmp_path):
    (tmp_path / "math.h").write_text("#define NAME found")
    (path := tmp_path / "k.cu").write_bytes(
        b'#include "math.h" // \xe9\nextern "C" __global__ void NAME() {}'
    )
    _, unit, options = read_file(path)
    assert set(compiler.compile(unit, options).probes) == {"found"}


def test_the_cache_tells_gpus_and_drivers_apart(compiler):
    others = [NvrtcCompiler(80, DRIVER, bytes), NvrtcCompiler(90, DRIVER + 10, bytes)]
    assert len({each.identity for each in (compiler, *others)}) == 3


def test_a_cubin_tells_what_the_driver_would_refuse_to(compiler):
    source = """
    struct Large { char bytes[5000]; };
    __device__ int counter;
    extern "C" __global__ void none() { counter++; }
    extern "C" __global__ void three(int*, char, double) {}
    extern "C" __global__ void large(Large, int) {}
    """
    outline = sanitizer.outline(compiler.compile(source, []).code)
    assert outline.parameter_counts.items() >= {"none": 0, "three": 3, "large": 2}.items()
    assert "counter" in outline.symbols and "missing" not in outline.symbols


@pytest.mark.parametrize(
    ("opening", "most"),
    [
        ("#include <cooperative_groups.h>\n#include <cooperative_groups/reduce.h>", 2),
        (
            "#define OPEN namespace n {\n"
            + "".join(f'OPEN extern "C" {{ __device__ int v{i}; }} }}\n' for i in range(64)),
            20,
        ),
    ],
    ids=["library", "unnameable"],
)
def test_many_variables_take_few_compiles(compiler, monkeypatch, opening, most):
    runs, run = [], rtc.RtcCompiler._run
    monkeypatch.setattr(rtc.RtcCompiler, "_run", lambda *a, **k: runs.append(0) or run(*a, **k))
    image = compiler.compile(opening + '\nextern "C" __global__ void k(int*) {}', [])
    assert "k" in image.probes and len(runs) <= most


def test_c_names_in_a_namespace_have_their_own_types(compiler):
    source = """__global__ void twin(int*) {}
        namespace n { extern "C" { __device__ double v; __global__ void twin(float*) { v++; } } }"""
    probes = compiler.compile(source, []).probes
    assert [read_probe(probes[name])[0].dtype for name in ("twin", "v")] == ["float32", "float64"]
