"""Source is CUDA, HIP, or means the same in both."""

import numpy as np
import pytest

import hsastream as hs
from tests.compiler.test_language import ONE, run

BY_MACROS = """__global__ void k(int* out) {
#ifdef __HIPCC__
    *out = 1;
#elif __CUDA_ARCH__ >= 600 && defined(__CUDACC__)
    *out = 2;
#endif
}"""
EITHER = """#if defined(__CUDACC__) || defined(__HIPCC__)
#define BOTH __host__ __device__
#endif
namespace { __device__ int calls; }
BOTH int seven() { return 7; }
__global__ void k(int* out) { *out = seven() + calls++; }"""


async def answer(device, source, options=(), **keywords):
    kernel = (await device.compile(source, options, **keywords))["k"]
    return (await run(device, kernel, np.zeros(1, np.int32), **ONE))[0][0]


@pytest.mark.parametrize(("language", "expected"), [("hip", 1), ("cuda", 2)])
async def test_the_language_settles_the_macros(device, language, expected):
    assert await answer(device, BY_MACROS, language=language) == expected


async def test_source_that_differs_is_refused_at_its_line(device, tmp_path):
    (tmp_path / "k.h").write_text("\n" + BY_MACROS)
    with pytest.raises(hs.CompileError, match=r"(?s)k.h:3: .*__HIPCC__.*Pass language="):
        await device.compile('#include "k.h"', [f"-I{tmp_path}"])


async def test_source_that_means_the_same_needs_nothing(device):
    assert await answer(device, EITHER) == 7


async def test_an_error_in_both_languages_is_given_as_it_is(device):
    with pytest.raises(hs.CompileError, match="nowhere") as caught:
        await device.compile(EITHER + "int x = nowhere;")
    assert "language=" not in str(caught.value)


async def test_a_cu_file_is_cuda_unless_it_says_otherwise(device, tmp_path):
    (path := tmp_path / "k.cu").write_text(BY_MACROS)
    assert await answer(device, path) == 2
    path.write_text("#include <hip/hip_runtime.h>\n" + BY_MACROS)
    with pytest.raises(hs.CompileError, match=r"k.cu:3: "):
        await device.compile(path)


@pytest.mark.parametrize("language", ["cuda", "hip"])
async def test_the_host_is_told_the_size_of_a_warp(device, language):
    source = "__global__ void k(int* out) { *out = warpSize; }"
    module = await device.compile(source, language=language)
    assert module.warp_size == (32 if language == "cuda" else device.limits.warp_size)
    assert await answer(device, source, language=language) == module.warp_size


def test_the_direct_call_takes_a_language():
    out = np.zeros(1, np.int32)
    hs.jit(BY_MACROS, language="cuda")["k"](out, **ONE)
    assert out[0] == 2
    with pytest.raises(hs.ArgumentError, match="language is"):
        hs.jit(BY_MACROS, language="opencl")
