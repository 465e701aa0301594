"""What source from other projects expects of a compiler. NVRTC needs no GPU for these."""

import pytest

from hsastream.amdgpu.target import Target
from hsastream.backends.cpu.compiler import HostCompiler
from hsastream.backends.cuda.compiler import DirectCompiler
from hsastream.backends.cuda.toolkit import find_toolkit
from hsastream.backends.hsa import vectors
from hsastream.backends.hsa.compiler import HiprtcCompiler
from hsastream.compiler.cache import compile_cached
from hsastream.compiler.probe import read_probe
from hsastream.compiler.source import read_file
from hsastream.errors import CompileError
from tests.conftest import require

KERNEL = 'extern "C" __global__ void k(int* out) {{ {} }}\n'
EMPTY = KERNEL.format("*out = 0;")


def hiprtc():
    require("hsa")
    return HiprtcCompiler(Target("gfx942"))


def nvrtc():
    try:
        find_toolkit(13000)
    except CompileError as error:
        pytest.skip(str(error))
    return DirectCompiler(90, 13000)


@pytest.fixture(scope="module", params=[HostCompiler, hiprtc, nvrtc])
def build(request):
    compiler = request.param()
    return lambda source, *options: compile_cached(compiler, source, options)


@pytest.mark.parametrize("opening", ["", "#include <algorithm>\n#include <initializer_list>\n"])
def test_lists_and_traits(build, opening):
    body = """
    static_assert(std::max({1, 7, 3}) == 7 && std::min({4, 2, 3}) == 2);
    static_assert(std::is_same_v<std::conditional_t<std::is_pointer<int>::value, int, char>, char>);
    for (int v : {1, 2}) *out += std::max({v, *out}, [](int a, int b) { return a > b; });
    """
    assert "k" in build(opening + KERNEL.format(body), "-DT=1").probes


def test_a_source_may_have_traits_of_its_own(build):
    assert "k" in build("namespace std { struct is_pointer {}; }\n" + EMPTY).probes


def test_a_librarys_own_header_comes_before_ours(build, tmp_path):
    names = ("cub/cub.cuh", "thrust/complex.h")
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"template <int N> constexpr int real{index} = N;")
    (tmp_path / "cuda_runtime.h").write_text("#error only ours suits every device")
    source = "".join(f"#include <{name}>\n" for name in (*names, "cuda_runtime.h"))
    source += "static_assert(real0<N> + real1<N> == 4);" + EMPTY
    assert "k" in build(source, f"-I{tmp_path}", "-DN=2").probes


def test_a_macro_that_the_source_changes_stays_changed(build):
    source = "#undef/**/A\n#undef B\n#define/**/B 5\n#include <cuda_fp16.h>\n"
    source += "#ifdef A\n#error\n#endif\nstatic_assert(B == 5 && T == 3);" + EMPTY
    assert "k" in build(source, "-DA=1", "-DB=2", "-DT=3").probes


@pytest.mark.parametrize("value", ["true", "false"])
def test_floating_point_options_take_either_value(build, value):
    options = [f"--ftz={value}", f"-prec-div={value}", "--prec-sqrt", value, f"--fmad={value}"]
    assert build(EMPTY, *options, "--use_fast_math").log == ""
    with pytest.raises(CompileError, match="-ftz is true or false"):
        build(EMPTY, "--ftz=1")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("#include <torch/extension.h>", "PyTorch's headers"),
        ('#include "c10/cuda/CUDAException.h"', "PyTorch's headers"),
        ("#include <absent.h>\nint main() {\n}", "looks like host code"),
        ("#include <iostream>\nint main() {\n}", "looks like host code"),
    ],
)
def test_host_code_is_explained(build, source, advice):
    with pytest.raises(CompileError, match=advice):
        build(source)


def test_the_log_has_the_sources_warnings_alone(build):
    headers = "#include <cuda_fp16.h>\n#include <thrust/complex.h>\n#include <cub/cub.cuh>\n"
    assert build(headers + EMPTY, "-DN=1").log == ""
    source = "[[deprecated]] __device__ int old() { return 1; }\n" + KERNEL.format("*out = old();")
    fresh, cached = build(source).log, build(source).log
    assert fresh == cached and fresh.count("warning") == 1
    assert fresh.startswith(("kernel.hip:2", "kernel.hip(2)")) and "deprecated" in fresh


def test_byte_order_marks_change_nothing(build, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "a.h").write_text("#error the wrong file")
    (tmp_path / "inner/a.h").write_text("#define VALUE 2", "utf-8-sig")
    (tmp_path / "inner/b.h").write_text('#include "a.h"', "utf-8-sig")
    for encoding in ("utf-8", "utf-8-sig"):
        text = '#include "inner/b.h"\nstatic_assert(VALUE == 2);' + EMPTY
        (path := tmp_path / f"{encoding}.cu").write_text(text, encoding)
        _, unit, options = read_file(path)
        assert "k" in build(unit, f"-I{tmp_path}", *options).probes


@pytest.mark.parametrize(
    "namesake", ["__global__ void k(float*) {}", "__device__ void k(float*) {}"]
)
def test_a_kernel_never_gets_the_types_of_a_namesake(build, namesake):
    plain = build(f"{namesake}\nnamespace n {{ {EMPTY} }}")
    assert read_probe(plain.probes["k"])[0].dtype == "int32"
    with pytest.raises(CompileError, match=r"cannot find the declaration of .* kernel k"):
        build(f"#define OPEN namespace n {{\n{namesake}\nOPEN {EMPTY} }}")


def test_a_kernel_may_share_its_name_with_a_function_that_returns_something(build):
    image = build("__device__ float k(float x) { return x; }\n" + KERNEL.format("*out = k(1.f);"))
    assert read_probe(image.probes["k"])[0].dtype == "int32"
    with pytest.raises(CompileError, match="a name that nothing else has"):
        build("template <class T> __device__ void k(T, T) {}\n" + EMPTY)


def test_operators_are_refused_if_hiprtcs_would_not_give_way(monkeypatch):
    monkeypatch.setattr(vectors, "amended_header", lambda _: None)
    compiler = hiprtc()
    with pytest.raises(CompileError, match="in place of a source's own"):
        compiler.compile("__device__ float2 operator*(float2 a, float b) { return a; }", [])
    assert "k" in compiler.compile(EMPTY, []).probes
