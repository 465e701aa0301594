"""Promises 4 and 6: no reader gets bytes that failed work, or a pending fill, should have set."""

import contextlib

import anyio
import numpy as np
import pytest

import hsastream as hs
from tests import loops
from tests.kit import ONE, open_kit

pytestmark = pytest.mark.loops("trio", "asyncio")

WRITERS = r"""
#include <hsastream/rpc.h>
__global__ void say(int* out) { printf("hello\n"); }
__global__ void ask(int* out) { *out = hs_call(1); }
"""
ERRORS = {
    "trap": hs.KernelFault,
    "hook": ZeroDivisionError,
    "handler": ZeroDivisionError,
    "timeout": hs.Discarded,
    "exception": hs.Discarded,
}


def each_cause(test):
    return loops.each(pytest.mark.parametrize("cause", ERRORS)(test))


async def spoil(kit, cause, buffer):
    """The program has heard of the failure by the time this returns."""
    if ERRORS[cause] is hs.Discarded:
        with contextlib.suppress(KeyError):
            async with loops.cancel_scope() as scope, kit.device.open_stream() as stream:
                await kit.store(stream, buffer, 42, after=kit.device.signal(1))
                if cause == "exception":
                    raise KeyError
                scope.deadline = anyio.current_time()
        return
    module = await kit.device.compile(WRITERS)
    kernel = {"trap": kit["trap_writing"], "hook": module["say"], "handler": module["ask"]}[cause]
    hooks = {"on_print": lambda _: 1 / 0, "handlers": {1: lambda: 1 / 0}}
    if (cause, kit.device.backend) == ("trap", "cuda"):
        kernel, hooks = module["ask"], {}  # also a KernelFault, but it does not lose the device
    with pytest.raises(ERRORS[cause]):
        async with kit.device.open_stream(**hooks) as stream:
            await stream.launch(kernel, buffer, **ONE)


def readers(kit, other):
    """Every way to read `x`, each a function of a stream, `x`, and a buffer to read it into."""
    mix, device = kit["mix"], kit.device

    def bound(x, out):
        return mix.bind(out, x, 0, 1, **ONE)

    def graph(x, out):
        return device.graph([kit["nothing"].bind(**ONE), bound(x, out), bound(x, out)])

    async def export(stream, x, out):
        x.__dlpack__()

    async def finish(queueing):
        await (await queueing)

    return {
        "download": lambda s, x, out: x.download(),
        "a view's download": lambda s, x, out: x.view(np.uint8)[-1:].download(),
        "wait_idle": lambda s, x, out: x.wait_idle(),
        "export": export,
        "copy to an array": lambda s, x, out: s.copy(np.empty(4, np.int32), x),
        "copy": lambda s, x, out: finish(s.copy(out, x)),
        "copy to another device": lambda s, x, out: finish(s.copy(other.empty_like(x), x)),
        "launch": lambda s, x, out: s.run(mix, out, x, 0, 1, **ONE),
        "launch_nowait": lambda s, x, out: s.launch_nowait(mix, out, x, 0, 1, **ONE).wait(),
        "signal=": lambda s, x, out: s.run(mix, out, x, 0, 1, **ONE, signal=device.signal(1)),
        "bound": lambda s, x, out: s.run(bound(x, out)),
        "graph": lambda s, x, out: s.run(graph(x, out)),
        "in place": lambda s, x, out: s.run(kit["add"], x, 1, 4, grid=1, block=4),
        "uses=": lambda s, x, out: s.run(kit["nothing"], **ONE, uses=[x]),
        "beside an output": lambda s, x, out: s.run(mix, hs.output(out), x, 0, 1, **ONE),
        "unordered": lambda s, x, out: s.run(mix, out, hs.unordered(x), 0, 1, **ONE),
    }


@each_cause
async def test_every_reader_hears_of_spoiled_bytes_every_time(kit, cause):
    told = []
    async with hs.open_device("cpu") as other:
        ways = readers(kit, other)
        for memory in ("device", "host"):
            x = kit.device.zeros(4, np.int32, memory)
            await spoil(kit, cause, x)
            for name, read in [*ways.items()] * 2:
                try:
                    async with kit.device.open_stream() as stream:
                        await read(stream, x, await kit.ints(4))
                except ERRORS[cause]:
                    told.append(name)
    assert told == [*ways] * 4


@each_cause
async def test_a_launch_that_is_repeated_sees_a_failure_between_its_runs(kit, cause):
    x, out = await kit.ints(4), await kit.ints(4)
    bound = kit["mix"].bind(out, x, 1, 1, **ONE)
    for launch in (bound, kit.device.graph([bound, bound])):
        async with kit.device.open_stream() as stream:
            for buffer in (x, out):
                await stream.fill(buffer, 0)
            for _ in range(3):
                await stream.run(launch)
            await spoil(kit, cause, x)
            for _ in range(3):
                with pytest.raises(ERRORS[cause]):
                    await stream.run(launch)


