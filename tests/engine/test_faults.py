"""Promises 4 and 5: a fault names its launch, reaches all that depends on it, and is never lost."""

import contextlib
import gc

import anyio
import numpy as np
import pytest

import hsastream as hs
from hsastream.engine.order import Order
from tests import loops
from tests.conftest import require
from tests.kit import ONE, open_kit, run_script

pytestmark = pytest.mark.loops("trio", "asyncio")


@loops.each
@pytest.mark.parametrize("awaited", ["last", "none", "none, and the stream is cancelled"])
def test_good_faulting_good(backend, awaited):
    script = f"""
    from tests import loops

    async def main():
        try:
            async with open_kit(None, grace=60) as kit:  # a busy GPU is slow to report a trap
                out = kit.device.zeros(1, np.int32, memory="host")
                view, trap = np.asarray(out), kit["trap"]
                async with loops.cancel_scope() as scope:
                    async with kit.device.open_stream() as stream:
                        await kit.add(stream, out, 1)
                        faulting = await stream.launch(trap, **ONE)
                        last = await kit.add(stream, out, 10)
                        if {awaited!r} == "last":
                            await last
                        elif {awaited!r} != "none":
                            scope.cancel()
                assert scope.cancelled_caught, "the stream closed without the fault"
        except hs.KernelFault as fault:
            assert (fault.kernel, fault.stream) == (trap, stream), fault
            assert fault.candidates == (faulting,) and "trap" in str(fault)
            print(view[0])

    loops.run(main)
    """
    assert run_script(backend, script).stdout == "1\n"


def test_an_assert_reaches_the_hook_and_the_fault(backend):
    script = """
    SOURCE = 'extern "C" __global__ void check(int x) { printf("before\\\\n"); assert(x > 0); }'

    async def main():
        messages = []

        async def slow(message):
            await trio.sleep(0.01)
            messages.append(message)

        async with hs.open_device() as device, device.open_stream(on_print=slow) as stream:
            check = (await device.compile(SOURCE))["check"]
            await stream.run(check, 1, **ONE)
            try:
                await stream.run(check, 0, **ONE)
            except hs.KernelFault as fault:
                assert fault.kernel is check and "x > 0" in str(fault), fault
                assert "kernel.hip:1" in str(fault), fault
                assert [m.text for m in messages[:2]] == ["before\\n"] * 2, messages
                assert "x > 0" in "".join(m.text for m in messages if m.stderr), messages
                print("caught")

    trio.run(main)
    """
    assert run_script(backend, script).stdout == "caught\n"


def test_a_wild_access(backend):
    script = """
    SOURCE = 'extern "C" __global__ void wild(long long at) { *(volatile int*)at = 1; }'

    async def main():
        async with open_kit(None) as kit:
            device, wild = kit.device, (await kit.device.compile(SOURCE))["wild"]
            signal, out = device.signal(1), await kit.ints()
            async with device.open_stream() as stream, device.open_stream() as other:
                waiting = await other.launch(kit["nothing"], **ONE, after=[signal])
                faulting = await stream.launch(wild, 4096, **ONE, signal=signal)
                for wait in (faulting.wait, signal.wait, waiting.wait):
                    try:
                        await wait()
                    except hs.KernelFault as fault:
                        print(fault.kernel.name)
            try:
                async with device.open_stream() as stream:
                    await kit.store(stream, out, 5)
                print(await out.download())
            except hs.DeviceLost:
                print("lost")

    trio.run(main)
    """
    after = "[5]" if backend == "cpu" else "lost"
    assert run_script(backend, script).stdout.split() == ["wild"] * 3 + [after]


@pytest.mark.parametrize("name", ["hsa", "cuda"])
def test_a_fatal_fault_among_several_launches_lists_the_candidates(name):
    script = """
    SOURCE = 'extern "C" __global__ void wild(long long at) { *(volatile int*)at = 1; }'

    async def main():
        async with open_kit(None) as kit:
            wild = (await kit.device.compile(SOURCE))["wild"]
            try:
                async with kit.device.open_stream() as one, kit.device.open_stream() as two:
                    await (await kit.hold(one)).reached()
                    await two.run(wild, 4096, **ONE)
            except hs.KernelFault as fault:
                print(fault.kernel, *sorted(future.kernel.name for future in fault.candidates))

    trio.run(main)
    """
    assert run_script(require(name), script).stdout == "None gate wild\n"


