"""LLVM libc's RPC, with a client of our own and with the library's."""

import functools
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.backends.hsa.agent import Allocator
from tests import toolchain, vgpu
from tests.backends.hsa.harness import python
from tests.backends.hsa.running import falls_asleep, on_gpu, run, side_by_side

PAGE, SLAB = 4096, 2 << 20


@functools.cache
def client(*options: str, release: int = 19) -> bytes:
    source = Path(__file__).with_name("libc_client.cpp").read_text()
    return toolchain.freestanding(source, *options, release=release)


LAYOUTS = {"llvm19": client, "llvm22": lambda: client("-DLATER", release=22)}


def said(tag: int, items: int = 128) -> list[str]:
    return [f"{tag} {'odd' if item % 2 else '(null)'} both {item}\n" for item in range(items)]


@on_gpu("gfx90a", **LAYOUTS)
async def test_output_and_memory(device, module):
    await side_by_side(device, module.kernel("say", signature="int"), said, grid=2, block=64)
    out = device.zeros(4, np.int64, "host")
    lines = await run(device, module.kernel("forms", signature="long*"), out)
    assert lines == ["!  -7 x 2.5\n", "line\n", "!oops", "stream"]
    assert np.asarray(out).tolist() == [11, 5, 4, 6]
    text = "".join(map(str, range(110)))
    letters = await device.upload(np.frombuffer(text.encode(), np.int8))
    lines = await run(device, module.kernel("write", signature="char*"), letters, block=64)
    assert lines == [text[: 3 * lane + 1] for lane in range(64)]
    await run(device, module.kernel("allocate", signature="long*"), out)
    assert np.asarray(out)[:2].tolist() == [42, 0]
    assert falls_asleep("hs-hsa-ports")


@on_gpu("gfx90a", **LAYOUTS)
async def test_failures_end_only_their_launch(device, module):
    leave, say = module.kernel("leave", signature="int, int"), module.kernel("say", signature="int")
    for opcode, fault in (1, r"exit\(-3\)"), (13, "abort"), (77, "opcode .*4d"), (11, "freed"):
        await run(device, leave, opcode, -3, fault=fault)
        assert await run(device, say, opcode) == said(opcode, 1)

    async def trap():
        assert await run(device, module["trap_in_a_request"], fault="trap") == ["before\n"]

    async with trio.open_nursery() as nursery:
        nursery.start_soon(trap)
        nursery.start_soon(side_by_side, device, say, lambda tag: said(tag, 1))
        nursery.start_soon(trap)


@on_gpu("gfx90a", queues=1, llvm22=LAYOUTS["llvm22"])
async def test_slabs_are_aligned_when_rocr_gives_only_pages(device, module):
    """The library's `free` rounds a pointer down to its slab, and knows a large block by that."""
    real_allocate, real_free, starts = Allocator.allocate, Allocator.free, {}

    def askew(self, size, memory):
        start = real_allocate(self, size + 2 * PAGE, memory)
        address = start + (PAGE if (start + PAGE) % SLAB else 2 * PAGE)
        starts[address] = start
        return address

    def free(self, address):
        real_free(self, starts.pop(address))

    out, kernel = device.zeros(1, np.int64, "host"), module.kernel("slab", signature="long*, long")
    await run(device, kernel, out, 8)  # so that the queue has made what it keeps
    with mock.patch.multiple(Allocator, allocate=askew, free=free):
        for size in SLAB, 3 * SLAB:
            await run(device, kernel, out, size)
            address = int(np.asarray(out)[0])
            assert address and address % SLAB == 0
    assert not starts


async def refuse_to_load():
    async with hs.open_device("hsa") as device:
        with pytest.raises(hs.LoadError, match=r"552 bytes, but .* 2088"):
            await device.load(sys.argv[1])


@pytest.mark.parametrize("layout", ["-ULATER", "-DLATER"])
def test_an_unknown_layout_is_refused_at_load(rocm, tmp_path, layout):
    (binary := tmp_path / "kernels.co").write_bytes(client(layout, "-DLOCKS=512"))
    program = f"import trio, {__name__} as tests; trio.run(tests.refuse_to_load)"
    python(program, binary, env=vgpu.environment(arch="gfx90a"))


@on_gpu("gfx90a", corpus=lambda: toolchain.corpus("libc_rpc.gfx90a.v5.co"))
async def test_the_librarys_own_client(device, module):
    hello = module.kernel("rpc_hello", signature="int, double")
    lines = await run(device, hello, -5, 1.25, grid=3, block=70)
    assert sorted(lines) == ["done\n"] * 210 + ["x=-5 y=1.250000 s=ok\n"] * 210
