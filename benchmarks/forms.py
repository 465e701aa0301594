"""The forms that a launch takes in real programs, each as a contender for `launch.py`."""

import itertools
import time
from collections.abc import Awaitable, Callable

import numpy as np

import hsastream as hs
from hsastream.bench.overhead import BATCH
from hsastream.bench.racing import Contender

SOURCE = r"""
struct Pair { float a; int n; };
extern "C" __global__ void plain(const float* x, float* y, float a, int n) {}
extern "C" __global__ void by_struct(const float* x, float* y, Pair pair) {}
extern "C" __global__ void by_vector(const float* x, float* y, int2 pair) {}
extern "C" __global__ void twelve(const float* a, const float* b, const float* c, float* d, int e,
                                  int f, int g, int h, float i, float j, long long k, double l) {}
extern "C" __global__ void may_print(const float* x, float* y, float a, int n) {
    if (n < 0) printf("%d\n", n);
}
extern "C" __global__ void may_assert(const float* x, float* y, float a, int n) { assert(n >= 0); }
"""


def _host_cost(issue: Callable[[int], Awaitable[hs.Future]]) -> Contender:
    async def contender(count: int) -> float:
        total = 0.0
        for done in range(0, count, BATCH):
            start = time.perf_counter()
            for index in range(min(BATCH, count - done)):
                last = await issue(index)
            total += time.perf_counter() - start
            await last
        return total

    return contender


async def forms(device: hs.Device) -> dict[str, Contender]:
    """The kernels are empty. The first form is the plainest."""
    module, stream, other = await device.compile(SOURCE), device.open_stream(), device.open_stream()
    k, by_struct, by_vector, twelve, may_print, may_assert = (
        module[name]
        for name in ("plain", "by_struct", "by_vector", "twelve", "may_print", "may_assert")
    )
    x, y, small = (device.zeros(size, np.float32) for size in (1 << 16, 1 << 16, 32))
    pair, signal = np.ones((), [("a", "f4"), ("n", "i4")])[()], device.signal(0)
    launch, counts = stream.launch, itertools.cycle(range(1, 5000))
    bound, earlier = k.bind(x, y, 2.0, 32, grid=1, block=32), await other.fill(small, 0)
    ways: dict[str, Callable[[int], Awaitable[hs.Future]]] = {
        "plain": lambda i: launch(k, x, y, 2.0, i, grid=1, block=32),
        "bound": lambda i: launch(bound),
        "a new grid and block": lambda i: launch(
            k, x, y, 2.0, i, grid=(1 + i % 3, 1), block=(1 + i // 3, 1)
        ),
        "a new count to cover": lambda i: launch(k, x, y, 2.0, i, grid=hs.cover(next(counts))),
        "a None pointer": lambda i: launch(k, None, y, 2.0, i, grid=1, block=32),
        "a struct": lambda i: launch(by_struct, x, y, pair, grid=1, block=32),
        "a vector": lambda i: launch(by_vector, x, y, (i, i), grid=1, block=32),
        "twelve arguments": lambda i: launch(
            twelve, x, x, x, y, i, 1, 2, 3, 0.5, 1.5, i, 2.5, grid=1, block=32
        ),
        "uses=": lambda i: launch(k, x, y, 2.0, i, grid=1, block=32, uses=[small]),
        "after=": lambda i: launch(k, x, y, 2.0, i, grid=1, block=32, after=[earlier]),
        "signal=": lambda i: launch(k, x, y, 2.0, i, grid=1, block=32, signal=signal),
        "a kernel that could print": lambda i: launch(may_print, x, y, 2.0, i, grid=1, block=32),
        "a kernel that could assert": lambda i: launch(may_assert, x, y, 2.0, i, grid=1, block=32),
        "a fill": lambda i: stream.fill(small, i),
        "a new output": lambda i: launch(
            k, x, device.empty(32, np.float32), 2.0, i, grid=1, block=32
        ),
        "a new slice, written": lambda i: launch(k, x, y[i : i + 32], 2.0, i, grid=1, block=32),
        "a new slice, read": lambda i: launch(k, x[i : i + 32], y, 2.0, i, grid=1, block=32),
        "two streams in turn": lambda i: (other if i & 1 else stream).launch(
            k, x, y, 2.0, i, grid=1, block=32
        ),
    }
    return {name: _host_cost(issue) for name, issue in ways.items()}
