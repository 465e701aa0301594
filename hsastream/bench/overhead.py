"""What a launch costs on this machine: a four-argument kernel, with every check on."""

from __future__ import annotations

import time

import numpy as np

from hsastream import Device, Kernel
from hsastream.bench.heats import Heat
from hsastream.bench.racing import Contender

SAXPY = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}"""
ITEMS = 32
BATCH = 512  # fits any launcher's queue, so that the host's cost leaves the device out


class Launcher:
    """The ways to launch, each on one stream and buffers of its own."""

    def __init__(self, saxpy: Kernel) -> None:
        device = saxpy.module.device
        self.saxpy, self.stream = saxpy, device.open_stream()
        self.x, self.y = (device.zeros(ITEMS, np.float32) for _ in range(2))
        self.bound = saxpy.bind(2.0, self.x, self.y, ITEMS, grid=1, block=ITEMS)

    @classmethod
    async def make(cls, device: Device) -> Launcher:
        return cls((await device.compile(SAXPY))["saxpy"])

    async def issue(self, count: int) -> None:
        stream, saxpy, x, y = self.stream, self.saxpy, self.x, self.y
        for factor in map(float, range(count)):
            await stream.launch(saxpy, factor, x, y, ITEMS, grid=1, block=ITEMS)

    async def issue_bound(self, count: int) -> None:
        stream, bound = self.stream, self.bound
        for _ in range(count):
            await stream.launch(bound)

    async def round_trips(self, count: int) -> None:
        stream, saxpy, x, y = self.stream, self.saxpy, self.x, self.y
        for _ in range(count):
            await (await stream.launch(saxpy, 2.0, x, y, ITEMS, grid=1, block=ITEMS))

    def to_completion(self, issue: Contender) -> Contender:
        async def contender(count: int) -> None:
            await issue(count)
            await self.stream.wait_idle()

        return contender

    def host_cost(self, issue: Contender) -> Contender:
        async def contender(count: int) -> float:
            total = 0.0
            for done in range(0, count, BATCH):
                start = time.perf_counter()
                await issue(min(BATCH, count - done))
                total += time.perf_counter() - start
                await self.stream.wait_idle()
            return total

        return contender


async def launch_overhead(device: Device, *, quick: bool = False) -> Heat:
    ours = await Launcher.make(device)
    contenders = {
        "launch, host cost": ours.host_cost(ours.issue),
        "bound launch, host cost": ours.host_cost(ours.issue_bound),
        "launch, through to completion": ours.to_completion(ours.issue),
        "launch and await": ours.round_trips,
    }
    return Heat("Launch overhead", contenders, 8 if quick else 4 * BATCH)
