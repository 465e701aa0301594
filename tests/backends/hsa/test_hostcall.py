"""Hostcall: HIP's printf and assert, Triton's print, memory for malloc, and `hs_call`."""

import functools
import re

import numpy as np
import trio

from hsastream.backends.base import Rpc
from hsastream.native._launch import unwrap
from tests import toolchain
from tests.backends.hsa.running import falls_asleep, on_gpu, run, side_by_side

SOURCE = r"""
#include <hsastream/rpc.h>
#define KERNEL extern "C" __global__ void
KERNEL say(int tag) { printf("%d:%u %.1f %-4s|\n", tag, blockIdx.x * 64 + threadIdx.x, .5, "ab"); }
KERNEL count(int *out) {
    const char *text = "long enough to need a second packet, since one holds 56 bytes";
    *out = printf("%s%d%d%d%d%d%d%d%d\n", text, 1, 2, 3, 4, 5, 6, 7, 8);
}
KERNEL check(int value) { assert(value > 0); }
KERNEL hold(volatile int *gate) {
    printf("waiting\n");
    while (!*gate) __builtin_amdgcn_s_sleep(1);
}
KERNEL ask(long long *out) {
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    out[item] = hs_call(7, item, -item);
}
KERNEL trap_while_asking(volatile int *gate) {
    if (threadIdx.x < 64) hs_call(7);
    while (!*gate) __builtin_amdgcn_s_sleep(1);
    __builtin_trap();
}
KERNEL service(int number, long long *words) {
    words[0] = __ockl_hostcall_preview(number, words[0], words[1], 0, 0, 0, 0, 0, 0)[0];
}
KERNEL touch(long long *words) { words[1] = *(volatile long long *)words[0] = 42; }
KERNEL quiet(int *out) { *out = 1; }
"""
PLAIN = r'extern "C" __global__ void say(int x) { printf("x=%d %s\n", x, "ok"); }'
TRITON = """
import triton, triton.language as tl

@triton.jit
def show(values):
    tl.device_print("value", tl.load(values + tl.arange(0, 64)))
"""


@functools.cache
def built(version: int = 5) -> bytes:
    return toolchain.hiprtc(SOURCE, f"-mcode-object-version={version}")


VERSIONS = {"v4": lambda: built(4), "v5": built}


def said(tag: int) -> list[str]:
    return [f"{tag}:{item} 0.5 ab  |\n" for item in range(128)]


@on_gpu("gfx942", **VERSIONS)
async def test_printf_and_assert(device, module):
    await side_by_side(device, module.kernel("say", signature="int"), said, grid=2, block=64)
    out = device.zeros(1, np.int32, "host")
    (line,) = await run(device, module["count"], out)
    assert line.endswith("56 bytes12345678\n") and np.asarray(out)[0] == len(line)
    for _ in range(3):
        (line,) = await run(device, module.kernel("check", signature="int"), 0, fault="value > 0")
        assert line.startswith("!kernel.hip:")
        await side_by_side(device, module.kernel("say", signature="int"), lambda tag: said(tag)[:1])
    assert unwrap(module["quiet"]).entry.rpc is Rpc.NONE


@on_gpu("gfx942", v5=built)
async def test_the_watcher_sleeps_through_a_long_kernel(device, module):
    gate, heard = device.zeros(1, np.int32, "host"), trio.Event()
    flag = np.asarray(gate)
    async with device.open_stream(on_print=lambda _: heard.set()) as stream:
        await stream.launch(module["hold"], gate, grid=1, block=1)
        await heard.wait()
        asleep = falls_asleep("hs-hsa-watcher")
        flag[0] = 1
    assert asleep


@on_gpu("gfx942", **VERSIONS)
async def test_calls_are_answered_late_and_out_of_order(device, module):
    turns = [trio.Event() for _ in range(129)]
    turns[128].set()

    async def last_first(item, negated):
        await turns[item + 1].wait()
        turns[item].set()
        return 3 * negated

    out = device.zeros(128, np.int64, "host")
    await run(device, module["ask"], out, block=128, handlers={7: last_first})
    assert np.asarray(out).tolist() == [-3 * item for item in range(128)]


@on_gpu("gfx942", queues=1, v5=built)
async def test_a_trap_with_packets_out_leaves_the_queue_whole(device, module):
    gate = device.zeros(1, np.int32, "host")
    flag = np.asarray(gate)

    async def never():
        flag[0] = 1
        await trio.sleep_forever()

    for _ in range(3):
        flag[0] = 0
        kernel = module["trap_while_asking"]
        await run(device, kernel, gate, block=128, handlers={7: never}, fault="trap")
        assert sorted(
            await run(device, module.kernel("say", signature="int"), 1, grid=2, block=64)
        ) == sorted(said(1))


@on_gpu("gfx942", v5=built)
async def test_memory_is_served_and_other_services_are_refused(device, module):
    buffer = device.zeros(2, np.int64, "host")
    words = np.asarray(buffer)

    async def request(service, address, size, fault=None):
        async with device.open_stream() as stream:  # a refused request spoils the buffer
            await stream.copy(buffer, np.int64([address, size]))
        await run(device, module["service"], np.int32(service), buffer, fault=fault)
        return int(words[0])

    slab = await request(3, 0, 2 << 20)
    assert slab and slab % (2 << 20) == 0
    await run(device, module["touch"], buffer)
    assert words.tolist() == [slab, 42]
    await request(3, slab, 0)
    await request(3, slab, 0, fault="already freed")
    assert await request(3, 0, 1 << 60) == 0
    await request(1, 0x1234, 0, fault="host function")
    await request(99, 0, 0, fault="service 99")


@on_gpu("gfx90a", v4=lambda: toolchain.hip(PLAIN, version=4), v5=lambda: toolchain.hip(PLAIN))
async def test_printf_from_clang(device, module):
    assert await run(device, module.kernel("say", signature="int"), -3) == ["x=-3 ok\n"]
    assert unwrap(module["say"]).entry.rpc is Rpc.PRINTS


@on_gpu("gfx942", triton=lambda: toolchain.triton(TRITON, "show", {"values": "*i32"}))
async def test_tritons_device_print(device, module):
    values = await device.upload(np.arange(100, 164, dtype=np.int32))
    scratch = [None for arg in module["show"].info.args[1:] if not arg.hidden]
    lines = await run(device, module["show"], values, *scratch, block=64)
    found = (re.fullmatch(r"pid \(0, 0, 0\) idx \( ?(\d+)\) value: (\d+)\n", x) for x in lines)
    assert sorted((int(x[1]), int(x[2])) for x in found) == [(i, 100 + i) for i in range(64)]
