"""Promise 6: a random program on many streams gives what NumPy does, running it in order."""

import random
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import hsastream as hs
from hsastream.native._launch import History, Span, unwrap, wrap
from tests import loops
from tests.fake_cuda.tensor import Library
from tests.kit import ONE, open_kit, shrink_copies, until

LENGTH, BUFFERS, STREAMS, QUEUES, STEPS = 48, 3, 7, 3, 400


class Program:
    def __init__(self, kit, seed):
        self.kit, self.chance = kit, random.Random(seed)
        self.streams = [kit.device.open_stream() for _ in range(STREAMS)]
        self.model = np.zeros((BUFFERS, LENGTH), np.int32)
        memories = ["device", "device", "host"]
        self.buffers = [kit.device.zeros(LENGTH, np.int32, memory) for memory in memories]
        self.views, self.launches, self.futures, self.signals, self.gates = {}, [], [], [], []

    def view(self, length, *, apart_from=None):
        """A slice and its model. Slices are reused, as the fast path depends on that."""
        index = self.chance.choice([i for i in range(BUFFERS) if i != apart_from])
        start = self.chance.randrange(0, LENGTH - length + 1, 4)
        part = slice(start, start + length)
        buffer = self.views.setdefault((index, start, length), self.buffers[index][part])
        return index, buffer, self.model[index, part]

    def length(self):
        return self.chance.choice([4, 12, 24, LENGTH])

    def draw_launch(self):
        """The arguments of `mix`, and its effect on the model."""
        if self.launches and self.chance.random() < 0.5:
            return self.chance.choice(self.launches[-3:])
        n, salt = self.length(), self.chance.randrange(100)
        index, out, out_model = self.view(n)
        _, source, source_model = self.view(n, apart_from=index)

        def apply():
            out_model[:] = out_model * 31 + source_model + salt

        self.launches.append(((out, source, salt, n), apply))
        return self.launches[-1]

    def options(self):
        roll = self.chance.random()
        if roll < 0.1:
            self.signals.append(self.kit.device.signal(1))
            return {"after": self.signals[-1:]}
        if roll < 0.2 and self.futures:
            return {"after": self.chance.choices(self.futures[-10:], k=2)}
        return {"signal": self.kit.device.signal(1)} if roll < 0.25 else {}

    async def launch(self, stream):
        args, apply = self.draw_launch()
        for _ in range(self.chance.randint(1, 3)):
            async with loops.cancel_scope() as scope:
                if self.chance.random() < 0.1:
                    await loops.cancel_now(scope)
                launch = stream.launch(self.kit["mix"], *args, grid=1, block=64, **self.options())
                self.futures.append(await launch)
                apply()

    async def graph(self, stream):
        drawn = [self.draw_launch() for _ in range(self.chance.randint(1, 5))]
        graph = self.kit.device.graph(self.kit["mix"].bind(*a, grid=1, block=64) for a, _ in drawn)
        for _ in range(self.chance.randint(1, 2)):
            self.futures.append(await stream.launch(graph, **self.options()))
            for _, apply in drawn:
                apply()

    async def copy(self, stream):
        n = self.length()
        (_, target, target_model), (_, source, source_model) = self.view(n), self.view(n)
        self.futures.append(await stream.copy(target, source))
        target_model[:] = source_model

    async def fill(self, stream):
        _, target, model = self.view(self.length())
        model[:] = value = self.chance.randrange(1000)
        self.futures.append(await stream.fill(target, value))

    async def write(self, stream):
        _, target, model = self.view(self.length())
        model[:] = self.chance.choices(range(1000), k=len(model))
        await stream.copy(target, model.copy())

    async def read(self, stream):
        _, source, model = self.view(self.length())
        async with loops.cancel_scope(0.001):  # it may be held, and is then abandoned
            await stream.copy(np.empty_like(model), source)
        await self.release(stream)
        assert np.array_equal(await source.download(), model)

    async def hold(self, stream):
        self.gates.append(await self.kit.hold(stream))

    async def release(self, _):
        self.chance.shuffle(self.signals)
        while self.signals:
            self.signals.pop().set(0)
        while self.gates:
            self.gates.pop().open()

    async def wait(self, _):
        async with loops.cancel_scope(0.0005):
            await self.chance.choice(self.futures or [self.kit.device.signal(0)]).wait()

    async def run(self):
        weights = {self.launch: 16, self.graph: 3, self.copy: 4, self.fill: 3, self.wait: 1}
        weights |= {self.write: 1, self.read: 1, self.hold: 2, self.release: 1}
        stream = self.streams[0]
        for step in self.chance.choices(list(weights), list(weights.values()), k=STEPS):
            stream = stream if self.chance.random() < 0.4 else self.chance.choice(self.streams)
            await step(stream)
        await self.release(stream)
        assert np.array_equal([await buffer.download() for buffer in self.buffers], self.model)