@pytest.mark.parametrize("queues", [1, 4])
async def test_a_trap_fails_its_stream_and_its_dependents_alone(surviving, queues):
    async with open_kit(surviving, queues=queues) as kit:
        streams = bad, reader, follower, bystander = [kit.device.open_stream() for _ in range(4)]
        poisoned, derived, mine, own = [await kit.ints(4) for _ in range(4)]
        gate = await kit.hold(bad)
        await kit.add(bystander, own, 1)
        trap = await bad.launch(kit["trap_writing"], poisoned, **ONE)
        await bystander.copy(mine, own)
        doomed = [
            trap,
            await kit.add(bad, poisoned, 1),
            await reader.copy(derived, poisoned),
            await kit.add(reader, derived, 1),
            await kit.add(follower, await kit.ints(), 1, after=[trap]),
        ]
        await kit.add(bystander, mine, 10)
        await bystander.fill(mine[:1], 7)
        gate.open()
        with pytest.raises(hs.KernelFault):
            await derived.download()
        for future in doomed:
            with pytest.raises(hs.KernelFault) as caught:
                await future
            assert (caught.value.kernel, caught.value.stream) == (kit["trap_writing"], bad)
        assert list(await mine.download()) == [7, 11, 11, 11]
        with pytest.raises(hs.KernelFault):
            await derived.download()

        with pytest.raises(hs.KernelFault):
            await bad.run(kit["nothing"], **ONE)
        await bystander.fill(poisoned, 0)
        for stream in streams[1:]:
            await kit.add(stream, poisoned, 2)
        assert list(await poisoned.download()) == [6] * 4


async def test_a_stream_whose_work_was_skipped_says_so_though_the_fault_was_handled(surviving):
    async with open_kit(surviving) as kit:
        with pytest.raises(hs.KernelFault):
            async with kit.device.open_stream() as dependent:
                async with kit.device.open_stream() as bad:
                    trap = await bad.launch(kit["trap"], **ONE)
                    await dependent.launch(kit["nothing"], **ONE, after=trap)
                    with pytest.raises(hs.KernelFault):
                        await trap
                handled = True
        assert handled


async def test_a_fault_and_an_exception_are_both_raised(surviving):
    with pytest.raises(ExceptionGroup) as caught:
        async with open_kit(surviving, grace=50) as kit, kit.device.open_stream() as stream:
            await stream.launch(kit["trap"], **ONE)
            raise KeyError
    assert [type(error) for error in caught.value.exceptions] == [KeyError, hs.KernelFault]


async def test_a_queue_survives_one_fault_after_another(surviving):
    async with open_kit(surviving, queues=1) as kit, kit.device.open_stream() as good:
        count = await kit.ints()

        async def fault():
            with pytest.raises(hs.KernelFault):
                async with kit.device.open_stream(timing=True) as stream:
                    await stream.launch(kit["trap"], **ONE)

        async with anyio.create_task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(fault)
                for _ in range(70):
                    await kit.add(good, count, 1)
        assert np.array_equal(await count.download(), [700])


async def test_a_fault_that_was_handled_keeps_no_buffer_alive(surviving):
    async def job(kit):
        async with kit.device.open_stream() as stream:
            buffer = kit.device.empty(1 << 20, np.int32)
            await stream.launch(kit["trap_writing"], buffer, **ONE)

    async with open_kit(surviving) as kit:
        with contextlib.suppress(hs.KernelFault):
            await job(kit)
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        assert kit.device.statistics().pool_used_bytes == 0


async def test_a_failure_wakes_each_of_many_streams_only_a_few_times(monkeypatch):
    pumps, pump = [], Order._advance
    monkeypatch.setattr(Order, "_advance", lambda order: pumps.append(pump(order)))
    with pytest.raises(hs.KernelFault):
        async with open_kit("cpu") as kit:
            go, done = kit.device.signal(1), kit.device.signal(1)
            await kit.device.open_stream().launch(kit["trap"], after=go, signal=done, **ONE)
            for _ in range(1000):
                await kit.device.open_stream().launch(kit["nothing"], after=done, **ONE)
            go.set(0)
    assert len(pumps) < 5000
