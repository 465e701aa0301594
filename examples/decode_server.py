"""A small transformer behind aiohttp, with continuous batching, and 64 clients that use it.

One graph is a whole step of the batch. It holds our own kernels (`decode_server.hip`), a Triton
kernel and PyTorch's matrix products, all on PyTorch's tensors. The weights are random.

`POST /generate` takes `{"prompt": [1, 2], "count": 8, "deadline": 0.5}` and gives the new tokens.
A request that runs out of time, or whose client goes away, gives up its slot at the next step.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from aiohttp import ClientSession, web

import hsastream as hs

KERNELS = Path(__file__).with_suffix(".hip")
LONGEST_DEADLINE = 60.0
LAST_PICK = -1  # in place of a token: the one that the slot's last step picked


@dataclass(frozen=True)
class Sizes:
    slots: int = 64
    layers: int = 4
    width: int = 512
    head: int = 64
    context: int = 128
    vocabulary: int = 4096

    def macros(self) -> list[str]:
        return [f"-D{name.upper()}={value}" for name, value in vars(self).items()]


TINY = Sizes(slots=4, layers=2, width=16, head=8, context=24, vocabulary=50)


class Model:
    """The weights, the KV cache and one step's activations."""

    def __init__(self, sizes: Sizes, place: str) -> None:
        self.sizes, generator = sizes, torch.Generator().manual_seed(0)
        slots, layers, width = sizes.slots, sizes.layers, sizes.width
        zeros = partial(torch.zeros, device=place)

        def weights(*shape: int) -> torch.Tensor:
            return (torch.randn(shape, generator=generator) / shape[-2] ** 0.5).to(place)

        self.words, self.places = weights(sizes.vocabulary, width), weights(sizes.context, width)
        self.to_qkv, self.to_out = weights(layers, width, 3 * width), weights(layers, width, width)
        self.up, self.down = weights(layers, width, 4 * width), weights(layers, 2 * width, width)
        self.to_logits = weights(width, sizes.vocabulary)
        self.keys, self.values = zeros(2, layers, slots, sizes.context * width)
        self.positions, self.picks = zeros(2, slots, dtype=torch.int32)
        self.x, self.normed, self.attended = zeros(3, slots, width)
        self.qkv, self.logits = zeros(slots, 3 * width), zeros(slots, sizes.vocabulary)
        self.wide, self.gated = zeros(slots, 4 * width), zeros(slots, 2 * width)


with contextlib.suppress(ImportError):  # the CPU does without
    import triton
    import triton.language as tl

    @triton.jit
    def swiglu(wide, out, columns: tl.constexpr):
        row, column = tl.program_id(0), tl.arange(0, columns)
        gate = tl.load(wide + 2 * row * columns + column)
        value = tl.load(wide + (2 * row + 1) * columns + column)
        tl.store(out + row * columns + column, gate * tl.sigmoid(gate) * value)


