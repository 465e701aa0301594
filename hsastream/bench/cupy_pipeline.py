"""CuPy as the pipeline's rival. It is imported only when it races."""

from __future__ import annotations

import asyncio
import importlib
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray

from hsastream import Device
from hsastream.bench.frames import BLOCK, KERNELS, SOURCE, launches, scratch
from hsastream.bench.heats import Attempt
from hsastream.bench.racing import Contender
from hsastream.bench.traffic import Load, Round, run_clients, scored
from hsastream.runtime import loops

_TO_DEVICE, _TO_HOST = 1, 2  # cudaMemcpyKind


class _Client:
    """A stream and buffers. Once `submit` has been called and the stream is done, see `summary`."""

    def __init__(self, kernels: Mapping[str, Any], longest: int, form: str) -> None:
        cupy, cupyx = map(importlib.import_module, ("cupy", "cupyx"))
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.summary: NDArray[Any] = cupyx.empty_pinned(BLOCK, np.uint16)
        self._kernels, self._copy = kernels, cupy.cuda.runtime.memcpyAsync
        self._buffers = [cupy.empty(longest, np.uint8), *scratch(cupy.empty, longest)]
        self._frame, self._handle = self._buffers[0].data.ptr, self.stream.ptr
        self._download = self.summary.ctypes.data, self._buffers[-1].data.ptr, self.summary.nbytes
        self._longest, self._whole = longest, self._plan(longest)
        self.submit: Callable[[NDArray[Any]], None] = self._direct
        if form != "plain":
            self._pinned = cupyx.empty_pinned(longest, np.uint8)
            self._source, self.submit = self._pinned.ctypes.data, self._staged
        if form == "graph":
            self._queue(self._source, longest)  # loads the kernels before the capture
            self.stream.synchronize()
            self.stream.begin_capture()
            try:
                self._queue(self._source, longest)
            finally:
                self._graph = self.stream.end_capture()
            self.submit = self._replay

    def _plan(self, length: int) -> list[tuple[Any, int, tuple[Any, ...]]]:
        return launches(self._kernels, self._buffers, length, np.int32)

    def _queue(self, source: int, length: int) -> None:
        self._copy(self._frame, source, length, _TO_DEVICE, self._handle)
        plan, block = self._whole if length == self._longest else self._plan(length), (BLOCK,)
        with self.stream:
            for kernel, groups, args in plan:
                kernel((groups,), block, args)
        self._copy(*self._download, _TO_HOST, self._handle)

    def _direct(self, array: NDArray[Any]) -> None:
        self._queue(array.ctypes.data, len(array))

    def _staged(self, array: NDArray[Any]) -> None:
        self._pinned[: len(array)] = array
        self._queue(self._source, len(array))

    def _replay(self, array: NDArray[Any]) -> None:
        self._pinned[:] = array
        self._graph.launch(self.stream)


def _wakeup() -> tuple[Callable[[], object], Awaitable[object]]:
    if loops.running_asyncio_loop() is None:
        event = trio.Event()
        return event.set, event.wait()
    future = asyncio.get_running_loop().create_future()
    return partial(future.set_result, None), future


async def _polling_task(clients: Sequence[_Client], score: Round) -> None:
    """The same tasks as ours, which one more task wakes."""
    loop, serving = loops.current(), True
    pending: dict[_Client, Callable[[], object]] = {}

    async def handle(client: _Client, array: NDArray[Any]) -> NDArray[Any]:
        client.submit(array)
        pending[client], woken = _wakeup()
        await woken
        return client.summary

    async def serve() -> None:
        nonlocal serving
        await run_clients([partial(handle, client) for client in clients], score)
        serving = False

    async def poll() -> None:
        while serving:
            for client in [each for each in pending if each.stream.done]:
                pending.pop(client)()
            await loop.checkpoint()

    await loop.run_all([serve, poll])


async def _polling_loop(clients: Sequence[_Client], score: Round) -> None:
    """No tasks, and nothing else runs meanwhile."""
    running = deque[Any]()
    for index, client in enumerate(clients):
        frame = next(frames := score.frames(index))
        client.submit(frame.array)
        running.append((client, frames, frame))
    while running:
        client, frames, frame = entry = running.popleft()
        if not client.stream.done:
            running.append(entry)
            continue
        score.check(frame, client.summary)
        if (following := next(frames, None)) is not None:
            client.submit(following.array)
            running.append((client, frames, following))


class CuPyPipeline:
    def __init__(self, device: Device) -> None:
        cupy = importlib.import_module("cupy")
        cupy.cuda.Device(device.index).use()
        self._module = cupy.RawModule(code=SOURCE)
        self._kernels = {name: self._module.get_function(name) for name in KERNELS}
        self.method = (
            f"CuPy {cupy.__version__}: RawKernel with prepared scalars and memcpyAsync, with a "
            "non-blocking stream, buffers and a pinned summary for each client"
        )

    def contenders(self, load: Load) -> dict[str, Contender]:
        def serving(form: str, drive: Callable[..., Awaitable[None]]) -> Contender:
            clients = [_Client(self._kernels, load.longest, form) for _ in range(load.clients)]
            return scored(load, partial(drive, clients))

        ways = {
            "CuPy, a polling task": ("plain", _polling_task),
            "CuPy, a bare loop": ("plain", _polling_loop),
            "CuPy, pinned staging, a bare loop": ("staged", _polling_loop),
        }
        if load.one_length:
            ways["CuPy, a graph, a polling task"] = "graph", _polling_task
            ways["CuPy, a graph, a bare loop"] = "graph", _polling_loop
        return {name: Attempt(serving, *way) for name, way in ways.items()}


def rival_for(device: Device) -> tuple[CuPyPipeline | None, str]:
    """CuPy if it can race here, and a line that says how it is called or why it is not."""
    if not device.arch.startswith("sm_"):
        return None, f"CuPy is left out: it races on NVIDIA GPUs, and this is {device.arch}"
    try:
        rival = CuPyPipeline(device)
    except Exception as error:
        return None, f"CuPy is left out: {type(error).__name__}: {error}"
    return rival, rival.method
