"""What a request costs the event loop, against its launches alone."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from hsastream import Buffer, Device, Kernel, Stream
from hsastream.bench.heats import Heat
from hsastream.bench.racing import Contender
from hsastream.runtime import loops

LAUNCHES, CLIENTS, REQUESTS, ITEMS = 10, 64, 16, 32
SOURCE = """
extern "C" __global__ void scale(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i];
}"""


class _Client:
    """Its kernels are tiny, so that the loop has little to wait for."""

    def __init__(self, scale: Kernel) -> None:
        self._scale, self._device = scale, scale.module.device
        self._array = np.ones(ITEMS, np.float32)
        self.stream = self._device.open_stream()
        self._x, self._y = (self._device.zeros(ITEMS, np.float32) for _ in range(2))

    async def _launch(self, stream: Stream, x: Buffer, y: Buffer) -> None:
        scale = self._scale
        for _ in range(LAUNCHES):
            await stream.launch(scale, 2.0, x, y, ITEMS, grid=1, block=ITEMS)

    def launches(self) -> Awaitable[None]:
        return self._launch(self.stream, self._x, self._y)

    async def plain(self) -> None:
        await self.stream.copy(self._x, self._array)
        await self._launch(self.stream, self._x, self._y)
        await self._y.download()

    async def afresh(self) -> None:
        x, y = await self._device.upload(self._array), self._device.empty(ITEMS, np.float32)
        async with self._device.open_stream() as stream:
            await self._launch(stream, x, y)
            await y.download()


async def request_cost(device: Device, *, quick: bool = False) -> Heat:
    scale = (await device.compile(SOURCE))["scale"]
    clients = [_Client(scale) for _ in range(2 if quick else CLIENTS)]

    def timed(request: Callable[[_Client], Awaitable[None]]) -> Contender:
        async def repeat(client: _Client, count: int) -> None:
            for _ in range(count):
                await request(client)

        async def contender(count: int) -> float:
            start = time.thread_time()
            await loops.current().run_all([partial(repeat, each, count) for each in clients])
            spent = time.thread_time() - start
            for client in clients:
                await client.stream.wait_idle()
            return spent / len(clients)

        return contender

    contenders = {
        "its launches alone": timed(_Client.launches),
        "with an upload and a download": timed(_Client.plain),
        "and a new stream and buffers": timed(_Client.afresh),
    }
    title = f"The event loop's processor time for a request of {LAUNCHES} launches"
    return Heat(title, contenders, 1 if quick else REQUESTS)
