"""`examples/decode_server.py` against the same kernels in `torch.cuda.graph`, on an NVIDIA GPU.

The model, the batching, the server and the clients are the example's. Only the decoder differs.
PyTorch cannot await the GPU, so it runs with each of three ways to wait for a step.
"""

import asyncio
import itertools
import random
import statistics
import sys
import time
from pathlib import Path

import cupy
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line
from examples import decode_server as example

REQUESTS = 512
LAYERS = (4, 16)  # with few, Python's HTTP sets the pace, and with many, the GPU does


async def blocking(event: torch.cuda.Event) -> None:
    await asyncio.sleep(0)  # the loop's one turn in each step
    event.synchronize()


async def polling(event: torch.cuda.Event) -> None:
    await asyncio.sleep(0)
    while not event.query():
        await asyncio.sleep(0)


async def on_a_thread(event: torch.cuda.Event) -> None:
    await asyncio.get_running_loop().run_in_executor(None, event.synchronize)


def queue_step(module: cupy.RawModule, m: example.Model, inputs, outputs) -> None:
    sizes = m.sizes

    def kernel(name: str, *tensors: torch.Tensor, heads: int = 1) -> None:
        pointers = tuple(np.uint64(tensor.data_ptr()) for tensor in tensors)
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            module.get_function(name)((sizes.slots, heads), (sizes.head,), pointers)

    heads = sizes.width // sizes.head
    kernel("embed", inputs, m.picks, m.words, m.places, m.positions, m.x)
    for i in range(sizes.layers):
        kernel("rms_norm", m.x, m.normed)
        m.qkv.addmm_(m.normed, m.to_qkv[i], beta=0)
        kernel("attend", m.qkv, m.positions, m.keys[i], m.values[i], m.attended, heads=heads)
        m.x.addmm_(m.attended, m.to_out[i])
        kernel("rms_norm", m.x, m.normed)
        m.wide.addmm_(m.normed, m.up[i], beta=0)
        example.swiglu[(sizes.slots,)](m.wide, m.gated, columns=2 * sizes.width)
        m.x.addmm_(m.gated, m.down[i])
    kernel("rms_norm", m.x, m.normed)
    m.logits.addmm_(m.normed, m.to_logits, beta=0)
    kernel("pick", m.logits, m.picks, outputs)


class TorchDecoder:
    """It has a graph for each set of pinned buffers, so a step is one replay and one event."""

    def __init__(self, sizes: example.Sizes, wait) -> None:
        self.wait, self.model, turns = wait, example.Model(sizes, "cuda"), []
        self.module = cupy.RawModule(code=example.KERNELS.read_text(), options=(*sizes.macros(),))
        self.stream = torch.cuda.current_stream()
        for _ in range(2):
            pinned = [torch.zeros(n * sizes.slots, dtype=torch.int32).pin_memory() for n in (2, 1)]
            queue_step(self.module, self.model, *pinned)  # compiles, which a capture cannot
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                queue_step(self.module, self.model, *pinned)
            turns.append((graph, torch.cuda.Event(), *(each.numpy() for each in pinned)))
        self.turns = itertools.cycle(turns)

    async def start(self, given: list[int]):
        graph, event, inputs, outputs = next(self.turns)
        inputs[:] = given
        graph.replay()
        event.record(self.stream)

        async def picks() -> list[int]:
            await self.wait(event)
            return outputs.tolist()

        return picks


async def serve(decoder, sizes: example.Sizes, questions: list[dict]) -> tuple[list, float, float]:
    """The answers, the tokens a second, and the cores that the process kept busy."""
    async with example.serving(example.Batcher(decoder, sizes)) as session:
        await example.ask_all(session, questions[:64])  # opens the connections
        start, used = time.perf_counter(), time.process_time()
        answers = await example.ask_all(session, questions)
        seconds, used = time.perf_counter() - start, time.process_time() - used
    if not all(isinstance(answer, list) for answer in answers):
        sys.exit("a request was refused")
    return answers, sum(map(len, answers)) / seconds, used / seconds


async def step_time(decoder, sizes: example.Sizes, steps: int = 200) -> float:
    """With no server, and every slot at a typical position."""
    inputs = [sizes.context // 4, 1] * sizes.slots
    running, start = await decoder.start(inputs), time.perf_counter()
    for _ in range(steps):
        queued = await decoder.start(inputs)
        await running()
        running = queued
    await running()
    return (time.perf_counter() - start) / (steps + 1)


async def race(device: hs.Device, sizes: example.Sizes, rounds: int) -> None:
    questions, chance = example.make_questions(sizes, REQUESTS), random.Random(0)
    async with example.open_decoder(device, sizes) as ours:
        decoders = {"hsastream": ours}
        for wait in (blocking, polling, on_a_thread):
            name = f"torch.cuda.graph, {wait.__name__.replace('_', ' ')}"
            decoders[name] = TorchDecoder(sizes, wait)
        runs = {name: [] for name in decoders}
        for _ in range(rounds):
            for name in chance.sample(list(decoders), len(decoders)):
                runs[name].append(await serve(decoders[name], sizes, questions))
        steps = {name: await step_time(decoders[name], sizes) for name in decoders}
    print(f"{device.name}, {sizes}, {REQUESTS} requests from 64 clients")
    (expected, *_), our_rates, _ = zip(*runs["hsastream"], strict=True)
    for name, results in runs.items():
        answers, rates, cores = zip(*results, strict=True)
        if any(each != expected for each in answers):
            sys.exit(f"{name}: the tokens differ from those of hsastream's first round")
        print(
            f"{name:30} {statistics.median(rates):8,.0f} tokens/s "
            f"({min(rates):,.0f} to {max(rates):,.0f}), "
            f"ours is {statistics.median(our_rates) / statistics.median(rates):.2f}x, "
            f"{statistics.median(cores):.2f} cores, a step alone {steps[name] * 1e6:.0f} µs"
        )
    print(f"All gave the same {sum(map(len, expected)):,} tokens in every round.\n")


async def main() -> None:
    options = command_line(__doc__, rounds=9)
    if not options.device.startswith("cuda"):
        sys.exit("the rival is a CUDA graph: pass --device cuda")
    async with hs.open_device(options.device) as device:
        torch.cuda.set_device(device.index)
        cupy.cuda.Device(device.index).use()
        for layers in LAYERS:
            await race(device, example.Sizes(layers=layers), options.rounds)


if __name__ == "__main__":
    asyncio.run(main())
