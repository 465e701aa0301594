"""CUB's collectives of a block give the same answers on every backend."""

from itertools import accumulate

import numpy as np
import pytest

from tests.compiler.test_language import run

SOURCE = """
#include <cub/cub.cuh>
#include <hipcub/block/block_scan.hpp>
constexpr int THREADS = X * Y;
// The last value that is not zero. It tells whether operands keep their order.
struct Latest {
    __device__ int operator()(int a, int b) const { return b ? b : a; }
};
struct Running {
    int total;
    __device__ int operator()(int more) { return (total += more) - more; }
};
struct Plus {
    __device__ int operator()(int a, int b) const { return a + b; }
};
extern "C" __global__ void collectives(const int *in, int *rows, int *totals) {
    using Load = cub::BlockLoad<int, X, 2, cub::BLOCK_LOAD_DIRECT, Y>;
    using Store = cub::BlockStore<int, X, 2, cub::BLOCK_STORE_DIRECT, Y>;
    using Striped = cub::BlockStore<int, X, 2, cub::BLOCK_STORE_STRIPED, Y>;
    using Scan = hipcub::BlockScan<int, X, cub::BLOCK_SCAN_WARP_SCANS, Y>;
    using Reduce = cub::BlockReduce<int, X, cub::BLOCK_REDUCE_WARP_REDUCTIONS, Y>;
    __shared__ Scan::TempStorage scan;
    __shared__ Reduce::TempStorage reduce;
    int items[2], out[2], total, me = threadIdx.y * X + threadIdx.x;
    auto keep = [&] { Store().Store(rows, out), rows += 2 * THREADS, __syncthreads(); };
    auto note = [&](int value) {
        if (me == 0) *totals++ = value;
        __syncthreads();
    };
    Load().Load(in, items, 2 * THREADS - 3, 0);
    Running running{100};
    Latest latest;
    Scan(scan).InclusiveSum(items, out, total), keep(), note(total);
    Scan(scan).ExclusiveSum(items, out, running), keep();
    Scan(scan).ExclusiveScan(items, out, Plus(), running), keep(), note(running.total);
    Scan(scan).InclusiveScan(items, out, latest), keep();
    Scan(scan).ExclusiveScan(items, out, 77, latest), keep();
    out[0] = out[1] = items[0];
    Scan(scan).ExclusiveSum(out[0], out[0]), keep();
    Striped().Store(rows, items, THREADS + 1);
    note(Reduce(reduce).Sum(items));
    note(Reduce(reduce).Sum(items[0], 21));
    note(Reduce(reduce).Reduce(items[1], latest));
}
"""


@pytest.mark.parametrize("block", [(128, 1), (25, 3)])
async def test_loads_scans_reductions_and_stores(device, block):
    module = await device.compile(SOURCE, [f"-DX={block[0]}", f"-DY={block[1]}"])
    count = 2 * block[0] * block[1]
    given = np.random.default_rng(0).integers(-3, 4, count, np.int32)
    args = given, np.zeros((7, count), np.int32), np.zeros(5, np.int32)
    _, rows, totals = await run(device, module["collectives"], *args, grid=1, block=block)

    items = np.append(given[:-3], [0, 0, 0])
    firsts, seconds, total = items[::2], items[1::2], items.sum()
    before = items.cumsum() - items
    expected = [
        items.cumsum(),
        before + 100,
        before + 100 + total,
        list(accumulate(items, lambda a, b: b or a)),
        list(accumulate(items[:-1], lambda a, b: b or a, initial=77)),
        np.stack([firsts.cumsum() - firsts, firsts], 1).ravel(),
        [*firsts, seconds[0], *[0] * (count // 2 - 1)],
    ]
    np.testing.assert_array_equal(rows, expected)
    latest = seconds[seconds != 0][-1]
    assert totals.tolist() == [total, 100 + 2 * total, total, firsts[:21].sum(), latest]
