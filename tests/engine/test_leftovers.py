"""Promises 2 and 9: a device that closed under running work is released when that has ended."""

import pytest

from tests.kit import run_script

# In a process of its own, as another test's open device would hold a `cuda` device's modules back.
SCRIPT = """
    import os, threading, time
    from hsastream.engine import leftovers
    from hsastream.native._launch import unwrap
    from tests.kit import thread_names, until

    async def hold_with_kernel(kit, stream, x):
        gate = await kit.hold(stream)
        kit._gates.clear()
        await gate.reached()
        return gate.open

    async def hold_with_call(kit, stream, x):
        reached, go = threading.Event(), threading.Event()
        await stream.launch(kit.device.external(lambda _: reached.set() or go.wait(), writes=[x]))
        await until(reached.is_set)
        return go.set

    async def close_stuck(hold):
        with trio.CancelScope() as scope:
            async with open_kit(None, grace=0.05) as kit, kit.device.open_stream() as stream:
                x = kit.device.empty(8 << 20, np.uint8)
                await stream.fill(x, 1)
                let_go, backend = await hold(kit, stream, x), unwrap(kit.device).engine.backend
                freed, free = [], backend.free
                backend.free = lambda *block: freed.append(block[1:]) or free(*block)
                scope.cancel()
        return let_go, freed, backend.info.backend

    def looked():
        return len(looks) > 1

    looks, sleep = [], time.sleep
    leftovers.time = type("Clock", (), {"sleep": lambda seconds: looks.append(sleep(seconds))})

    async def main():
        let_go, freed, name = await close_stuck(HOLD)
        if name != "cuda" and HOLD is hold_with_kernel:  # these devices stop their kernels
            await until(lambda: not leftovers._kept)
        else:
            await until(looked)
            assert not freed
        if BESIDE:
            async with hs.open_device():
                let_go()
                await until(lambda: (8 << 20, "device") in freed)
                assert name != "cuda" or {memory for _, memory in freed} == {"device"}
        let_go()
        await until(lambda: not leftovers._kept)
        assert (8 << 20, "device") in freed and "kernarg" in {memory for _, memory in freed}
        await until(lambda: not {"hsastream-cpu", "hsastream-cuda"} & set(thread_names()))
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            await kit.store(stream, x := await kit.ints(), 5)
            assert await x.download() == [5]

    trio.run(main)
"""


def close_stuck(backend, hold, *, beside=False):
    script = SCRIPT.replace("HOLD", hold).replace("BESIDE", str(beside))
    return run_script(backend, script).stderr


def test_its_memory_is_freed_when_the_kernel_ends(backend):
    assert "kernel_stuck" in close_stuck(backend, "hold_with_kernel")


def test_its_memory_is_freed_when_an_external_call_returns():
    close_stuck("cpu", "hold_with_call")


@pytest.mark.usefixtures("fake_driver")
def test_what_would_stall_the_driver_waits_until_no_other_device_is_open():
    close_stuck("cuda", "hold_with_kernel", beside=True)
