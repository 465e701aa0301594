"""Templates, and the names that kernels go by."""

import numpy as np
import pytest

import hsastream as hs
from tests.kit import ONE

SOURCE = r"""
typedef float real;
#define FOUR 4
struct Empty {};
template <class V, unsigned N, int Extra = 0> __global__ void put(V* out) { *out = N + Extra; }
template __global__ void put<float, 1>(float*);
template <class V> __device__ V helper(V x) { return x; }
namespace ns {
template <bool B> static __global__ void flag(float* out) { *out = B ? 5 : 6; }
__global__ void inner(float* out) { *out = 7; }
namespace { __global__ void hidden(float* out) { *out = 8; } }
}
template <class... V> __global__ void pack(float* out, V... values) { *out = sizeof...(V); }
template <class V> struct Traits { typedef V* pointer; typedef void nothing; };
template <class V> __global__ void traits(typename Traits<V>::pointer out) { *out = 9; }
__global__ void twice(int*) {}
__global__ void twice(float*, Empty, void (*)(int), float (*)[4]) {}
template <class V> __global__ typename Traits<V>::nothing result(V* out) { *out = 10; }
struct float16 { unsigned short bits; };
template <class F> struct Holder { int unused[3]; };
__global__ void namesakes(float16, Holder<void (*)(int)>) {}
// The last line is a comment."""
INSTANCES = {
    "put<float, 1>": 1,
    "put<real, FOUR>": 4,
    "put<float, 2 + 2>": 4,
    "put<float, 2, (3 > 2)>": 3,
    "ns::flag<true>": 5,
    "result<float>": 10,
    "pack<>": 0,
    "traits<real>": 9,
}


async def test_kernels_go_by_the_text_that_instantiated_them(device):
    module, out = await device.compile(SOURCE, instances=list(INSTANCES)), device.zeros(1, "f4")
    async with device.open_stream() as stream:
        for name, expected in (INSTANCES | {"ns::inner": 7, "ns::hidden": 8}).items():
            assert name in module
            await stream.launch(module[name], out, **ONE)
            assert await out.download() == [expected], name
    assert module["put<real,FOUR>"] is module["put<float, 2 + 2>"]
    assert len({module[name] for name in module}) == len(list(module)) == 12
    assert "result<float>" in list(module)
    with pytest.raises(hs.ArgumentError, match="float32 buffer"):
        module["traits<real>"].bind(device.empty(1, np.int32), **ONE)
    with pytest.raises(hs.LoadError, match=r"instances=\['put<int, 1>'\]"):
        module["put<int, 1>"]


async def test_bad_instances_are_refused(device):
    for instances in ("put<int, 1>", [1], ["put"], None):
        with pytest.raises(hs.ArgumentError, match="such as"):
            await device.compile(SOURCE, instances=instances)
    with pytest.raises(hs.CompileError, match=r"(?s)instances.*absent"):
        await device.compile(SOURCE, instances=["absent<int>"])
    with pytest.raises(hs.CompileError, match="helper<int> is no kernel"):
        await device.compile(SOURCE, instances=["helper<int>"])
