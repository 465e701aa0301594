"""Buffered printf, from OpenCL and from HIP."""

import functools

import numpy as np
import pytest

from hsastream.amdgpu import code_object, hidden
from hsastream.backends.base import Rpc
from hsastream.native._launch import unwrap
from tests import toolchain
from tests.backends.hsa.running import on_gpu, run, side_by_side

OPENCL = r"""
kernel void say(int tag) { printf("%d: item %u\n", tag, (uint)get_global_id(0)); }
kernel void forms(int x) {
    printf("%v4hld %.1v3hlf %v2hhd\n", (int4)(x, 1, 2, 3), (float3)(x, .5f, 2), (char2)(x, 9));
    printf("%s\t%c %.2f %ld é\n", "text", 'A', x / 4.f, (long)x << 40);
}
kernel void strings(int x) {
    printf("%s %d|", "four", x);
    printf("%s %d|", "fourA", x - 65);
    printf("%s %d %s %d %s|", "hello", x, "eight ch", 0, "last");
    printf("%s%s %ld", "", "word", (long)x);
}
kernel void flood(int lines) {
    for (int i = 0; i < lines; i++) printf("%d %v16lx\n", i, (ulong16)(0));
}
kernel void last_words(int x) { printf("before %d\n", x); __builtin_trap(); }
kernel void quiet(global int *out) { out[get_global_id(0)] = 7; }
"""
HIP = r"""
#define KERNEL extern "C" __global__ void
KERNEL say(int tag) { printf("%d: item %u\n", tag, __builtin_amdgcn_workitem_id_x()); }
KERNEL forms(const char *format, const char *text) {
    printf("a:\\n %-4s|%s %.2f\n", "ab", text, .25);
    printf(format, 1l << 40);
}
#define ZEROS 0, 0, 0, 0, 0, 0, 0, 0
KERNEL flood(int lines) {
    for (int i = 0; i < lines; i++)
        printf("%d %d%d%d%d%d%d%d%d%d%d%d%d%d%d%d%d\n", i, ZEROS, ZEROS);
}
KERNEL last_words(int x) { printf("before %d\n", x); __builtin_trap(); }
KERNEL quiet(int *out) { out[__builtin_amdgcn_workitem_id_x()] = 7; }
"""


@functools.cache
def opencl(block: int) -> bytes:
    return toolchain.opencl(OPENCL, version=5 if block == 256 else 4, implicit_bytes=block)


@functools.cache
def hip(version: int) -> bytes:
    return toolchain.hip(HIP, version=version, buffered=True)


BLOCKS = {f"opencl-{block}": functools.partial(opencl, block) for block in (48, 56, 256)}
VERSIONS = {f"hip-v{version}": functools.partial(hip, version) for version in (4, 5)}


@pytest.mark.parametrize(("block", "slot"), [(48, 24), (56, 24), (256, 72)])
def test_the_blocks_are_the_ones_meant(block, slot):
    say = code_object.parse(opencl(block)).kernels["say"]
    assert say.kernarg_segment_size == 8 + block
    assert hidden.slot(say, "hidden_printf_buffer") == 8 + slot


@on_gpu("gfx90a", queues=1, **BLOCKS, **VERSIONS)
async def test_streams_of_one_queue_hear_their_own(device, module):
    say = module.kernel("say", signature="int")
    await side_by_side(device, say, lambda tag: [f"{tag}: item {i}\n" for i in range(70)], block=70)
    last_words = module.kernel("last_words", signature="int")
    assert await run(device, last_words, 5, fault="trap") == ["before 5\n"]
    assert await run(device, say, 1) == ["1: item 0\n"]
    out = device.zeros(2, np.int32, "host")
    assert await run(device, module.kernel("quiet", signature="int*"), out, block=2) == []
    assert np.asarray(out).tolist() == [7, 7]
    assert Rpc.CALLS not in unwrap(module["quiet"]).entry.rpc


@on_gpu("gfx90a", opencl=BLOCKS["opencl-256"])
async def test_opencls_vectors_and_escapes(device, module):
    lines = await run(device, module["forms"], np.int32(-2))
    assert lines == ["-2,1,2,3 -2.0,0.5,2.0 -2,9\n", f"text\tA -0.50 {-2 << 40} é\n"]
    lines = await run(device, module["strings"], np.int32(65))
    assert lines == ["four 65|", "fourA 0|", "hello 65 eight ch 0 last|", "word 65"]


@on_gpu("gfx90a", hip=VERSIONS["hip-v5"])
async def test_hips_strings_and_formats(device, module):
    texts = [await device.upload(np.frombuffer(x, np.int8)) for x in (b"%ld\n\0", b"given\0")]
    lines = await run(device, module.kernel("forms", signature="char*, char*"), *texts)
    assert lines == ["a:\\n ab  |given 0.25\n", f"{1 << 40}\n"]


@on_gpu("gfx90a", queues=1, opencl=BLOCKS["opencl-256"], hip=VERSIONS["hip-v5"])
async def test_an_overflow_delivers_what_fitted_and_fails(device, module):
    flood = module.kernel("flood", signature="int")
    lines = await run(device, flood, 17_000, fault="overflowed")
    assert 10_000 < len(lines) < 17_000
    assert [int(line.split()[0]) for line in lines] == list(range(len(lines)))
    assert await run(device, flood, 3) == lines[:3]


@on_gpu("gfx90a", corpus=lambda: toolchain.corpus("cl_printf.gfx90a.v4.co"))
async def test_a_prebuilt_opencl_kernel(device, module):
    lines = await run(
        device, module.kernel("report", signature="int, float, long"), -1, 1.5, 1 << 40
    )
    assert lines == [f"id 0: x=-1 f=1.500000 big={1 << 40}\n", "vec=-1,1,2,3 s=text\tc=A\n"]


@on_gpu(
    "gfx90a",
    **{
        kind: functools.partial(toolchain.corpus, f"hip_printf.{kind}.co")
        for kind in ("buffered.gfx90a.v5", "hostcall.gfx90a.v4", "hostcall.gfx90a.v5")
    },
)
async def test_prebuilt_hip_kernels_agree(device, module):
    lines = await run(device, module.kernel("say", signature="int, double"), -4, 0.25, block=2)
    assert sorted(lines) == [f"lane {lane}: x=-4 y=0.25 s=hi    |\n" for lane in range(2)]
