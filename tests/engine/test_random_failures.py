"""Promises 4 and 6: random programs in which some work faults, raises or times out.

How far a failure spreads depends on timing, so the model does not predict it. It takes each
future's outcome, in the order queued, and checks that no success was false, that each failure had a
cause, and that exactly the bytes that failed work should have written now raise.
"""

import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
import numpy as np
import pytest

import hsastream as hs
from hsastream.engine import faults, order, queues
from hsastream.native._launch import unwrap
from tests import loops
from tests.kit import ONE, open_kit

EXTRA = r"""
__global__ void say(int* out) { printf("hello\n"); }
"""
GLOBAL = r"""
__device__ int state;
__global__ void step(int salt) { state = (int)((unsigned)state * 31u + salt); }
"""
CELLS, STREAMS, ROUNDS, STEPS = 8, 5, 12, 25
COUNTER, STATE = 2 * CELLS, 2 * CELLS + 1  # the model's cells, after those of the two buffers
FAILURES = (hs.KernelFault, hs.Discarded, ZeroDivisionError)


@dataclass
class Work:
    future: hs.Future
    writes: list[int]
    apply: Callable[[np.ndarray], object]  # gives what it writes, from all the cells
    reads: list[int] = field(default_factory=list)
    kind: str = "launch"  # or "overwrites", "unordered" or "failing"
    after: list[hs.Future] = field(default_factory=list)


class Program:
    def __init__(self, kit, say, module, seed):
        self.kit, self.device, self.chance = kit, kit.device, random.Random(seed)
        self.say, self.step, self.state = say, module["step"], module.variable("state", np.int32)
        self.buffers = [self.device.zeros(CELLS, np.int32, where) for where in ("device", "host")]
        self.counter = self.device.zeros(1, np.int32)
        self.values = np.ma.zeros(STATE + 1, np.int32)  # masked where a kernel read spoiled bytes
        self.spoiled, self.outcomes = set(), set()

    def open_stream(self):
        return self.device.open_stream(on_print=lambda _: 1 / 0)

    def part(self, index, n):
        start = self.chance.randrange(CELLS - n + 1)
        cells = [index * CELLS + start + offset for offset in range(n)]
        return self.buffers[index][start : start + n], cells

    def pair(self):
        n, index = self.chance.randint(1, 3), self.chance.randrange(2)
        return *self.part(index, n), *self.part(1 - index, n)

    async def launch(self, stream, kernel, args, writes, apply, **facts):
        after, signals, roll = [], [], self.chance.random()
        if roll < 0.1 and self.log:
            after = [self.chance.choice(self.log).future]
        elif roll < 0.25:
            self.signals += (signals := [self.device.signal(1)])
        block = 4 if kernel is self.kit["mix"] else 1
        if self.chance.random() < 0.3:
            bound = kernel.bind(*args, grid=1, block=block)
            future = await stream.launch(
                self.chance.choice([bound, self.device.graph([bound])]), after=after + signals
            )
        else:
            future = await stream.launch(kernel, *args, grid=1, block=block, after=after + signals)
        self.log.append(Work(future, writes, apply, after=after, **facts))

    async def mix(self, stream):
        (out, writes, source, reads), salt = self.pair(), self.chance.randrange(100)
        args = out, source, salt, len(out)
        await self.launch(
            stream,
            self.kit["mix"],
            args,
            writes,
            lambda v: v[writes] * 31 + v[reads] + salt,
            reads=reads,
        )

    async def change_global(self, stream):
        salt = self.chance.randrange(100)
        await self.launch(stream, self.step, [salt], [STATE], lambda v: v[[STATE]] * 31 + salt)

    async def count(self, stream):
        args, tally = (hs.unordered(self.counter), 0), self.kit["tally"]
        await self.launch(
            stream, tally, args, [COUNTER], lambda v: v[[COUNTER]] + 1, kind="unordered"
        )

    async def fail(self, stream):
        traps = [] if self.device.backend == "cuda" else [self.kit["trap_writing"]]
        out, writes, _, _ = self.pair()
        kernel = self.chance.choice([self.say, *traps])
        await self.launch(stream, kernel, [out], writes, lambda v: v[writes], kind="failing")

    async def copy(self, stream):
        out, writes, source, reads = self.pair()
        future = await stream.copy(out, source)
        self.log.append(Work(future, writes, lambda v: v[reads], reads, "overwrites"))

    async def overwrite(self, stream):
        targets = [self.pair()[:2]] * 3 + [(self.counter, [COUNTER]), (self.state, [STATE])]
        (out, writes), value = self.chance.choice(targets), self.chance.randrange(1000)
        if (roll := self.chance.random()) < 0.3:
            future = await stream.fill(out, value)
        elif roll < 0.6:
            future = await self.kit.store(stream, hs.output(out), value)
        else:
            future = await stream.copy(out, np.full(out.shape, value, np.int32))
        self.log.append(Work(future, writes, lambda _: value, kind="overwrites"))

    async def time_out(self, stream):
        async with loops.cancel_scope(0):
            async with stream:
                await anyio.sleep_forever()
        self.timed_out[stream] = len(self.log)
        self.streams[self.streams.index(stream)] = self.open_stream()

    async def release(self, _):
        while self.signals:
            self.signals.pop().set(0)
        await anyio.sleep(0.001)

    def weights(self):
        weights = {self.mix: 8, self.change_global: 4, self.count: 4, self.copy: 3}
        return weights | {self.overwrite: 8, self.fail: 1, self.time_out: 1, self.release: 1}

    async def play_round(self):
        self.log, self.signals, self.timed_out = [], [], {}
        self.streams = [self.open_stream() for _ in range(STREAMS)]
        if self.chance.random() < 0.3:
            self.counter, self.values[COUNTER] = self.device.zeros(1, np.int32), 0
            self.spoiled.discard(COUNTER)
        weights = self.weights()
        try:
            for step in self.chance.choices(list(weights), list(weights.values()), k=STEPS):
                await step(self.chance.choice(self.streams))
        finally:
            await self.release(None)
        failed = set()
        for work in self.log:
            try:
                await work.future
            except FAILURES as error:
                failed.add(work.future)
                self.outcomes.add(type(error))
        for stream in self.streams:
            with contextlib.suppress(*FAILURES):
                async with stream:
                    pass
        self.judge(failed)
        await self.compare()

    def judge(self, failed):
        failing_streams = set()
        for index, work in enumerate(self.log):
            stream = work.future.stream
            must = bool(self.spoiled & {*work.reads} or failed & {*work.after})
            must |= work.kind == "failing" and stream not in self.timed_out
            may = stream in failing_streams or stream in self.timed_out or work.kind == "failing"
            if self.spoiled & {*work.writes} and work.kind != "overwrites":
                # An unordered launch does not wait to hear how the others went.
                must, may = must or work.kind != "unordered", True
            if work.future in failed:
                assert must or may, f"step {index} failed for no reason: {work}"
                failing_streams.add(stream)
                self.spoiled |= {*work.writes}
                self.values[work.writes] = np.ma.masked
            else:
                assert not must, f"step {index} succeeded falsely: {work}"
                self.values[work.writes] = work.apply(self.values)
                if work.kind != "unordered":
                    self.spoiled -= {*work.writes}

    async def compare(self):
        cells = [buffer[i : i + 1] for buffer in self.buffers for i in range(CELLS)]
        for index, cell in enumerate([*cells, self.counter, self.state]):
            try:
                value = (await cell.download()).item()
            except FAILURES:
                assert index in self.spoiled, f"cell {index} raises, but was written"
            else:
                assert index not in self.spoiled, f"cell {index} is spoiled, but gave {value}"
                assert self.values[index] is np.ma.masked or self.values[index] == value, index


