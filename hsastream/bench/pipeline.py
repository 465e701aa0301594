"""Many clients at once. Each request is an upload, eight launches and a small download."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hsastream import Device, Kernel
from hsastream.bench.frames import BLOCK, KERNELS, SOURCE, launches, make_frames, scratch
from hsastream.bench.heats import Attempt, Heat
from hsastream.bench.racing import Contender
from hsastream.bench.traffic import Handler, Load, run_clients, scored

SECONDS = 0.04
_SMALL, _LARGE = 16 << 10, 2 << 20
_CHANGING = [1000 + (turn * 12 % 31) * 2111 for turn in range(31)]


class Rival(Protocol):
    """Another launcher, with the kernels of `frames`."""

    method: str  # its version, and how it is called

    def contenders(self, load: Load) -> Mapping[str, Contender]: ...


class Pipeline:
    """Our side. Each form gives the handler of one client, for frames of up to a length."""

    def __init__(self, device: Device, kernels: Mapping[str, Kernel]) -> None:
        self.device, self._kernels = device, kernels

    @classmethod
    async def make(cls, device: Device) -> Pipeline:
        module = await device.compile(SOURCE)
        return cls(device, {name: module[name] for name in KERNELS})

    def plain(self, longest: int) -> Handler:
        device, kernels = self.device, self._kernels
        stream, frame = device.open_stream(), device.empty(longest, np.uint8)
        buffers = [frame, *scratch(device.empty, longest)]
        whole = frame, launches(kernels, buffers, longest)

        async def handle(array: NDArray[Any]) -> NDArray[Any]:
            n = len(array)
            target, plan = whole if n == longest else (frame[:n], launches(kernels, buffers, n))
            await stream.copy(target, array)
            for kernel, groups, args in plan:
                await stream.launch(kernel, *args, grid=groups, block=BLOCK)
            return await buffers[-1].download()

        return handle

    def afresh(self, longest: int) -> Handler:
        device, kernels = self.device, self._kernels

        async def handle(array: NDArray[Any]) -> NDArray[Any]:
            buffers = [await device.upload(array), *scratch(device.empty, len(array))]
            async with device.open_stream() as stream:
                for kernel, groups, args in launches(kernels, buffers, len(array)):
                    await stream.launch(kernel, *args, grid=groups, block=BLOCK)
                return await buffers[-1].download()

        return handle

    def graph(self, longest: int) -> Handler:
        """Both copies are in the graph, so the frame is first written to pinned memory."""
        device = self.device
        stream, frame = device.open_stream(), device.empty(longest, np.uint8)
        buffers = [frame, *scratch(device.empty, longest)]
        source, result = device.empty_like(frame, "host"), device.empty_like(buffers[-1], "host")
        plan = launches(self._kernels, buffers, longest)
        bound = [kernel.bind(*args, grid=groups, block=BLOCK) for kernel, groups, args in plan]
        graph = device.graph(
            [device.bind_copy(frame, source), *bound, device.bind_copy(result, buffers[-1])]
        )
        pinned, summary = np.asarray(source), np.asarray(result)

        async def handle(array: NDArray[Any]) -> NDArray[Any]:
            pinned[:] = array
            await stream.run(graph)
            return summary

        return handle

    def contenders(self, load: Load) -> dict[str, Contender]:
        forms = {"hsastream": self.plain, "hsastream, new stream and buffers": self.afresh}
        if load.one_length:  # a graph's geometry is fixed
            forms["hsastream, a graph"] = self.graph
        return {name: Attempt(_serving, form, load) for name, form in forms.items()}


def _serving(form: Callable[[int], Handler], load: Load) -> Contender:
    return scored(load, partial(run_clients, [form(load.longest) for _ in range(load.clients)]))


def heats(ours: Pipeline, rival: Rival | None, *, quick: bool = False) -> Iterator[Heat]:
    # A few cores need milliseconds for a large frame, so more clients only lengthen the round.
    large = (2,) if ours.device.limits.compute_units <= 16 else (8, 64)
    cases: list[tuple[str, list[int], tuple[int, ...]]] = [
        ("16 KiB", [_SMALL] * 5, (1, 4, 16, 64, 256)),
        ("2 MiB", [_LARGE] * 3, large),
        ("1 to 63 KiB", _CHANGING, (64,)),
    ]
    if quick:
        cases = [("1 KiB", [1 << 10] * 3, (2,))]
    for label, lengths, counts in cases:
        frames = make_frames(lengths)
        for clients in counts:
            load = Load(frames, clients, 0 if quick else SECONDS)
            contenders = ours.contenders(load) | dict(rival.contenders(load) if rival else {})
            who = "1 client" if clients == 1 else f"{clients} clients"
            yield Heat(f"A request of {label}, with {who}", contenders, 1)
