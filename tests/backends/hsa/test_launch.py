"""Hidden arguments, geometry, LDS, the stack, and where the arguments are put."""

import ctypes
import os
from functools import partial

import numpy as np
import pytest

import hsastream as hs
from hsastream.native._launch import unwrap
from tests import toolchain
from tests.backends.hsa.running import run, with_binaries

# Each kernel copies out its implicit block. `pad` leaves a gap before that.
COPY = """
define protected amdgpu_kernel void @block{size}(ptr addrspace(1) %out, i32 %pad) {attribute} {{
  %block = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
  %words = load volatile <{words} x i32>, ptr addrspace(4) %block, align 8
  store <{words} x i32> %words, ptr addrspace(1) %out, align 4
  ret void
}}
"""
NO_BLOCK = """
target triple = "amdgcn-amd-amdhsa"
declare ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
define protected amdgpu_kernel void @block0(ptr addrspace(1) %out, i32 %pad) {
  store i32 %pad, ptr addrspace(1) %out
  ret void
}
"""
SIZES = {4: (32, 48, 56), 5: (16, 64, 88, 256)}

OPENCL = """
kernel void ids(global ulong *out) {
    size_t x = get_global_id(0) - get_global_offset(0), y = get_global_id(1) - get_global_offset(1);
    vstore3((ulong3)(get_global_id(0), get_global_id(1), get_local_size(0)),
            y * get_global_size(0) + x, out);
}
kernel __attribute__((reqd_work_group_size(8, 2, 1)))
void mirror(global float *v, local char *marks, local float4 *wide, float2 line, global uint *at) {
    local volatile short own[3];
    size_t i = get_local_id(1) * 8 + get_local_id(0);
    own[i % 3] = 100, marks[i] = i, wide[i] = v[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    v[i] = wide[15 - i].w * line.x + line.y + marks[15 - i] + own[i % 3];
    at[0] = (uint)marks, at[1] = (uint)wide;
}
"""
HIP = """
#define KERNEL extern "C" __global__ void
#define ITEM __builtin_amdgcn_workitem_id_x()
extern __attribute__((shared)) int dynamic[];
KERNEL reverse(int *v, int last) {
    __attribute__((shared)) volatile int fixed[5];
    fixed[ITEM % 5] = 1000, dynamic[ITEM] = v[ITEM];
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
    __builtin_amdgcn_s_barrier();
    v[ITEM] = dynamic[last - ITEM] + fixed[ITEM % 5];
}
__device__ __attribute__((noinline)) int descend(int n) {
    volatile int frame[4] = {n};
    return n ? descend(n - 1) + frame[0] : 0;
}
KERNEL recurse(int *out, int n) {
    out[0] = descend(n);
    out[1] = ((const int *)__builtin_amdgcn_dispatch_ptr())[6];  // its private segment size
}
KERNEL __attribute__((amdgpu_flat_work_group_size(1, 96))) bounded(int *out) {
    out[__builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_x() + ITEM] = 1;
}
"""
WHERE = """
extern "C" [[clang::amdgpu_kernel, gnu::visibility("protected")]]
void where(long *out, long index, long last) {
    out[0] = (long)__builtin_amdgcn_kernarg_segment_ptr();
    out[index] = last;
}
"""