@each_cause
async def test_writing_heals_exactly_the_bytes_that_it_writes(kit, cause):
    x, sevens = await kit.ints(8), np.int32([7])
    await spoil(kit, cause, x[1:7])
    assert (await x[:1].download(), await x[7:].download()) == ([0], [0])
    source = await kit.device.upload(sevens)
    async with kit.device.open_stream() as stream:
        healers = [
            lambda part: stream.fill(part, 7),
            lambda part: stream.copy(part, sevens),
            lambda part: stream.copy(part, source),
            lambda part: kit.store(stream, hs.output(part), 7),
            lambda part: stream.launch(kit["store"].bind(hs.output(part), 7, 1, **ONE)),
            lambda part: stream.launch(
                kit.device.graph([kit["store"].bind(hs.output(part), 7, 1, **ONE)])
            ),
        ]
        for index, heal in enumerate(healers, 1):
            with pytest.raises(ERRORS[cause]):
                await x.download()
            await heal(x[index : index + 1])
            assert list(await x[: index + 1].download()) == [0] + [7] * index
    await x.wait_idle()


@each_cause
async def test_what_is_made_from_spoiled_bytes_is_spoiled(kit, cause):
    x, copied, mixed = [await kit.ints(4) for _ in range(3)]
    await spoil(kit, cause, x)
    with pytest.raises(ERRORS[cause]):
        async with kit.device.open_stream() as stream:
            await stream.copy(copied, x)
            await stream.launch(kit["mix"], mixed, copied, 0, 4, **ONE)
    async with kit.device.open_stream() as stream:
        await stream.fill(x, 1)
    for buffer in (copied, mixed):
        with pytest.raises(ERRORS[cause]):
            await buffer.download()


@each_cause
async def test_recycled_memory_is_not_spoiled(kit, cause):
    await spoil(kit, cause, kit.device.empty(4, np.int32))
    for buffer in [kit.device.empty(4, np.int32) for _ in range(4)]:
        assert (await buffer.download()).shape == (4,)


async def test_only_fills_and_copies_heal_a_failure_that_nobody_has_heard_of(surviving):
    async with open_kit(surviving) as kit:
        x, signal = await kit.ints(3), kit.device.signal(1)
        trap = await kit.device.open_stream().launch(kit["trap_writing"], x, **ONE, signal=signal)
        while not trap.done():
            await anyio.sleep(0.001)
        async with kit.device.open_stream() as stream:
            await stream.fill(x[:1], 1)
            await stream.copy(x[1:2], np.int32([2]))
        assert list(await x[:2].download()) == [1, 2]
        with pytest.raises(hs.KernelFault):
            async with kit.device.open_stream() as stream:
                await kit.store(stream, x[2:], 3)


@each_cause
async def test_an_unordered_launch_heals_nothing(kit, cause):
    x = await kit.ints()
    await spoil(kit, cause, x)
    async with kit.device.open_stream() as stream:
        await kit.store(stream, hs.unordered(x), 1)
    with pytest.raises(ERRORS[cause]):
        await x.download()


@each_cause
async def test_a_kernel_that_may_read_spoiled_bytes_is_told_what_heals_them(kit, cause):
    x = await kit.ints()
    await spoil(kit, cause, x)
    async with kit.device.open_stream() as stream:
        with pytest.raises(ERRORS[cause], match=r"a fill, a copy or a launch with hs\.output"):
            await (await kit.add(stream, x, 1))
        await kit.store(stream, hs.output(x), 5)
        await kit.add(stream, x, 1)
    assert await x.download() == [6]


@loops.each
async def test_an_unordered_launch_that_is_dropped_spoils_its_bytes(kit):
    x = await kit.ints()
    await spoil(kit, "timeout", hs.unordered(x))
    with pytest.raises(hs.Discarded):
        await x.download()


async def test_a_failed_reader_spoils_nothing_that_it_read(kit):
    x, out = await kit.ints(), await kit.ints()
    with contextlib.suppress(KeyError):
        async with kit.device.open_stream() as stream:
            await stream.launch(kit["mix"], out, x, 0, 1, **ONE, after=kit.device.signal(1))
            raise KeyError
    await x.wait_idle()
    assert await x.download() == [0]


async def test_unordered_launches_follow_zeros(kit):
    for _ in range(5):
        ahead = kit.device.zeros(1 << (24 if kit.device.backend == "cpu" else 16), np.float32)
        counter = kit.device.zeros(1, np.int32)
        async with kit.device.open_stream() as one, kit.device.open_stream() as two:
            for stream in (one, two) * 5:
                await stream.launch(kit["tally"], hs.unordered(counter), 0, **ONE)
        assert (await counter.download(), await ahead[-1:].download()) == ([10], [0])


@pytest.mark.parametrize("transfer", ["fill", "copy", "copy from an array"])
async def test_unordered_launches_keep_their_place_among_transfers(kit, transfer):
    x, five = await kit.ints(), np.int32([5])
    source = {"fill": 5, "copy": await kit.device.upload(five)}.get(transfer, five)
    first, second, third = (kit.device.open_stream() for _ in range(3))
    signals = [kit.device.signal(1) for _ in range(2)]
    await kit.add(first, hs.unordered(x), 100, after=signals[0])
    await second.launch(kit["nothing"], **ONE, after=signals[1])
    await (second.fill if transfer == "fill" else second.copy)(x, source)
    last = await kit.add(third, hs.unordered(x), 1)
    for signal in reversed(signals):
        await anyio.sleep(0.005)
        assert not last.done()
        signal.set(0)
    assert await x.download() == [6]


@loops.each
async def test_an_output_heals_through_a_placeholder(kit):
    await spoil(kit, "timeout", x := await kit.ints())
    steps = [kit["store"].bind(hs.placeholder("x"), 3, 1, **ONE), kit["nothing"].bind(**ONE)]
    async with kit.device.open_stream() as stream:
        await stream.launch(kit.device.graph(steps).bind(x=hs.output(x)))
    assert await x.download() == [3]