@loops.each
@pytest.mark.parametrize("seed", range(6))
async def test_random_programs(backend, seed, monkeypatch):
    shrink_copies(monkeypatch, 64, 100)
    async with open_kit(backend, queues=QUEUES) as kit:
        await Program(kit, seed).run()


@loops.each
async def test_the_random_programs_notice_a_missing_dependency(monkeypatch):
    view_of = hs.Buffer.__getitem__

    def with_its_own_history(buffer, index):
        span = unwrap(view_of(buffer, index))
        place, kind = (span.address, span.nbytes), (span.shape, span.dtype)
        own = Span(span.engine, span.allocation, History(*place), *place, *kind)
        own.on_host = span.on_host
        return wrap(hs.Buffer, own, None)

    monkeypatch.setattr(hs.Buffer, "__getitem__", with_its_own_history)
    async with open_kit("cpu", queues=QUEUES) as kit:
        program = Program(kit, 0)
        with pytest.raises(AssertionError):
            await program.run()
        await program.release(None)


async def test_tracking_stays_cheap_with_ten_thousand_slices(kit):
    """Counted in the accesses on record, which a busy machine does not change."""
    buffer, total = await kit.ints(10_000), await kit.ints()
    slices = [buffer[index : index + 1] for index in range(10_000)]
    async with kit.device.open_stream() as one, kit.device.open_stream() as two:
        for turn in range(2):
            for index, part in enumerate(slices):
                await (one, two)[(index // 100 + turn) % 2].launch(kit["add"], part, 1, 1, **ONE)
        await one.wait_idle()
        await two.wait_idle()
        for _ in range(100):
            await one.launch(kit["mix"], total, buffer, 0, 1, **ONE)
    assert len(unwrap(buffer).history) < 10
    assert (await buffer.download() == 2).all()


async def test_readers_of_the_whole_and_of_slices_are_each_on_record_once(kit):
    table, go, out = await kit.ints(500), kit.device.signal(1), await kit.ints(500)
    for index in range(500):
        stream, mine = kit.device.open_stream(), out[index : index + 1]
        await stream.launch(kit["mix"], mine, table, 1, 1, **ONE, after=go)
        await stream.launch(kit["mix"], mine, table[index : index + 1], 2, 1, **ONE)
    assert len(unwrap(table).history) <= 2 * 500 + 1
    go.set(0)
    assert (await out.download() == 33).all()


async def test_finished_slices_are_forgotten(kit):
    out = await kit.ints(10_000)
    async with kit.device.open_stream() as stream:
        for index in range(len(out)):
            await stream.launch(kit["store"], out[index : index + 1], index, 1, **ONE)
    assert len(unwrap(out).history) < 3000
    assert np.array_equal(await out.download(), np.arange(10_000))


class TensorProgram(Program):
    """Some views are another library's tensors. Each step is a task, as such a launch may wait."""

    def __init__(self, kit, seed, tensors, group):
        super().__init__(kit, seed)
        self.tensors, self.group, self.running = tensors, group, 0
        self.buffers[0] = tensors.zeros(LENGTH)

    def view(self, length, *, apart_from=None):
        index, buffer, model = super().view(length, apart_from=apart_from)
        if index == 1 and self.chance.random() < 0.5:  # our own memory, which comes back
            start = (model.ctypes.data - self.model[1].ctypes.data) // 4
            buffer = self.lent[start : start + length]
        return index, buffer, model

    async def start(self, stream, queue):
        """Returns once the work has its place in the order."""

        async def call():
            await queue()
            self.running -= 1

        self.running, before = self.running + 1, unwrap(stream).accepted
        self.group.start_soon(call)
        with anyio.fail_after(60):
            while unwrap(stream).accepted == before:
                await anyio.lowlevel.checkpoint()

    async def launch(self, stream):
        (args, apply), options = self.draw_launch(), self.options()
        mix = self.kit["mix"]
        work = self.chance.choice(
            [
                lambda: stream.launch(mix, *args, grid=1, block=64, **options),
                lambda: stream.launch(mix.bind(*args, grid=1, block=64), **options),
            ]
        )
        await self.start(stream, work)
        apply()

    async def graph(self, stream):
        drawn, options = [self.draw_launch() for _ in range(3)], self.options()
        graph = self.kit.device.graph(self.kit["mix"].bind(*a, grid=1, block=64) for a, _ in drawn)
        await self.start(stream, lambda: stream.launch(graph, **options))
        for _, apply in drawn:
            apply()

    async def copy(self, stream):
        n = self.length()
        (_, target, target_model), (_, source, source_model) = self.view(n), self.view(n)
        await self.start(stream, lambda: stream.copy(target, source))
        target_model[:] = source_model

    async def fill(self, stream):
        _, target, model = self.view(self.length())
        model[:] = value = self.chance.randrange(1000)
        await self.start(stream, lambda: stream.fill(target, value))

    async def abandon(self, stream):
        """A launch that never starts, and is cancelled."""
        never, out = self.kit.device.signal(1), self.buffers[0][:4]
        async with loops.cancel_scope(0.001):
            await stream.launch(self.kit["store"], out, -1, 4, grid=1, block=4, after=never)

    async def theirs(self, stream):
        """Once our calls have returned, the library reads and writes with no wait of ours."""
        await self.release(stream)
        await until(lambda: not self.running)
        assert self.buffers[0].tolist() == list(self.model[0])
        self.model[0, :12] = value = self.chance.randrange(1000)
        self.tensors.fill(self.buffers[0][:12], value)

    async def run(self):
        await self.buffers[1].wait_idle()
        self.lent = self.tensors.from_dlpack(self.buffers[1])
        weights = {self.launch: 16, self.graph: 3, self.copy: 4, self.fill: 3, self.abandon: 1}
        weights |= {self.hold: 1, self.release: 2, self.theirs: 2}
        for step in self.chance.choices(list(weights), list(weights.values()), k=STEPS // 2):
            await step(self.chance.choice(self.streams))
        await self.theirs(None)
        for buffer, model in zip(self.buffers[1:], self.model[1:], strict=True):
            assert np.array_equal(await buffer.download(), model)


@pytest.fixture(params=["cpu", "cuda", "fake"])
def tensors(request):
    """A backend, and a library of tensors on it."""
    if (name := request.param) == "fake":
        name = request.getfixturevalue("fake_driver")
        with Library() as library, library.on(library.stream()):
            yield SimpleNamespace(
                backend=name,
                zeros=lambda count: library.tensor([0] * count),
                fill=lambda tensor, value: tensor.fill(value),
                from_dlpack=library.from_dlpack,
            )
        return
    torch = pytest.importorskip("torch")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no NVIDIA GPU")
    yield SimpleNamespace(
        backend=name,
        zeros=lambda count: torch.zeros(count, dtype=torch.int32, device=name),
        fill=torch.Tensor.fill_,
        from_dlpack=torch.from_dlpack,
    )


@loops.each
@pytest.mark.parametrize("seed", range(3))
async def test_random_programs_with_tensors(tensors, seed):
    async with open_kit(tensors.backend, queues=QUEUES) as kit, anyio.create_task_group() as group:
        with kit:
            await TensorProgram(kit, seed, tensors, group).run()