async def make_step(device: hs.Device, m: Model) -> hs.Graph:
    """A graph that takes every slot one position further."""
    sizes = m.sizes
    module = await device.compile(KERNELS, sizes.macros())
    inputs, outputs = hs.placeholder("inputs"), hs.placeholder("outputs")

    async def own(*args: object) -> list:
        """Tensors would work as they are, but then each replay is ordered with PyTorch's stream.
        Only the graph uses these from now on, so they become buffers on the same memory."""
        return [await device.from_dlpack(a) if torch.is_tensor(a) else a for a in args]

    async def kernel(name: str, *args: object, heads: int = 1) -> hs.Bound:
        return module[name].bind(*await own(*args), grid=(sizes.slots, heads), block=sizes.head)

    async def matmul(a, b, out, keep: int = 0) -> hs.External:
        """`out = keep * out + a @ b`, by cuBLAS."""
        reads, writes = await own(a, b), await own(out)
        return device.external(lambda _: out.addmm_(a, b, beta=keep), reads, writes, capture=True)

    wide, gated = await own(m.wide, m.gated)
    if device.backend == "cpu":  # Triton compiles only for GPUs
        a, b = m.wide.chunk(2, dim=1)
        gate = device.external(
            lambda _: torch.mul(a * a.sigmoid(), b, out=m.gated), reads=[wide], writes=[gated]
        )
    else:
        triton_kernel = hs.triton(swiglu, columns=2 * sizes.width)
        gate = await triton_kernel.bind(device, wide, gated, grid=sizes.slots)

    norm, heads = await kernel("rms_norm", m.x, m.normed), sizes.width // sizes.head
    step = [await kernel("embed", inputs, m.picks, m.words, m.places, m.positions, m.x)]
    for i, cache in enumerate(zip(m.keys, m.values, strict=True)):
        step += [
            norm,
            await matmul(m.normed, m.to_qkv[i], m.qkv),
            await kernel("attend", m.qkv, m.positions, *cache, m.attended, heads=heads),
            await matmul(m.attended, m.to_out[i], m.x, keep=1),
            norm,
            await matmul(m.normed, m.up[i], m.wide),
            gate,
            await matmul(m.gated, m.down[i], m.x, keep=1),
        ]
    step += [norm, await matmul(m.normed, m.to_logits, m.logits)]
    return device.graph([*step, await kernel("pick", m.logits, m.picks, outputs)])


class Decoder:
    """Runs steps. Two can be in flight, so it takes turns with two sets of pinned buffers."""

    def __init__(self, stream: hs.Stream, step: hs.Graph, slots: int) -> None:
        self.stream, turns = stream, []
        for _ in range(2):
            inputs, outputs = (stream.device.zeros(n * slots, np.int32, "host") for n in (2, 1))
            replay = step.bind(inputs=inputs, outputs=outputs)
            turns.append((replay, np.asarray(inputs), np.asarray(outputs)))
        self.turns = itertools.cycle(turns)

    async def start(self, given: list[int]):
        """Queues a step, and returns an async function that gives each slot's pick."""
        replay, inputs, outputs = next(self.turns)
        inputs[:] = given
        future = await self.stream.launch(replay)

        async def picks() -> list[int]:
            await future  # the loop serves its clients meanwhile
            return outputs.tolist()

        return picks


@dataclass
class Request:
    prompt: list[int]
    count: int
    answer: asyncio.Future[list[int]]  # cancelled by a deadline or a disconnect
    position: int = 0
    tokens: list[int] = field(default_factory=list)

    def needs_a_step(self) -> bool:
        return self.position < len(self.prompt) + self.count - 1 and not self.answer.done()


class Batcher:
    """Gives each free slot to a waiting request, at every step."""

    def __init__(self, decoder: Decoder, sizes: Sizes) -> None:
        self.decoder, self.sizes = decoder, sizes
        self.slots: list[Request | None] = [None] * sizes.slots
        self.waiting: deque[Request] = deque()
        self.arrived = asyncio.Event()

    async def generate(self, prompt: list[int], count: int) -> list[int]:
        if not all(type(token) is int and 0 <= token < self.sizes.vocabulary for token in prompt):
            raise ValueError(f"tokens are integers below {self.sizes.vocabulary}")
        if not (prompt and type(count) is int and 0 < count <= self.sizes.context - len(prompt)):
            raise ValueError(f"a prompt and its answer have 2 to {self.sizes.context} tokens")
        self.waiting.append(request := Request(prompt, count, asyncio.Future()))
        self.arrived.set()
        return await request.answer

    def plan(self) -> tuple[list[int], list[tuple[int, Request]]]:
        """Each slot's position and token, and the slots whose picks are part of an answer."""
        inputs, answering = [], []
        for slot, request in enumerate(self.slots):
            while not (request and request.needs_a_step()):
                request = self.slots[slot] = self.waiting.popleft() if self.waiting else None
                if request is None:
                    inputs += 0, 0
                    break
            else:
                at, prompt = request.position, request.prompt
                inputs += at, prompt[at] if at < len(prompt) else LAST_PICK
                request.position += 1
                if request.position >= len(prompt):
                    answering.append((slot, request))
        return inputs, answering

    async def run(self) -> None:
        """Keeps one step queued behind the one that is running, so the device never waits."""
        in_flight = deque()
        while True:
            inputs, answering = self.plan()
            if busy := any(self.slots):
                in_flight.append((await self.decoder.start(inputs), answering))
            if not in_flight:
                self.arrived.clear()
                await self.arrived.wait()
            elif len(in_flight) == 2 or not busy:
                wait_for_picks, answering = in_flight.popleft()
                picks = await wait_for_picks()
                for slot, request in answering:
                    request.tokens.append(picks[slot])
                    if len(request.tokens) == request.count and not request.answer.done():
                        request.answer.set_result(request.tokens)


