"""CuPy as the peer for chains, waits and copies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

import hsastream as hs
from hsastream.bench.heats import Action
from hsastream.bench.workload import BLOCK, GAIN, GROUPS, ITEMS, OFFSET, SOURCE, links


class CuPy:
    name = "CuPy"
    method = f"CuPy {cupy.__version__}: RawKernel with prepared scalars, on a non-blocking stream"
    upload_ways = ("asarray", "empty and set")

    def __init__(self, device: hs.Device) -> None:
        cupy.cuda.Device(device.index).use()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        self.wait = self._stream.synchronize
        self._module = cupy.RawModule(code=SOURCE)
        self._weights, *self._buffers = (cupy.zeros(ITEMS, np.float32) for _ in range(3))

    def spin(self, ticks: int) -> Action:
        return partial(self._module.get_function("spin"), (1,), (1,), (np.int64(ticks),))

    def chain(self, length: int, ticks: int) -> Callable[[int], None]:
        plan = [
            (self._module.get_function(name), x, y, np.int32(place))
            for name, x, y, place in links(length, *self._buffers)
        ]
        grid, block, w = (GROUPS,), (BLOCK,), self._weights
        gain, offset, n = np.float32(GAIN), np.float32(OFFSET), np.int32(ITEMS)
        duration = np.int64(ticks)

        def issue(step: int) -> None:
            current = np.int32(step)
            for kernel, x, y, place in plan:
                kernel(grid, block, (x, w, y, gain, offset, n, current, place, duration))

        return issue

    def graph(self, length: int, ticks: int) -> Action:
        issue = self.chain(length, ticks)
        issue(0)  # loads the kernels before the capture
        self.wait()
        self._stream.begin_capture()
        try:
            issue(0)
        finally:
            graph = self._stream.end_capture()
        return partial(graph.launch, self._stream)

    def upload(self, array: Any, way: str) -> Action:
        """`asarray` goes through CuPy's pinned memory, and `set` through the driver's."""

        def asarray() -> None:
            cupy.asarray(array)
            self.wait()

        def empty_and_set() -> None:
            cupy.empty(array.shape, array.dtype).set(array)
            self.wait()

        return asarray if way == "asarray" else empty_and_set

    def download(self, array: Any) -> Callable[[], Any]:
        return cupy.asarray(array).get
