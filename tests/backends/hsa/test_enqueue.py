"""OpenCL kernels that enqueue kernels."""

import itertools
import time
from functools import cache, partial
from pathlib import Path

import anyio
import numpy as np
import pytest
from structlog.testing import capture_logs

import hsastream as hs
from hsastream.backends.hsa.protocols.enqueue import SLOTS
from hsastream.native._launch import unwrap
from tests import loops, toolchain
from tests.backends.hsa.harness import Gpu
from tests.backends.hsa.running import on_gpu, run, with_binaries
from tests.rings import launch_image

ONE = {"grid": 1, "block": 1}
CLK_ENQUEUE_FAILURE = -101
PRINTS = """
#define LATER(block) enqueue_kernel(get_default_queue(), 0, ndrange_1D(1), block)
kernel void speak(int trap) {
    LATER(^{
        printf("child\\n");
        LATER(^{ printf("grandchild %d\\n", trap); if (trap) __builtin_trap(); });
    });
}
"""
INNOCENT = """
kernel void parent(global int *out) {
    enqueue_kernel(get_default_queue(), 0, ndrange_1D(1), ^{ *out = 1; });
}
kernel void listing(global ulong *out) {
    constant ulong *words = (constant ulong *)__builtin_amdgcn_implicitarg_ptr();
    out[0] = words[13], out[1] = words[14];
}
"""
build = cache(partial(toolchain.opencl, standard="2.0"))


def kernels(version: int = 5) -> bytes:
    return build(Path(__file__).with_name("enqueue.cl").read_text(), version=version)


both_versions = on_gpu("gfx90a", v4=partial(kernels, 4), v5=kernels)


class Gate:
    def __init__(self, device) -> None:
        self.buffer = device.zeros(2, np.int32, memory="host")
        self._words = np.asarray(self.buffer)

    async def reached(self) -> None:
        while not self._words[1]:
            await anyio.sleep(0.001)

    def open(self) -> None:
        self._words[0] = 1


async def result(device, kernel, count: int, *args, dtype=np.int32, **geometry) -> list:
    out = device.zeros(count, dtype)
    await run(device, kernel, out, *args, **geometry)
    return (await out.download()).tolist()


async def check_sort(device, module, seed: int = 0, count: int = 300) -> None:
    values = np.random.default_rng(seed).integers(-999, 999, count, dtype=np.int32)
    buffer = await device.upload(values)
    await run(device, module["quicksort"], buffer, count)
    np.testing.assert_array_equal(await buffer.download(), np.sort(values))