async def handle(batcher: Batcher, request: web.Request) -> web.Response:
    try:
        body = await request.json()
        prompt, count = list(body["prompt"]), body["count"]
        async with asyncio.timeout(min(LONGEST_DEADLINE, body.get("deadline", LONGEST_DEADLINE))):
            return web.json_response(await batcher.generate(prompt, count))
    except TimeoutError:
        return web.Response(status=504, text="too slow")
    except (KeyError, TypeError, ValueError) as error:
        return web.Response(status=400, text=f"bad request: {error}")


@contextlib.asynccontextmanager
async def serving(batcher: Batcher):
    """Runs the server on a free port, and gives a client's session with it."""
    app = web.Application()
    app.router.add_post("/generate", partial(handle, batcher))
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    async with asyncio.TaskGroup() as group:
        batching = group.create_task(batcher.run())
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            async with ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as session:
                yield session
        finally:
            await runner.cleanup()
            batching.cancel()


def make_questions(sizes: Sizes, count: int) -> list[dict]:
    chance = random.Random(0)
    return [
        {
            "prompt": chance.choices(range(sizes.vocabulary), k=chance.randint(1, 8)),
            "count": chance.randint(sizes.context // 8, sizes.context // 2),
        }
        for _ in range(count)
    ]


async def ask(session: ClientSession, question: dict) -> list[int] | str:
    async with session.post("/generate", json=question) as response:
        return await response.json() if response.ok else await response.text()


async def ask_all(session: ClientSession, questions: list[dict], clients: int = 64) -> list:
    answers, unasked = [None] * len(questions), enumerate(questions)

    async def client() -> None:
        for number, question in unasked:
            answers[number] = await ask(session, question)

    await asyncio.gather(*(client() for _ in range(clients)))
    return answers


@contextlib.asynccontextmanager
async def open_decoder(device: hs.Device, sizes: Sizes):
    model = Model(sizes, "cpu" if device.backend == "cpu" else f"cuda:{device.index}")
    async with device.open_stream("decode") as stream:
        yield Decoder(stream, await make_step(device, model), sizes.slots)


async def main(sizes: Sizes, requests: int) -> None:
    questions = make_questions(sizes, requests)
    async with (
        hs.open_device() as device,
        open_decoder(device, sizes) as decoder,
        serving(Batcher(decoder, sizes)) as session,
    ):
        alone = await ask(session, questions[0])
        print("with no time:", await ask(session, questions[0] | {"deadline": 0}))
        with contextlib.suppress(TimeoutError):  # this client hangs up
            await asyncio.wait_for(ask(session, {"prompt": [1], "count": sizes.context - 1}), 0.002)
        start = time.perf_counter()
        answers = await ask_all(session, questions)
        rate = sum(map(len, answers)) / (time.perf_counter() - start)
        print(f"{requests} requests from 64 clients on {device.name}: {rate:,.0f} tokens/s")
        print("the same tokens alone and in a batch:", alone == answers[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a model that suits the CPU")
    asyncio.run(main(TINY, 64) if parser.parse_args().tiny else main(Sizes(), 2048))