def blocks(version: int) -> bytes:
    attribute = '"amdgpu-implicitarg-num-bytes"="{}"'.format
    kernels = (COPY.format(size=n, words=n // 4, attribute=attribute(n)) for n in SIZES[version])
    return toolchain.llvm_ir(NO_BLOCK + "".join(kernels), version=version)


def slab(device) -> np.ndarray:
    pool = unwrap(device).engine.queues
    return np.frombuffer((ctypes.c_char * pool.slab_bytes).from_address(pool.slab), np.uint8)


async def implicit_block(device, kernel, size: int, grid) -> bytes:
    """Also checks that the launch wrote its declared segment, and no other byte of the slab."""
    out = device.zeros(256, np.uint8, "host")
    slab(device)[:] = 0xA5
    await run(device, kernel, out, np.int32(7), grid=grid, block=(2, 3, 1))
    written = np.flatnonzero(slab(device) != 0xA5)
    declared = 16 + size if size else 12
    assert kernel.info.kernarg_segment_size == written[-1] - written[0] + 1 == declared
    return (await out.download()).tobytes()[: size or 4]


@with_binaries(v4=partial(blocks, 4), v5=partial(blocks, 5))
async def test_implicit_blocks_of_every_size(v4, v5):
    grid, offsets = hs.exactly((4, 9, 5), offset=(11, 12, 13)), np.uint64([11, 12, 13]).tobytes()
    geometry = np.uint32([2, 3, 5]).tobytes() + np.uint16([2, 3, 1]).tobytes()
    async with hs.open_device("hsa") as device:
        old, new = await device.load(v4), await device.load(v5)
        for module in (old, new):
            assert await implicit_block(device, module["block0"], 0, 1) == np.int32(7).tobytes()
        for size in SIZES[4]:
            block = await implicit_block(device, old[f"block{size}"], size, grid)
            assert block[:24] == offsets and not any(block[32:])  # the enqueue slots among them
        assert await implicit_block(device, new["block16"], 16, (2, 3, 5)) == geometry[:16]
        with pytest.raises(hs.GeometryError, match="no global offset"):
            await implicit_block(device, new["block16"], 16, grid)
        for size in SIZES[5][1:]:
            kernel = new[f"block{size}"]
            block = await implicit_block(device, kernel, size, grid)
            assert block[:66] == (geometry.ljust(40, b"\0") + offsets + b"\3\0")[:size]
        listed = {arg.value_kind for arg in kernel.info.args}
        assert {"hidden_default_queue", "hidden_completion_action"} <= listed
        assert not any(block[104:120])


async def check_ids(device, module, width: int) -> None:
    out = device.zeros((2, width, 3), np.uint64)
    await run(device, module["ids"], out, grid=hs.exactly((width, 2), offset=(50, 7)), block=4)
    sizes = [min(4, width - x // 4 * 4) for x in range(width)]
    expected = [[[50 + x, 7 + y, sizes[x]] for x in range(width)] for y in range(2)]
    assert (await out.download()).tolist() == expected


async def check_locals(device, mirror) -> None:
    values, at = await device.upload(np.arange(16, dtype=np.float32)), device.zeros(2, np.uint32)
    await run(device, mirror, values, 17, 256, (2, 0.5), at, block=None)
    assert (await values.download()).tolist() == [3 * (15 - i) + 100.5 for i in range(16)]
    assert (await at.download()).tolist() == [mirror.info.group_segment_fixed_size, 32]
    with pytest.raises(hs.ArgumentError, match="expected a float32 buffer"):
        mirror.bind(at, 17, 256, (2, 0.5), at, grid=1)
    with pytest.raises(hs.GeometryError, match=r"requires block=\(8, 2, 1\)"):
        mirror.bind(values, 17, 256, (2, 0.5), at, grid=1, block=16)
    with pytest.raises(hs.GeometryError, match="shared memory"):
        mirror.bind(values, 17, 1 << 16, (2, 0.5), at, grid=1)


async def check_opencl_1(device, binary: bytes) -> None:
    module = await device.load(binary)
    await check_ids(device, module, 8)
    await check_locals(device, module["mirror"])
    with pytest.raises(hs.GeometryError, match="no partial group"):
        await check_ids(device, module, 10)


@with_binaries(
    **{f"old{v}": partial(toolchain.opencl, OPENCL, version=v) for v in (4, 5)},
    **{f"new{v}": partial(toolchain.opencl, OPENCL, version=v, standard="2.0") for v in (4, 5)},
)
async def test_opencl(old4, old5, new4, new5):
    async with hs.open_device("hsa") as device:
        for binary in (old4, old5):
            await check_opencl_1(device, binary)
        for binary in (new4, new5):
            await check_ids(device, await device.load(binary), 10)


@with_binaries(binary=partial(toolchain.opencl_v3, OPENCL))
async def test_code_object_version_3(binary):
    assert binary[8] == 1
    async with hs.open_device("hsa") as device:
        await check_opencl_1(device, binary)


async def check_hip(device, module, version: int) -> None:
    values = await device.upload(np.arange(100, dtype=np.int32))
    await run(device, module["reverse"], values, np.int32(99), block=100, shared=400)
    assert (await values.download()).tolist() == list(range(1099, 999, -1))
    await run(device, module["recurse"], values, np.int32(12))
    fixed = module["recurse"].info.private_segment_fixed_size
    assert (await values.download())[:2].tolist() == [78, 1024 if version == 5 else fixed]
    for refusal, grid, block in [
        ("no partial group", hs.exactly(100), 64),
        ("no global offset", hs.exactly(64, offset=1), 64),
        ("at most 96", 1, 97),
    ]:
        with pytest.raises(hs.GeometryError, match=refusal):
            module["bounded"].bind(values, grid=grid, block=block)
    with pytest.raises(hs.LoadError, match=r"3 parameters \(16 bytes\).* takes 2 \(12 bytes"):
        module.kernel("reverse", signature="int*, int, int")
    with pytest.raises(hs.LoadError, match="of 8 bytes, but the binary gives it 4"):
        module.kernel("reverse", signature="int*, double")


@with_binaries(**{f"v{v}": partial(toolchain.hip, HIP, version=v) for v in (4, 5)})
async def test_hip(v4, v5):
    async with hs.open_device("hsa") as device:
        await check_hip(device, await device.load(v4), 4)
        await check_hip(device, await device.load(v5), 5)


async def on_device(binary: bytes, forced: str | None) -> bool:
    """Whether arguments are outside the slab. Either way they must arrive, also once it wraps."""
    os.environ.pop("HIP_FORCE_DEV_KERNARG", None)
    os.environ.update({} if forced is None else {"HIP_FORCE_DEV_KERNARG": forced})
    async with hs.open_device("hsa") as device:
        where = (await device.load(binary)).kernel("where", signature="long*, long, long")
        out = device.empty(4200, np.int64)
        async with device.open_stream() as stream:
            await stream.fill(out, -1)
            for index in range(1, 4199):
                await stream.launch(where, out, index, 3 * index, grid=1, block=1)
        address, *rest = (await out.download()).tolist()
        assert rest == [*range(3, 3 * 4199, 3), -1] and address % 128 == 0
        return not 0 <= address - slab(device).ctypes.data < len(slab(device))


@with_binaries("gfx942", binary=partial(toolchain.freestanding, WHERE, "-mcpu=gfx942"))
async def test_kernargs_are_in_device_memory_on_gfx942(binary):
    assert [await on_device(binary, forced) for forced in (None, "0")] == [True, False]


@with_binaries("gfx90a", binary=partial(toolchain.freestanding, WHERE))
async def test_kernargs_are_in_device_memory_on_gfx90a_only_if_forced(binary):
    assert [await on_device(binary, forced) for forced in (None, "1")] == [False, True]


@with_binaries(
    "gfx942", small_bar=True, binary=partial(toolchain.freestanding, WHERE, "-mcpu=gfx942")
)
async def test_kernargs_stay_on_the_host_with_a_small_bar(binary):
    assert not await on_device(binary, "1")
