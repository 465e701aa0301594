"""The pipeline's request, which every launcher runs: a frame, eight launches and a summary."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

K = TypeVar("K")

BLOCK = 256
KERNELS = ("decode", "smooth", "peak", "trough", "contrast", "fold")

# All in integers, so that an answer is exact. Every item has a part in it.
SOURCE = r"""
typedef unsigned short level;

#define THREAD (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS (int)(gridDim.x * blockDim.x)
#define ITEMS(i) for (int i = THREAD; i < n; i += THREADS)

static __device__ int at(const level* in, int i, int n) { return i >= 0 && i < n ? in[i] : 0; }

extern "C" __global__ void decode(const unsigned char* in, level* out, int n) {
    ITEMS(i) out[i] = in[i] * in[i];
}
extern "C" __global__ void smooth(const level* in, level* out, int n) {
    ITEMS(i) out[i] = (at(in, i - 1, n) + in[i] + at(in, i + 1, n)) / 3;
}
extern "C" __global__ void peak(const level* in, level* out, int n) {
    ITEMS(i) out[i] = max(at(in, i - 2, n), at(in, i + 2, n));
}
extern "C" __global__ void trough(const level* in, level* out, int n) {
    ITEMS(i) out[i] = min(at(in, i - 3, n), at(in, i + 3, n));
}
extern "C" __global__ void contrast(const level* high, const level* low, level* out, int n) {
    ITEMS(i) out[i] = high[i] > low[i] ? high[i] - low[i] : 0;
}
extern "C" __global__ void fold(const level* in, level* out, int n) {
    unsigned sum = 0;
    ITEMS(i) sum += in[i];
    out[THREAD] = (level)sum;
}"""


@dataclass(frozen=True)
class Frame:
    """What a request brings, and the bytes of the summary that it must get."""

    array: NDArray[np.uint8]
    answer: bytes


def padded(length: int) -> int:
    """The items of a plane that holds a frame of this length."""
    return -(-length // BLOCK) * BLOCK


def reference(array: NDArray[np.uint8]) -> NDArray[np.uint16]:
    def moved(values: NDArray[Any], by: int) -> NDArray[Any]:
        return np.pad(values, 3)[3 + by :][: len(values)]

    decoded = array.astype(np.int32) ** 2
    smooth = (moved(decoded, -1) + decoded + moved(decoded, 1)) // 3
    peak = np.maximum(moved(smooth, -2), moved(smooth, 2))
    trough = np.minimum(moved(smooth, -3), moved(smooth, 3))
    contrast = np.pad(np.maximum(peak - trough, 0), (0, padded(len(array)) - len(array)))
    return np.asarray(contrast.reshape(-1, BLOCK).sum(axis=0)).astype(np.uint16)


def make_frames(lengths: Iterable[int]) -> list[Frame]:
    chance = np.random.default_rng(0)
    arrays = (chance.integers(0, 256, length, np.uint8) for length in lengths)
    return [Frame(array, reference(array).tobytes()) for array in arrays]


def scratch(empty: Callable[[int, Any], K], length: int) -> list[K]:
    """Three planes, and the summary."""
    return [empty(items, np.uint16) for items in (*[padded(length)] * 3, BLOCK)]


def launches(
    kernels: Mapping[str, K],
    buffers: Iterable[Any],
    length: int,
    scalar: Callable[[int], Any] = int,
) -> list[tuple[K, int, tuple[Any, ...]]]:
    """Each launch's kernel, groups and arguments. The buffers are the frame, then `scratch`."""
    frame, a, b, c, summary = buffers
    n, groups = scalar(length), min(padded(length) // BLOCK, 1024)
    many, few, fold = min(groups, 256), min(groups, 16), kernels["fold"]
    return [
        (kernels["decode"], groups, (frame, a, n)),
        (kernels["smooth"], groups, (a, b, n)),
        (kernels["peak"], groups, (b, a, n)),
        (kernels["trough"], groups, (b, c, n)),
        (kernels["contrast"], groups, (a, c, b, n)),
        (fold, many, (b, a, n)),
        (fold, few, (a, c, scalar(many * BLOCK))),
        (fold, 1, (c, summary, scalar(few * BLOCK))),
    ]
