"""What `check=True` does on every backend. What only `cpu` finds is tested with that backend."""

import inspect
import itertools

import numpy as np
import pytest
import trio

import hsastream as hs
from tests import loops
from tests.engine.test_interruptions import interrupted
from tests.kit import ONE, open_kit, run_script

SOURCE = r"""
extern "C" __global__ void poke(const int* other, int* y, int index) { y[index] = 7; }
// Counts the launches that are running at once.
extern "C" __global__ void overlap(int* most, int* counter) {
    *most = atomicAdd(counter, 1) + 1;
    for (int i = 0; i < 20; i++) __nanosleep(100000);
    atomicSub(counter, 1);
}
extern "C" __global__ void say(int* y) { printf("hello\n"); y[1] = 7; }
extern "C" __global__ void chatter(int n) { while (n--) printf("%d\n", n); }
extern "C" __global__ void bump(int* x) { *x += 1; }
"""


@pytest.fixture
async def kit(backend):
    async with open_kit(backend, check=True) as kit:
        yield kit


@pytest.fixture
async def module(kit):
    return await kit.device.compile(SOURCE)


def next_line():
    return f"launched at {__file__}:{inspect.currentframe().f_back.f_lineno + 1}\n"


@pytest.mark.parametrize("memory", ["device", "host"])
@pytest.mark.parametrize("index", [-1, 100, 900])
async def test_an_overrun_names_its_argument_and_its_launch(kit, module, memory, index):
    device = kit.device
    y, other = device.zeros(100, np.int32, memory), await kit.ints(100)
    with pytest.raises(hs.KernelFault) as caught:
        async with device.open_stream() as stream:
            await stream.launch(module["poke"], other, y, 99, **ONE)
            line = next_line()
            culprit = await stream.launch(module["poke"], other, y, index, **ONE)
            await stream.launch(module["poke"], other, y, 0, **ONE)
    report = str(caught.value)
    assert "out-of-bounds write" in report and "y (parameter 2)" in report
    assert f"index {index} of" in report and line in report
    assert caught.value.candidates == (culprit,)
    with pytest.raises(hs.KernelFault):
        await y.download()
    assert not (await other.download()).any()


async def test_an_overrun_is_not_blamed_on_the_next_launch(kit, module):
    y = await kit.ints(4)
    with pytest.raises(hs.KernelFault):
        async with kit.device.open_stream() as stream:
            await stream.launch(module["poke"], None, y, 4, **ONE)
    async with kit.device.open_stream() as stream:
        await stream.fill(y, 1)
        await stream.launch(module["poke"], None, y, 3, **ONE)
    assert list(await y.download()) == [1, 1, 1, 7]


async def test_a_graph_names_the_step_at_fault(kit, module):
    y = await kit.ints(4)
    steps = [kit["add"].bind(y, 1, 4, grid=1, block=4), module["poke"].bind(None, y, 5, **ONE)]
    graph = kit.device.graph([*steps, steps[0]])
    with pytest.raises(hs.KernelFault) as caught:
        async with kit.device.open_stream() as stream:
            line = next_line()
            await stream.launch(graph)
    assert caught.value.kernel is module["poke"] and line in str(caught.value)


async def test_output_comes_before_the_fault(kit, module):
    heard = []
    with pytest.raises(hs.KernelFault, match="out-of-bounds write"):
        async with kit.device.open_stream(on_print=heard.append) as stream:
            await stream.launch(module["say"], await kit.ints(1), **ONE)
    assert [message.text for message in heard] == ["hello\n"]


@pytest.mark.parametrize("memory", ["device", "host"])
async def test_empty_is_poisoned(kit, memory):
    await kit.device.zeros(64, np.float32, memory).wait_idle()  # its memory is used again
    assert np.isnan(await kit.device.empty(64, np.float32, memory).download()).all()


