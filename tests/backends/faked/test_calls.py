"""External calls that queue real work on the stream that they are given, alone and in graphs."""

import anyio
import numpy as np
import pytest

import hsastream as hs
from tests import fake_cuda
from tests.backends.faked.watching import round_trips, still_waiting
from tests.kit import ONE, until


class Copy:
    """A library's call, which notes the stream of each time that it is made."""

    def __init__(self, library, target, source, *, waits=False):
        self.library, self.target, self.source, self.waits = library, target, source, waits
        self.streams = []

    def __call__(self, native):
        self.streams.append(native)
        with self.library.on(native):
            target, source = (
                self.library.from_dlpack(each) if isinstance(each, hs.Buffer) else each
                for each in (self.target, self.source)
            )
            target.copy_from(source)
            if self.waits:
                target.tolist()

    def external(self, device, **options):
        return device.external(self, reads=[self.source], writes=[self.target], **options)


async def test_a_call_is_made_at_once_and_its_work_takes_its_turn(kit, stream, library):
    for value in range(1, 20):  # a call is put off if the backend's thread happens to be late
        x, y = await kit.ints(4), await kit.ints(4)
        copy, gate = Copy(library, y, x), await kit.hold(stream)
        await kit.store(stream, x, value)
        future = await stream.launch(copy.external(kit.device))
        at_once = bool(copy.streams)
        async with kit.device.open_stream() as second:
            waiting = await still_waiting(kit, future, await kit.add(second, y, 100))
            gate.open()
        assert waiting and list(await y.download()) == [value + 100] * 4
        if at_once:
            break
    assert at_once


async def test_a_call_on_tensors_lies_between_the_librarys_other_calls(kit, stream, library):
    x, y, z = (library.tensor([0] * 4) for _ in range(3))
    copy = Copy(library, y, x)
    with library.on(library.stream()) as theirs:
        for value in range(1, 20):
            x.fill(value)
            await stream.launch(copy.external(kit.device))
            z.copy_from(y)
            assert z.tolist() == [value] * 4
    assert theirs in copy.streams


async def test_a_deferred_call_ends_when_its_work_does(kit, stream, library):
    x, y, go = await kit.ints(4), await kit.ints(4), kit.device.signal(1)
    copy, releases = Copy(library, y, x), []

    def held_copy(native):
        with library.on(native):
            releases.append(library.hold())
        copy(native)

    await kit.store(stream, x, 5, after=go)
    future = await stream.launch(kit.device.external(held_copy, reads=[x], writes=[y]))
    later = await kit.add(stream, y, 1)
    assert await still_waiting(kit, future) and not copy.streams
    go.set(0)
    await until(lambda: copy.streams)
    assert await still_waiting(kit, future, later)
    releases[0]()
    assert list(await y.download()) == [6] * 4


@pytest.mark.parametrize("deferred", [False, True])
async def test_what_a_failed_call_had_queued_comes_before_later_work(
    kit, stream, library, deferred
):
    buffer, go, releases = await kit.ints(4), kit.device.signal(int(deferred)), []

    def broken(native):
        with library.on(native):
            releases.append(library.hold())
            library.from_dlpack(buffer).fill(9)
        raise KeyError("mine")

    future = await stream.launch(kit.device.external(broken, writes=[buffer]), after=go)
    go.set(0)
    await until(lambda: releases)
    async with kit.device.open_stream() as second:
        waiting = await still_waiting(kit, await second.fill(buffer, 3))
        releases[0]()
        with pytest.raises(KeyError, match="mine"):
            await future
    assert waiting and list(await buffer.download()) == [3] * 4


async def test_a_failed_call_on_a_tensor_is_raised_by_its_launch_and_only_once(
    kit, stream, library
):
    x = library.tensor([1] * 4)
    with pytest.raises(ZeroDivisionError):
        await stream.launch(kit.device.external(lambda native: 1 / 0, writes=[x]))
    await stream.launch(kit["add"], x, 1, 4, grid=1, block=4)
    assert x.tolist() == [2] * 4


async def test_an_import_of_a_tensor_that_a_call_failed_to_write_is_sound(kit, stream, library):
    x = library.tensor([1] * 4)
    with pytest.raises(ZeroDivisionError):
        await stream.launch(kit.device.external(lambda native: 1 / 0, writes=[x]))
    with library.on(library.stream()):
        x.fill(5)
        buffer = await kit.device.from_dlpack(x)
    assert list(await buffer.download()) == [5] * 4


