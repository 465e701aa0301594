"""Promise 8, and memory: what waiting and launching cost the process."""

import gc
import os
import time

import anyio
import numpy as np
import pytest

from tests import loops
from tests.kit import ONE, SOURCE, run_script, until


@pytest.fixture
def small_heap():
    """Collecting what earlier tests left in the process would be put down to us."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@loops.each
async def test_waiting_and_idling_use_no_cpu(kit, small_heap):
    async def share_of_a_core(wait):
        before = time.process_time()
        async with loops.cancel_scope(1):
            await wait()
        return time.process_time() - before

    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        await gate.reached()
        waiting = await share_of_a_core(gate.future.wait)
        gate.open()
    assert waiting < 0.05 or kit.device.backend == "cpu"  # there the kernel itself runs on a core
    assert await share_of_a_core(anyio.sleep_forever) < 0.05


async def test_the_loop_keeps_running_through_slow_operations(kit, small_heap):
    """Judged by the loop's own CPU time and turns, which a busy machine does not change."""
    device, longest, turns, start = kit.device, 0.0, 0, time.thread_time()

    async def ticker():
        nonlocal longest, turns
        while True:
            before = time.thread_time()
            await anyio.sleep(0.001)
            longest, turns = max(longest, time.thread_time() - before), turns + 1

    async def ticks_during(operation):
        before = turns
        result = await operation
        assert turns > before
        return result

    array = np.broadcast_to(np.arange(1 << 10, dtype=np.int32), (1 << 18, 1 << 10))  # 1 GiB
    async with device.open_stream() as stream, anyio.create_task_group() as group:
        group.start_soon(ticker)
        module = await ticks_during(device.compile(f"{SOURCE}// {os.urandom(8).hex()}"))
        buffer = await ticks_during(device.upload(array))
        gate = await kit.hold(stream)
        assert np.array_equal((await ticks_during(buffer.download()))[::999], array[::999])
        del module, buffer
        freed = turns
        await until(lambda: turns > freed + 30)
        gate.open()
        group.cancel_scope.cancel()
    # In a virtual machine, the first touch of a page can cost 40 times its copy. That slows all the
    # turns, where a copy that did not yield would put most of the time in one.
    assert longest < max(0.1, (time.thread_time() - start) / 6)


def test_a_million_launches_do_not_grow_the_process(backend, retiring_environment):
    script = """
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    async def main():
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            x, y = (kit.device.zeros(4, np.float32) for _ in range(2))

            async def measure(count):
                for i in range(count):
                    await stream.launch(kit["saxpy"], 2.0, x, y, i % 4, grid=1, block=4)
                await stream.wait_idle()
                return resident(), kit.device.statistics()

            (before, warm), (after, end) = await measure(10_000), await measure(1_000_000)
            assert after - before < 10_000_000, after - before
            assert end == warm

    trio.run(main)
    """
    run_script(backend, script, env=retiring_environment)


async def test_finished_launches_give_their_slab_blocks_back(kit):
    out = await kit.ints()
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        for _ in range(100):
            await stream.launch(kit["tally"], out, 0, **ONE)
        assert kit.device.statistics().slab_used_bytes >= 100 * 12
        gate.open()
    assert kit.device.statistics().slab_used_bytes == 0
