"""A chain like a model's: seven kernels in turn, nine arguments, and a wait after each step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hsastream import Device, Graph
from hsastream.bench.heats import Attempt, Heat, Peer, divided, repeating
from hsastream.bench.racing import Contender
from hsastream.bench.workload import BLOCK, GAIN, GROUPS, ITEMS, OFFSET, Workload, links

LENGTH, STEPS = 77, 40
MICROSECONDS = (0, 2, 8)


class Chain:
    """Our side, on a stream and buffers of its own. Its contenders count steps."""

    def __init__(self, work: Workload, length: int, ticks: int) -> None:
        device = work.module.device
        self.stream = device.open_stream()
        self._device: Device = device
        self._ticks = ticks
        self._weights, *self.buffers = (device.zeros(ITEMS, np.float32) for _ in range(3))
        self._links = [
            (work.module[name], given, out, place)
            for name, given, out, place in links(length, *self.buffers)
        ]

    async def steps(self, count: int) -> None:
        stream, w, ticks = self.stream, self._weights, self._ticks
        for step in range(count):
            for kernel, x, y, at in self._links:
                last = await stream.launch(
                    kernel, x, w, y, GAIN, OFFSET, ITEMS, step, at, ticks, grid=GROUPS, block=BLOCK
                )
            await last

    async def steps_keeping_futures(self, count: int) -> None:
        stream, w, ticks = self.stream, self._weights, self._ticks
        for step in range(count):
            futures = [
                await stream.launch(
                    kernel, x, w, y, GAIN, OFFSET, ITEMS, step, at, ticks, grid=GROUPS, block=BLOCK
                )
                for kernel, x, y, at in self._links
            ]
            await futures[-1]

    def graph(self) -> Graph:
        """Step 0."""
        w, ticks = self._weights, self._ticks
        bound = [
            kernel.bind(x, w, y, GAIN, OFFSET, ITEMS, 0, at, ticks, grid=GROUPS, block=BLOCK)
            for kernel, x, y, at in self._links
        ]
        return self._device.graph(bound)


def _eager(peer: Peer, ticks: int) -> Contender:
    issue, wait = peer.chain(LENGTH, ticks), peer.wait

    async def steps(count: int) -> None:
        for step in range(count):
            issue(step)
            wait()

    return divided(steps, LENGTH)


def _replayed(peer: Peer, ticks: int) -> Contender:
    return divided(repeating(peer.graph(LENGTH, ticks), peer.wait), LENGTH)


def heats(work: Workload, peer: Peer | None, *, quick: bool = False) -> Iterator[Heat]:
    for microseconds in MICROSECONDS:
        ticks = work.ticks(microseconds)
        chain = Chain(work, LENGTH, ticks)
        contenders = {
            "hsastream": divided(chain.steps, LENGTH),
            "hsastream, keeping every future": divided(chain.steps_keeping_futures, LENGTH),
        }
        if peer is not None:
            contenders[f"{peer.name}, one by one"] = Attempt(_eager, peer, ticks)
            contenders[f"{peer.name}, a fixed graph"] = Attempt(_replayed, peer, ticks)
        kind = f"A kernel of {microseconds} µs" if microseconds else "An empty kernel"
        yield Heat(f"{kind} in a chain of {LENGTH}", contenders, 1 if quick else STEPS)
