"""Files, headers and options mean the same to every backend's compiler."""

import numpy as np
import pytest

import hsastream as hs

KERNEL = 'extern "C" __global__ void k(int* out) {{ {} }}\n'


async def result(device, source, options=(), count=1):
    module = await device.compile(source, options)
    out = device.zeros(count, np.int32, memory="host")
    async with device.open_stream() as stream:
        await stream.run(module["k"], out, grid=1, block=1)
    return np.asarray(out).tolist()


async def test_a_file_keeps_its_bytes_and_its_neighbours(device, tmp_path):
    (home := tmp_path / "my kernels").mkdir()
    (other := tmp_path / "other").mkdir()
    (home / "x.h").write_text("#define BESIDE 1\n")
    (home / "math.h").write_text("#define NAMESAKE 2\n")
    (home / "angled.h").write_text("#define ANGLED 3\n")
    for name in ("x.h", "work.h", "hs_bf16.hpp"):
        (other / name).write_text("#error the wrong file\n")
    (home / "stdint.h").write_text("#error the wrong file\n")
    headers = ('"x.h"', '"math.h"', "<angled.h>", "<stdint.h>", "<cuda_bf16.h>")
    text = "".join(f"#include {name}\n" for name in headers) + "// café\n"
    text += KERNEL.format("out[0] = BESIDE; out[1] = NAMESAKE; out[2] = ANGLED;")
    (home / "k.cu").write_text(text, "latin-1")
    assert await result(device, home / "k.cu", [f"-I{other}"], 3) == [1, 2, 3]


async def test_an_edited_header_is_seen_through_a_long_option(device, tmp_path):
    source = "#include <value.h>\n" + KERNEL.format("*out = VALUE;")
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        assert await result(device, source, ["--include-directory", str(tmp_path)]) == [value]


async def test_macros_reach_the_source_and_not_the_built_in_headers(device, tmp_path):
    (forced := tmp_path / "forced.h").write_text("__device__ inline T twice(T x) { return 2 * x; }")
    source = "#include <algorithm>\n#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
    source += KERNEL.format("*out = std::max<T>(twice(tile_size), value) + F(type);")
    options = ["-DT=int", "-D", "tile_size=16", "--define-macro=value=3", "-Dtype=1", "-DF(x)=-x"]
    assert await result(device, source, [*options, "-include", str(forced)]) == [31]


@pytest.mark.parametrize(
    "options",
    [
        ["--use_fast_math", "-lineinfo", "--std", "c++20", "--expt-relaxed-constexpr"],
        ["-ffast-math", "-gline-tables-only", "-std=gnu++2a"],
    ],
)
async def test_options_in_either_spelling(device, options):
    assert await result(device, KERNEL.format("*out = __cplusplus / 100;"), options) == [2020]


async def test_plain_helpers_run_on_the_device(device):
    source = """
    constexpr int square(int x) { return x * x; }
    int next(int x) { return x + 1; }
    struct Pair { int a, b; int sum() const { return a + b; } };
    """ + KERNEL.format("*out = Pair{square(*out + 3), next(*out)}.sum();")
    assert await result(device, source, ["-std=c++11"]) == [10]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("int main() { int* p; cudaMalloc(&p, 4); }", "host code"),
        ("void start(int* p) { k<<<1, 1>>>(p); }", "host code"),
        ('__global__ void j(int* p) { asm("mov.u32 %0, %%laneid;" : "=r"(*p)); }', "Inline PTX"),
        ("__global__ void j(float* p, cudaTextureObject_t t) { *p = tex1D<float>(t, 0); }", "Tex"),
    ],
)
async def test_what_cannot_be_portable_is_explained(device, backend, tmp_path, line, advice):
    (path := tmp_path / "mine.cu").write_text(KERNEL.format("") + line)
    if backend == "cuda" and advice != "host code":
        assert len(list(await device.compile(path))) == 2
        return
    with pytest.raises(hs.CompileError, match=rf"(?s)mine\.cu[:(]2.*{advice}") as caught:
        await device.compile(path)
    assert "kernel.hip" not in str(caught.value)


@pytest.mark.parametrize("option", ["-I", "-D=3", "-DA=1\nB"])
async def test_a_malformed_option_is_named(device, option):
    with pytest.raises(hs.CompileError, match=r"needs a value|expected a macro"):
        await device.compile("", [option])