class Recalling(Program):
    """Piles work up behind gates, so that streams time out with more in a ring than is kept."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gates = []

    async def pile_up(self, stream):
        self.gates.append(gate := await self.kit.hold(stream))
        self.log.append(Work(gate.future, [], lambda _: 0))
        for _ in range(self.chance.randrange(10, 24)):
            self.log.append(Work(await stream.launch(self.kit["nothing"], **ONE), [], lambda _: 0))
        for _ in range(4):
            await self.chance.choice([self.mix, self.copy, self.overwrite])(stream)
            await self.chance.choice([self.mix, self.overwrite])(self.chance.choice(self.streams))
        await self.time_out(stream)

    async def release(self, _):
        while self.gates:
            self.gates.pop().open()
        await super().release(None)

    def weights(self):
        return super().weights() | {self.pile_up: 2, self.release: 2}


async def play(backend, seed, kind=Program):
    async with open_kit(backend, queues=3) as kit:
        say = (await kit.device.compile(EXTRA))["say"]
        program = kind(kit, say, await kit.device.compile(GLOBAL), seed)
        for _ in range(ROUNDS):
            await program.play_round()
    return program.outcomes


@loops.each
@pytest.mark.parametrize("seed", range(6))
async def test_random_programs_with_failures(backend, seed):
    assert await play(backend, seed), "nothing failed, so the seed tests too little"


@pytest.mark.loops("trio")
@pytest.mark.parametrize("seed", range(3))
async def test_random_programs_with_recalls(backend, seed, monkeypatch):
    stops, handle = [], faults.handle_stop
    monkeypatch.setattr(faults, "handle_stop", lambda *where: stops.append(handle(*where)))
    monkeypatch.setattr(order, "KEPT_TASKS", 1)
    monkeypatch.setattr(queues, "RECALL_SECONDS", 0)
    await play(backend, seed, Recalling)
    assert stops, "nothing was recalled, so the seed tests too little"


@loops.each
async def test_the_model_notices_a_failure_that_is_forgotten(monkeypatch):
    view_of = hs.Buffer.__getitem__

    def forgetful(buffer, index):
        span = unwrap(view := view_of(buffer, index))
        span.history.forget_failures(span.address, span.nbytes)
        return view

    monkeypatch.setattr(hs.Buffer, "__getitem__", forgetful)
    with pytest.raises(AssertionError, match=r"succeeded falsely|is spoiled"):
        await play("cpu", 0)