@pytest.mark.parametrize("backend", ["hsa", "cuda"], indirect=True)  # cpu would find the lie below
async def test_launches_run_one_at_a_time(kit, module):
    device, counter = kit.device, await kit.ints()
    results = [await kit.ints() for _ in range(4)]
    gate = device.signal()
    # As it takes the counter for `const`, nothing but checking keeps the launches apart.
    kernel = module.kernel("overlap", signature="int*, const int*")
    streams = [device.open_stream() for _ in results]
    futures = [
        await stream.launch(kernel, most, counter, after=gate, **ONE)
        for stream, most in zip(streams, results, strict=True)
    ]
    gate.set(0)
    for future, most in zip(futures, results, strict=True):
        await future
        assert await most.download() == 1


async def test_a_kernel_that_may_wait_holds_up_no_other(kit):
    y = await kit.ints()
    async with kit.device.open_stream() as held, kit.device.open_stream() as free:
        gate = await kit.hold(held)
        await gate.reached()
        await (await kit.add(free, y, 5))
        gate.open()
    assert await y.download() == 5


async def test_a_launch_that_waits_for_a_signal_holds_no_turn(kit):
    y, signal = await kit.ints(), kit.device.signal()
    async with kit.device.open_stream() as first, kit.device.open_stream() as second:
        await kit.add(first, y, 1, after=signal)
        await second.launch(kit["nothing"], signal=signal, **ONE)
    assert await y.download() == 1


@loops.each
async def test_discarded_launches_give_up_their_turn(kit):
    y, lost = await kit.ints(), await kit.ints()
    async with loops.cancel_scope() as scope:
        async with kit.device.open_stream() as stream:
            for _ in range(3):
                await kit.add(stream, lost, 1, after=kit.device.signal())
            scope.cancel()
    async with kit.device.open_stream() as stream:
        await kit.add(stream, y, 2)
    assert await y.download() == 2
    with pytest.raises(hs.Discarded):
        await lost.download()


async def test_a_slow_hook_holds_up_no_other_stream(kit, module):
    y, heard, added = await kit.ints(), trio.Event(), trio.Event()

    async def hook(message):
        heard.set()
        await added.wait()

    async with kit.device.open_stream(on_print=hook) as loud, kit.device.open_stream() as quiet:
        await loud.launch(module["chatter"], 3000, **ONE)
        await heard.wait()
        await (await kit.add(quiet, y, 5))
        added.set()
    assert await y.download() == 5


async def test_an_empty_grid_takes_no_turn(kit):
    y = await kit.ints()
    async with kit.device.open_stream() as stream:
        await stream.run(kit["add"], y, 1, 1, grid=0, block=1)
        await kit.add(stream, y, 2)
    assert await y.download() == 2


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)  # no backend has a part in this
@pytest.mark.parametrize(("call", "form"), [("launch", "plain"), ("done", "held")])
async def test_ctrl_c_leaves_no_launch_waiting_for_its_turn(kit, module, call, form):
    for moment in itertools.count():
        with trio.fail_after(20):
            if not await interrupted(kit.device, module["bump"], call, form, moment):
                break
    assert moment > 0


async def test_checking_keeps_no_buffer_alive(kit):
    async def used():
        await kit.device.zeros(1, np.int32).download()
        return kit.device.statistics().pool_used_bytes

    before = await used()
    async with kit.device.open_stream() as stream:
        for _ in range(20):
            await kit.store(stream, kit.device.empty(1000, np.int32), 1)
    assert await used() == before


def test_the_variable_turns_it_on_and_a_trap_gives_its_line(backend, monkeypatch):
    monkeypatch.setenv("HSASTREAM_CHECK", "1")
    script = """
    async def main():
        async with hs.open_device(check=False) as device:
            assert not device.checking
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            for name in ["nothing"] * 9 + ["trap"] + ["nothing"] * 9:
                await stream.launch(kit[name], **ONE)
    try:
        trio.run(main)
    except hs.KernelFault as fault:
        print(len(fault.candidates), fault.kernel.name, str(fault).splitlines()[-1])
    """
    assert run_script(backend, script).stdout == "1 trap   launched at <string>:11\n"


async def test_the_switch_is_a_bool():
    with pytest.raises(hs.ArgumentError, match="True or False"):
        async with hs.open_device("cpu", check="no"):
            pass