async def test_an_export_raises_the_failure_of_a_call_that_wrote_the_buffer(kit, stream, library):
    buffer = await kit.ints()
    with pytest.raises(ZeroDivisionError):
        await stream.run(kit.device.external(lambda native: 1 / 0, writes=[buffer]))
    with pytest.raises(ZeroDivisionError):
        library.from_dlpack(buffer)


async def test_a_timed_call_spans_its_work(kit, library):
    releases = []

    def hold(native):
        with library.on(native):
            releases.append(library.hold())

    async with kit.device.open_stream(timing=True) as stream:
        future = await stream.launch(kit.device.external(hold))
        await until(lambda: releases)
        await round_trips(kit)
        async with kit.device.open_stream(timing=True) as other:
            inside = await other.run(kit["nothing"], **ONE)
        releases[0]()
    assert future.duration > inside.duration > 0


class Pipeline:
    """A graph of x += n, a library's y = x, and total = 31 * total + y."""

    @classmethod
    async def make(cls, kit, library, *, tensors=False, waits=False, capture=True):
        self = cls()
        x, y = [library.tensor([0]) if tensors else await kit.ints() for _ in range(2)]
        self.total, self.copy = await kit.ints(), Copy(library, y, x, waits=waits)
        first = kit["add"].bind(x, hs.placeholder("n"), 1, **ONE)
        last = kit["mix"].bind(self.total, y, 0, 1, **ONE)
        call = self.copy.external(kit.device, capture=capture)
        self.graph = kit.device.graph([first, call, last])
        self._x = self._expected = 0
        return self

    async def replay(self, stream, n=1):
        self._x += n
        self._expected = (self._expected * 31 + self._x) % 2**32
        return await stream.launch(self.graph.bind(n=n))

    async def replay_until_captured(self, stream):
        with anyio.fail_after(60):
            before = None
            while len(self.copy.streams) != before:
                before = len(self.copy.streams)
                await (await self.replay(stream))

    async def is_right(self):
        return (await self.total.download()).view(np.uint32) == [self._expected]


@pytest.mark.parametrize("tensors", [False, True])
async def test_a_captured_call_is_replayed_within_one_graph(kit, stream, library, tensors):
    pipeline = await Pipeline.make(kit, library, tensors=tensors)
    with library.on(library.stream()):
        await pipeline.replay_until_captured(stream)
        calls = len(pipeline.copy.streams)
        await (gate := await kit.hold(stream)).reached()
        with fake_cuda.counting() as made:
            for n in range(2, 12):
                await pipeline.replay(stream, n)
            gate.open()
            assert await pipeline.is_right()
    assert len(pipeline.copy.streams) == calls
    assert made["cuGraphLaunch"] == made["cuGraphExecKernelNodeSetParams"] == 10


async def test_a_call_is_made_in_each_replay_unless_it_may_be_captured(kit, stream, library):
    pipeline = await Pipeline.make(kit, library, capture=False)
    with fake_cuda.counting() as made:
        for n in range(20):
            await (await pipeline.replay(stream, n))
    assert await pipeline.is_right()
    assert (made["cuStreamBeginCapture"], len(pipeline.copy.streams)) == (0, 20)


async def test_two_streams_take_turns_with_a_captured_graph(kit, stream, library):
    pipeline = await Pipeline.make(kit, library)
    await pipeline.replay_until_captured(stream)
    async with kit.device.open_stream() as second:
        for n in range(40):
            await pipeline.replay((stream, second)[n % 2], n)
    assert await pipeline.is_right()


async def test_a_call_that_waits_for_its_stream_is_made_in_each_replay(kit, stream, library):
    pipeline = await Pipeline.make(kit, library, waits=True)
    with fake_cuda.counting() as made:
        for _ in range(10):
            await (await pipeline.replay(stream))
    assert await pipeline.is_right()
    assert (made["cuStreamBeginCapture"], len(pipeline.copy.streams)) == (1, 11)


async def test_a_captured_graph_that_the_driver_refuses_goes_on_calling(kit, stream, library):
    pipeline, name = await Pipeline.make(kit, library), "cuGraphAddChildGraphNode"
    before, replays = fake_cuda.calls()[name], 0
    with fake_cuda.refusing(name), anyio.fail_after(60):
        while replays < 10 or fake_cuda.calls()[name] == before:
            await (await pipeline.replay(stream))
            replays += 1
    await (await pipeline.replay(stream))
    assert await pipeline.is_right() and len(pipeline.copy.streams) == replays + 2
