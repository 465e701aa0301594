"""Our declarations of the driver API against cuda.h. They are compiled, so no GPU is needed."""

import re
import subprocess
from pathlib import Path

import pytest
from cffi import FFI

from hsastream.abi import tiling
from hsastream.backends.cuda import backend, driver, engine, modes, program, streams, toolkit
from hsastream.native import _cuda

NATIVE = Path(_cuda.__file__).parent / "cuda"
# CUDA 12 and 13 mean different symbols by these names. We call one that both have.
REDEFINED = {"cuEventElapsedTime", "cuGraphAddDependencies_v2"}
# Compares how two functions are called. To the ABI, a pointer is an integer of its size.
PRELUDE = """
#include <cuda.h>
#include <cstddef>
#include <cstdint>
#include <type_traits>
template <class T> struct Word { using type = char[sizeof(T)][1 + std::is_floating_point_v<T>]; };
template <class Ours, class Theirs> constexpr bool alike() {
    using A = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    using B = std::remove_cv_t<std::remove_pointer_t<Theirs>>;
    if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs> && std::is_scalar_v<A> &&
                  std::is_scalar_v<B>)
        if (sizeof(A) != sizeof(B)) return false;
    return std::is_same_v<typename Word<Ours>::type, typename Word<Theirs>::type>;
}
template <class... Ours, class... Theirs>
constexpr bool same_call(int (*)(Ours...), CUresult (*)(Theirs...)) {
    return (alike<Ours, Theirs>() && ...);
}
#define SPELLING(name) #name
#define SYMBOL(name) SPELLING(name)
constexpr bool same_text(const char *a, const char *b) {
    return *a == *b && (!*a || same_text(a + 1, b + 1));
}
"""
CONSTANTS = {
    "CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP": driver.HOST_MAPPED,
    "CU_STREAM_CAPTURE_MODE_RELAXED": driver._CAPTURE_MODE_RELAXED,
    "CU_STREAM_NON_BLOCKING": streams._STREAM_NON_BLOCKING,
    "CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING": backend._EVENT_BLOCKING_UNTIMED,
    "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION": modes._CLUSTER_DIMENSION,
    "CU_TENSOR_MAP_L2_PROMOTION_L2_128B": modes._L2_PROMOTION_128_BYTES,
    **{
        f"CU_TENSOR_MAP_DATA_TYPE_{name.upper()}": code
        for name, code in (tiling._FLOATS | tiling._SIGNED).items()
    },
    **{
        f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}": code
        for size, code in tiling._BY_SIZE.items()
        if size < 8
    },
    "CU_STREAM_LEGACY": engine._LEGACY_STREAM,
    "CU_MEM_ALLOCATION_TYPE_PINNED": streams._ALLOCATION_PINNED,
    "CU_MEM_LOCATION_TYPE_DEVICE": driver.LOCATION_DEVICE,
    "CU_LIMIT_STACK_SIZE": program._LIMIT_STACK_SIZE,
    "CU_JIT_ERROR_LOG_BUFFER": program._JIT_ERROR_LOG_BUFFER,
    "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES": program._JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    "CU_JIT_INPUT_PTX": program._JIT_INPUT_PTX,
    **{f"CUDA_ERROR_{each.name}": each for each in driver.Status},
    **{f"CU_DEVICE_ATTRIBUTE_{each.name}": each for each in driver.Attribute},
    **{f"CU_FUNC_ATTRIBUTE_{each.name}": each for each in program._Property},
    **{
        f"CU_DEVICE_ATTRIBUTE_MAX_{what}_DIM_{axis}": driver.Attribute[f"MAX_{what}_DIM_X"] + index
        for what in ("BLOCK", "GRID")
        for index, axis in enumerate("XYZ")
    },
}
# For each of their structs: ours, and their fields in the order of ours.
STRUCTS = {
    "CUmemPoolProps": (
        "CUmemPoolProps",
        "allocType handleTypes location.type location.id win32SecurityAttributes",
    ),
    "CUDA_KERNEL_NODE_PARAMS_v2": (
        "hs_cuda_node",
        "func gridDimX blockDimX sharedMemBytes kernelParams extra kern ctx",
    ),
}