async def check_range(device, module, offset: tuple, items: tuple, group: tuple) -> None:
    unused = 3 - len(items)
    shape = offset + (0,) * unused, items + (1,) * unused, group + (1,) * unused
    axes = [
        [(first + i, min(size, count - i // size * size)) for i in range(count)]
        for first, count, size in zip(*shape, strict=True)
    ]
    rows = [
        (x[0], y[0], z[0], x[1], y[1], z[1], len(items))
        for z, y, x in itertools.product(*reversed(axes))
    ]
    args = await device.upload(np.uint64(shape)), len(items)
    found = await result(device, module["ranges"], 7 * len(rows) + 1, *args)
    assert found == [*itertools.chain(*rows), 0]


@both_versions
async def test_blocks(device, module):
    assert not [name for name in module if "block_invoke" in name]
    await check_sort(device, module, count=3000)
    found = await result(device, module["captures"], 6, -3, 5 << 40, 2.0**20, dtype=np.int64)
    assert found == [-3, 5 << 40, 1 << 20, -2, (5 << 40) + 1, -1]
    expected = [7 - i + 100 * ((i + 1) % 8) for i in range(8)]
    assert await result(device, module["locals"], 8) == expected
    await check_range(device, module, (9,), (10,), (4,))
    await check_range(device, module, (9, 20), (5, 7), (2, 3))
    await check_range(device, module, (1, 2, 3), (5, 4, 3), (2, 2, 2))
    await check_range(device, module, (0,), (0,), (1,))
    for flag in range(3):
        assert (await result(device, module["flags"], 9, flag, grid=2, block=4))[8] == 101
    assert await result(device, module["chain"], 1, SLOTS + 9) == [SLOTS + 10]
    for _ in range(2):  # the first leaves the queue as it found it
        found = await result(device, module["fan"], 3, grid=SLOTS // 64 + 1, block=64)
        assert found == [SLOTS, CLK_ENQUEUE_FAILURE, 64]


async def profile(device, module) -> None:
    gate, early, late = Gate(device), device.zeros(2, np.uint64), device.zeros(2, np.uint64)
    async with device.open_stream(timing=True) as stream:
        before = time.monotonic()
        future = await stream.launch(module["profiled"], early, late, gate.buffer, **ONE)
        await gate.reached()
        reached = time.monotonic()
        await anyio.sleep(0.05)
        held = time.monotonic() - reached
        gate.open()
        await future
        whole = time.monotonic() - before
    own, with_descendants = times = (await early.download()).tolist()
    assert (await late.download()).tolist() == times
    # The margins are for the two clocks, which drift.
    assert 0 < own < with_descendants - 0.9e9 * held
    assert with_descendants / 1e9 < future.duration < 1.1 * whole


@both_versions
async def test_events(device, module):
    assert await result(device, module["events"], 1, 0) == [1234]
    assert await result(device, module["events"], 1, -1) == [1]
    assert await result(device, module["bare_marker"], 1) == [123]
    assert await result(device, module["no_block"], 2) == [1, 5]
    await run(device, module["never_set"], fault="never_set .* wait for an event that nothing")
    await profile(device, module)
    await run(device, module["misplaced_capture"], 64, fault="0x40, which is not the GPU's memory")
    shape = await device.upload(np.uint64([[0, 0, 0], [4, 1, 1], [0, 1, 1]]))
    await run(device, module["ranges"], None, shape, 1, fault=r"with groups of \(0, 1, 1\)")
    assert await result(device, module["events"], 1, 0) == [1234]


async def check_order(device, module) -> None:
    gate, out, copy = Gate(device), device.zeros(1, np.int32), device.zeros(1, np.int32)
    async with device.open_stream() as stream, device.open_stream() as other:
        parent = await stream.launch(module["gated"], out, gate.buffer, **ONE)
        same = await stream.launch(module["twice"], out, **ONE)
        elsewhere = await other.launch(device.bind_copy(copy, out))
        await gate.reached()
        await check_sort(device, module)
        assert not (parent.done() or same.done() or elsewhere.done())
        async with loops.cancel_scope() as scope:
            scope.cancel()
            await parent
        assert scope.cancelled_caught
        gate.open()
    assert (await copy.download()).tolist() == [14]


@loops.each
@both_versions
async def test_descendants_count_as_the_parent(device, module):
    await check_order(device, module)
    async with device.open_stream() as stream:
        out = device.zeros(1, np.int32)
        steps = module["chain"].bind(out, 2, **ONE), module["twice"].bind(out, **ONE)
        graph = device.graph(steps * 2)
        await stream.launch(graph)
        await stream.launch(graph)
    assert (await out.download()).tolist() == [90]


@on_gpu("gfx90a", queues=1, v4=partial(kernels, 4), v5=kernels)
async def test_a_childs_trap_spares_the_streams_that_share_its_queue(device, module):
    trap = partial(run, device, module["trap"], fault="kernel trap on .* a trap")
    async with anyio.create_task_group() as nursery:
        for seed in range(3):
            nursery.start_soon(check_sort, device, module, seed)
            nursery.start_soon(trap)


@on_gpu("gfx90a", **{f"v{v}": partial(build, PRINTS, version=v) for v in (4, 5)})
async def test_printf(device, module):
    assert await run(device, module["speak"], 1, fault="speak") == ["child\n", "grandchild 1\n"]
    lines = []
    async with device.open_stream(on_print=lambda message: lines.append(message.text)) as stream:
        await stream.run(module["speak"], 0, **ONE)
        assert lines == ["child\n", "grandchild 0\n"]


@with_binaries(binary=kernels, innocent=partial(build, INNOCENT))
async def test_hidden_arguments(binary, innocent):
    async with hs.open_device("hsa", queues=1) as device:
        module = await device.load(binary)
        hostcall, heap, _, queue = await result(device, module["own_hidden"], 4, dtype=np.uint64)
        found = await result(device, module["childs_hidden"], 4, dtype=np.uint64)
        assert found == [hostcall, heap, 48, queue] and all(found)
        assert not unwrap(module["twice"]).entry.rpc

        listing = (await device.load(innocent))["listing"]
        assert "hidden_default_queue" in {arg.value_kind for arg in listing.info.args}
        assert all(await result(device, listing, 2, dtype=np.uint64))


TOTAL = """
__attribute__((visibility("protected"))) global int total;
kernel void add(int n) {
    enqueue_kernel(get_default_queue(), CLK_ENQUEUE_FLAGS_NO_WAIT, ndrange_1D(1), ^{ total += n; });
}"""


@on_gpu("gfx90a", v5=partial(build, TOTAL))
async def test_a_childs_variables_are_its_parents(device, module):
    async with device.open_stream() as stream:
        for n in range(1, 5):
            await stream.launch(module["add"], n, **ONE)
        assert (await module.variable("total", np.int32).download()).item() == 10


@with_binaries(binary=kernels)
async def test_checking(binary):
    async with hs.open_device("hsa", check=True) as device:
        module = await device.load(binary)
        await check_sort(device, module)
        short = device.zeros(7, np.int32)
        await run(device, module["locals"], short, fault="kernel locals .* out-of-bounds write")


@loops.each
@with_binaries(binary=kernels)
async def test_closing(binary):
    async with hs.open_device("hsa") as device:
        module, out = await device.load(binary), device.zeros(1, np.int32, memory="host")
        count = np.asarray(out)
        async with loops.cancel_scope() as scope:
            async with device.open_stream() as stream:
                await stream.launch(module["chain"], out, 99, **ONE)
                scope.cancel()
    assert count[0] == 100

    with capture_logs() as logs:
        async with loops.cancel_scope() as scope, hs.open_device("hsa", grace=0.05) as device:
            async with device.open_stream() as stream:
                module, out = await device.load(binary), device.zeros(1, np.int32, memory="host")
                count = np.asarray(out)
                await stream.launch(module["chain"], out, 2**31 - 1, **ONE)
                while count[0] < 3:
                    await anyio.sleep(0.001)
                scope.cancel()
    assert "kernel_stuck" in [log["event"] for log in logs]


@with_binaries(binary=partial(build, INNOCENT))
async def test_an_unknown_layout_is_refused(binary):
    changed = binary.replace(b".device_enqueue_symbol", b".device_enqueue_handle")
    async with hs.open_device("hsa") as device:
        with pytest.raises(
            hs.LoadError, match="layout that hsastream does not know: no kernel has"
        ):
            await device.load(changed)


@with_binaries(**{"v5.co": kernels})
async def test_a_parent_holds_back_all_that_follows_it_in_the_ring(**_):
    def launch_parent(name: str, position: int, *values) -> None:
        link = ring.consumer.connect(gpu.entries[name], position)
        assert ring.submit(launch_image(gpu.entries[name], values, link=link)) == position

    def serve_until(condition) -> None:
        gpu.sleep_until(lambda: ring.consumer.take() or condition())

    with Gpu() as gpu:
        ring, out = gpu.ring(), gpu.host(1)
        launch_parent("chain", 1, out, 2)
        ring.launch("twice", out)
        launch_parent("trap", 3)
        launch_parent("chain", 4, out, 4)
        ring.wake_at(ring.launch("twice", out))
        serve_until(ring.halted)
        assert (ring.completed(), out[0]) == (2, 6)
        ring.cancel(3)
        ring.consumer.restart()
        serve_until(lambda: ring.completed() == 5)
        assert out[0] == 22
        ring.wait(ring.launch("twice", out))
        assert out[0] == 44