@pytest.fixture(scope="module")
def include():
    """In a toolkit or a wheel. CUDA 12's wheel keeps the header beside NVRTC's folder."""
    for root in toolkit._roots():
        for home in (root, root.parent / "cuda_runtime"):
            if (home / "include/cuda.h").exists():
                return home / "include"
    pytest.skip("no cuda.h: pip install nvidia-cuda-runtime")


def compile_with(include, text, *options):
    command = ["c++", "-std=c++17", "-isystem", include, f"-I{NATIVE}", *options, "-xc++", "-"]
    return subprocess.run(command, input=PRELUDE + text, capture_output=True, text=True, timeout=60)


def signature_check(name, parameters):
    return f'static_assert(same_call((int (*)({parameters}))nullptr, &{name}), "{name}");\n'


def test_every_function_has_its_signature_and_its_current_symbol(include):
    functions = list(driver._PARAMETERS.items())
    functions += re.findall(r"int \(\*(cu\w+)\)\((.*?)\);", (NATIVE / "api.h").read_text(), re.S)
    assert len(functions) > 60
    text = '#include "api.h"\n'
    for name, parameters in functions:
        text += signature_check(name, parameters)
        if name not in REDEFINED:
            plain = name.removesuffix("_v2")
            text += f'static_assert(same_text(SYMBOL({plain}), "{name}"), "{name}");\n'
    result = compile_with(include, text, "-fsyntax-only")
    assert result.returncode == 0, result.stderr


def test_every_function_has_the_type_that_cdef_would_give(monkeypatch):
    (declared := FFI()).cdef(driver._STRUCTS)
    monkeypatch.setattr(driver, "LIBRARY", "libc.so.6")
    monkeypatch.setattr(driver._Library, "address", lambda self, name: 1)
    library = driver._Library()
    assert len(driver._PARAMETERS) == driver._FUNCTIONS.count(";")
    for name, parameters in driver._PARAMETERS.items():
        spelled = declared.typeof(f"int (*)({parameters})").cname
        assert _cuda.ffi.typeof(getattr(library, name)).cname == re.sub(r"CU\w+", "void", spelled)


@pytest.mark.parametrize("wrong", ["int *, int", "size_t *, size_t", "size_t *", "size_t *, float"])
def test_a_wrong_signature_is_noticed(include, wrong):
    text = signature_check("cuDeviceTotalMem_v2", wrong)
    assert compile_with(include, text, "-fsyntax-only").returncode != 0


def test_constants_and_layouts(include, tmp_path):
    expected = {expression: int(value) for expression, value in CONSTANTS.items()}
    for name in re.findall(r"\bHS_([A-Z]\w+)", (NATIVE / "driver.h").read_text()):
        prefix = "CUDA" if name.startswith("ERROR") else "CU"
        expected[f"HS_{name} == (decltype(HS_{name})){prefix}_{name}"] = 1
    for theirs, (ours, fields) in STRUCTS.items():
        ffi = driver.structs() if ours == theirs else _cuda.ffi
        expected |= {f"sizeof({theirs})": ffi.sizeof(ours), f"alignof({theirs})": ffi.alignof(ours)}
        for name, (_, field) in zip(fields.split(), ffi.typeof(ours).fields, strict=True):
            expected[f"offsetof({theirs}, {name})"] = field.offset
    prints = "".join(f'printf("%ld ", (long)({expression}));\n' for expression in expected)
    text = f'#include <cstdio>\n#include "driver.h"\nint main() {{ {prints} }}'
    result = compile_with(include, text, "-o", tmp_path / "values")
    assert result.returncode == 0, result.stderr
    values = map(int, subprocess.check_output(tmp_path / "values").split())
    assert dict(zip(expected, values, strict=True)) == expected
