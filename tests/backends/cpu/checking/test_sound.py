"""Kernels with no bug, which must raise no alarm and give the right values."""

import numpy as np
import pytest

import hsastream as hs
from tests.backends.cpu.checking.reports import floats, ints

SOURCE = r"""
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/cub.cuh>
#include <cuda_fp16.h>
#include <hsastream/rpc.h>
namespace cg = cooperative_groups;

KERNEL chained_scan(const int* x, int* y, int* sums, int* ready, int* tickets) {
    __shared__ int s[64], group, before;
    int t = threadIdx.x;
    if (t == 0) group = atomicAdd(tickets, 1);
    __syncthreads();
    s[t] = x[group * 64 + t];
    for (int step = 1; step < 64; step *= 2) {
        __syncthreads();
        int left = t >= step ? s[t - step] : 0;
        __syncthreads();
        s[t] += left;
    }
    if (t == 63) {
        while (group && !atomicAdd(ready + group - 1, 0)) {}
        __threadfence();
        before = group ? sums[group - 1] : 0;
        sums[group] = before + s[63];
        __threadfence();
        atomicExch(ready + group, 1);
    }
    __syncthreads();
    y[group * 64 + t] = before + s[t];
}
// As in CUDA's guide: the writers fence, and the last group reads through `volatile`.
KERNEL last_group(const int* x, volatile int* partial, unsigned* done, int* y) {
    __shared__ bool last;
    if (threadIdx.x == 0) {
        int sum = 0;
        for (int i = 0; i < 64; i++) sum += x[INDEX + i];
        partial[blockIdx.x] = sum;
        __threadfence();
        last = atomicInc(done, gridDim.x) == gridDim.x - 1;
    }
    __syncthreads();
    if (last && threadIdx.x < gridDim.x) atomicAdd(y, partial[threadIdx.x]);
    if (last && threadIdx.x == 0) *done = 0;
}
// One work-item's fence covers what its group wrote before the barrier.
KERNEL last_group_reads_all(const int* x, int* copy, unsigned* done, int* y) {
    __shared__ bool last;
    copy[INDEX] = x[INDEX];
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(done, gridDim.x) == gridDim.x - 1;
        __threadfence();
    }
    __syncthreads();
    for (int i = threadIdx.x; last && i < gridDim.x * 64; i += 64) atomicAdd(y, copy[i]);
}
KERNEL volatile_flag(int* data, volatile int* ready, int* y) {
    if (blockIdx.x == 0) {
        *data = 42;
        __threadfence();
        *ready = 1;
    } else {
        while (!*ready) __nanosleep(100);
        __threadfence();
        y[blockIdx.x] = *data;
    }
}
KERNEL locked(int* lock, int* sum) {
    if (threadIdx.x % 32) return;
    while (atomicCAS(lock, 0, 1)) {}
    __threadfence();
    *sum += 1;
    __threadfence();
    atomicExch(lock, 0);
}
KERNEL locked_in_group(int* y) {
    __shared__ int lock, sum;
    if (threadIdx.x == 0) lock = sum = 0;
    __syncthreads();
    if (threadIdx.x % 32 == 0) {
        while (atomicCAS(&lock, 0, 1)) {}
        __threadfence_block();
        sum += 1;
        __threadfence_block();
        atomicExch(&lock, 0);
    }
    __syncthreads();
    y[INDEX] = sum;
}
KERNEL warp_exchange(int* y) {
    __shared__ int s[64];
    int t = threadIdx.x, value = y[t];
    for (int step = 16; step; step /= 2) {
        s[t] = value;
        __syncwarp();
        value += s[t ^ step];
        __syncwarp();
    }
    y[t] = value;
}
KERNEL half_warps(int* y) {
    __shared__ int s[32];
    int t = threadIdx.x;
    s[t] = t;
    __syncwarp(t < 16 ? 0x0000ffffu : 0xffff0000u);
    y[t] = s[t ^ 15];
}
KERNEL voted_mask(int* y, int n) {
    unsigned mask = __ballot_sync(FULL, INDEX < n);
    if (INDEX < n) y[INDEX] = __shfl_sync(mask, INDEX, 0);
}
KERNEL matmul(const float* a, const float* b, float* c, int n) {
    __shared__ float left[8][8], right[8][9];
    int x = threadIdx.x, y = threadIdx.y, column = blockIdx.x * 8 + x, row = blockIdx.y * 8 + y;
    float sum = 0;
    for (int k = 0; k < n; k += 8) {
        left[y][x] = row < n && k + x < n ? a[row * n + k + x] : 0;
        right[y][x] = column < n && k + y < n ? b[(k + y) * n + column] : 0;
        __syncthreads();
        for (int j = 0; j < 8; j++) sum += left[y][j] * right[j][x];
        __syncthreads();
    }
    if (row < n && column < n) c[row * n + column] = sum;
}
KERNEL histogram(const int* x, float* bins) {
    extern __shared__ int local[];
    if (threadIdx.x < 16) local[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(local + x[INDEX], 1);
    __syncthreads();
    if (threadIdx.x < 16) atomicAdd(bins + threadIdx.x, (float)local[threadIdx.x]);
}
KERNEL tiles(const int* x, int* y) {
    __shared__ int sums[4];
    auto block = cg::this_thread_block();
    auto tile = cg::tiled_partition<16>(block);
    int sum = cg::reduce(tile, x[INDEX], cg::plus<int>());
    if (tile.thread_rank() == 0) sums[tile.meta_group_rank()] = sum;
    block.sync();
    if (block.thread_rank() == 0) atomicAdd(y, sums[0] + sums[1] + sums[2] + sums[3]);
}
KERNEL block_reduce(const int* x, int* y) {
    using Reduce = cub::BlockReduce<int, 64>;
    __shared__ Reduce::TempStorage storage;
    int sum = Reduce(storage).Sum(x[INDEX]);
    if (threadIdx.x == 0) atomicAdd(y, sum);
}
KERNEL bytes(unsigned char* y, int n) {
    __shared__ unsigned char s[7];
    s[threadIdx.x] = INDEX;
    __syncthreads();
    if (INDEX < n) y[INDEX] = s[6 - threadIdx.x];
}
struct Padded { char tag; double value; };
KERNEL padded(Padded* middle, Padded* y) {
    __shared__ Padded s[32];
    int t = threadIdx.x;
    s[t].tag = 1;
    s[t].value = t;
    __syncthreads();
    middle[t].tag = 2;
    middle[t].value = s[t].value;
    y[t] = s[31 - t];
    __syncthreads();
    y[32 + t] = middle[31 - t];
}
KERNEL triples(const float3* x, float3* y) { y[INDEX] = x[INDEX]; }
__constant__ int weights[3] = {1, 2, 3};
__device__ int calls;
__device__ __noinline__ int dot(const int* a, const int* b) {
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}
struct Offsets { int values[3]; };
KERNEL private_memory(int* y, Offsets offsets) {
    static const int squares[3] = {0, 1, 4};
    int local[3];
    for (int i = 0; i < 3; i++) local[(i + INDEX) % 3] = INDEX;
    atomicAdd(&calls, 1);
    y[INDEX] = dot(local, weights) + dot(squares, offsets.values) + "abc"[INDEX % 3];
}
KERNEL early_return(int* y, int n) {
    __shared__ int s[64];
    if (INDEX >= n) return;
    s[threadIdx.x] = INDEX;
    __syncthreads();
    y[INDEX] = s[0];
}
KERNEL barrier_for_some_groups(int* y) {
    if (blockIdx.x % 2) __syncthreads();
    y[INDEX] = __syncthreads_count(threadIdx.x < 5);
}
KERNEL neighbours(int* y) {
    int next = y[blockIdx.x * 64 + (threadIdx.x + 1) % 64];
    __syncthreads();
    y[INDEX] = next;
}
struct Constructed {
    int value;
    __device__ Constructed() {}
};
__shared__ Constructed outside[64];
KERNEL shared_classes(const int* x, int* y) {
    __shared__ Constructed inside[64];
    int t = threadIdx.x;
    inside[t].value = outside[t].value = x[INDEX];
    __syncthreads();
    y[INDEX] = inside[t ^ 1].value + outside[t].value;
}
KERNEL all_shared_memory_as_halves(int* y) {
    __shared__ __half s[32768];
    s[threadIdx.x] = float(INDEX);
    __syncthreads();
    y[INDEX] = float(s[threadIdx.x ^ 1]);
}
KERNEL talk(int* y) {
    printf("%s %d\n", "item", INDEX);
    y[INDEX] = hs_call(1, INDEX);
}
KERNEL batched(const unsigned long long* rows) { ((int*)rows[blockIdx.x])[threadIdx.x] = INDEX; }
KERNEL twice(const int* x, int* y) { y[INDEX] = 2 * x[INDEX]; }
"""

X = np.random.default_rng(1).integers(0, 16, 12 * 64, np.int32)
GROUPS = {"grid": 12, "block": 64}


async def test_a_chained_scan(bench):
    y, sums = bench.device.empty(X.size, np.int32), bench.device.empty(12, np.int32)
    _, y, *_ = await bench.run("chained_scan", X, y, sums, ints(12), ints(1), **GROUPS)
    assert (y == X.cumsum()).all()


@pytest.mark.parametrize("name", ["last_group", "last_group_reads_all"])
async def test_the_last_group_reduces(bench, name):
    partial = bench.device.empty(X.size, np.int32)
    *_, y = await bench.run(name, X, partial, np.zeros(1, np.uint32), ints(1), **GROUPS)
    assert y == X.sum()


async def test_a_volatile_flag_between_fences(bench):
    *_, y = await bench.run("volatile_flag", ints(1), ints(1), ints(4), grid=4)
    assert list(y) == [0, 42, 42, 42]


async def test_a_lock(bench):
    assert await bench.run("locked", ints(1), ints(1), **GROUPS) == [0, 24]


async def test_a_lock_in_shared_memory(bench):
    [y] = await bench.run("locked_in_group", ints(256), grid=2, block=128)
    assert (y == 4).all()


async def test_an_exchange_within_warps(bench):
    [y] = await bench.run("warp_exchange", X[:64], block=64)
    assert (X[:64].reshape(2, 32).sum(1) == y.reshape(2, 32).T).all()


async def test_half_warps(bench):
    [y] = await bench.run("half_warps", ints(32), block=32)
    assert (y == np.arange(32) ^ 15).all()


async def test_a_mask_from_a_vote(bench):
    [y] = await bench.run("voted_mask", ints(50), 50, block=64)
    assert (y == np.arange(50) // 32 * 32).all()


async def test_a_tiled_product(bench):
    a, b = X[:722].astype(np.float32).reshape(2, 19, 19)
    c = bench.device.empty((19, 19), np.float32)
    *_, c = await bench.run("matmul", a, b, c, 19, grid=(3, 3), block=(8, 8))
    assert (c == a @ b).all()


async def test_a_histogram(bench):
    _, bins = await bench.run("histogram", X, floats(16), shared=64, **GROUPS)
    assert (bins == np.bincount(X)).all()


@pytest.mark.parametrize("name", ["tiles", "block_reduce"])
async def test_the_built_in_headers(bench, name):
    _, y = await bench.run(name, X, ints(1), **GROUPS)
    assert y == X.sum()


async def test_neighbouring_bytes_do_not_race(bench):
    y = bench.device.empty(31, np.uint8)[1:]
    [y] = await bench.run("bytes", y, 30, grid=5, block=7)
    assert (y == np.arange(35).reshape(5, 7)[:, ::-1].ravel()[:30]).all()


async def test_padding_is_copied_though_nothing_wrote_it(bench):
    dtype = np.dtype([("tag", np.int8), ("value", np.float64)], align=True)
    middle, y = bench.device.empty(32, dtype), bench.device.empty(64, dtype)
    _, y = await bench.run("padded", middle, y, block=32)
    assert list(y["value"]) == list(range(31, -1, -1)) * 2


async def test_float3_needs_only_the_alignment_of_a_float(bench):
    x = X[:96].astype(np.float32).view("V12")
    _, y = await bench.run("triples", x, bench.device.empty(32, "V12"), block=32)
    assert y.tobytes() == x.tobytes()


async def test_constants_locals_and_arguments(bench):
    offsets = np.array(([5, 6, 7],), [("values", np.int32, 3)])[()]
    [y] = await bench.run("private_memory", ints(X.size), offsets, **GROUPS)
    index = np.arange(X.size)
    assert (y == 6 * index + 34 + ord("a") + index % 3).all()


async def test_a_return_before_a_barrier(bench):
    [y] = await bench.run("early_return", ints(100), 100, grid=2, block=64)
    assert (y == np.arange(100) // 64 * 64).all()


async def test_a_barrier_that_whole_groups_skip(bench):
    [y] = await bench.run("barrier_for_some_groups", ints(X.size), **GROUPS)
    assert (y == 5).all()


async def test_a_partial_group_has_fewer_to_wait_for(bench):
    [y] = await bench.run("barrier_for_some_groups", ints(100), grid=hs.exactly(100), block=64)
    assert (y == 5).all()


async def test_a_barrier_orders_global_memory(bench):
    [y] = await bench.run("neighbours", X, **GROUPS)
    assert (y == np.roll(X.reshape(12, 64), -1, 1).ravel()).all()


async def test_shared_arrays_with_constructors(bench):
    _, y = await bench.run("shared_classes", X, 0 * X, **GROUPS)
    assert (y == X + X[np.arange(len(X)) ^ 1]).all()
    [y] = await bench.run("all_shared_memory_as_halves", ints(128), grid=2, block=64)
    assert (y == np.arange(128) ^ 1).all()


async def test_printf_and_host_calls(bench):
    heard, y = [], bench.device.empty(8, np.int32)
    hooks = {"on_print": heard.append, "handlers": {1: lambda index: index * 3}}
    async with bench.device.open_stream(**hooks) as stream:
        await stream.launch(bench.module["talk"], y, grid=2, block=4)
    assert sorted(each.text for each in heard) == [f"item {i}\n" for i in range(8)]
    assert list(await y.download()) == list(range(0, 24, 3))


async def test_a_table_of_pointers_with_uses(bench):
    rows = [bench.device.empty(4, np.int32) for _ in range(2)]
    table = np.array([row.address for row in rows], np.uint64)
    await bench.run("batched", table, grid=2, block=4, uses=rows)
    _, y = await bench.run("twice", rows[1], ints(4), block=4)
    assert list(y) == [8, 10, 12, 14]


async def test_one_buffer_as_const_and_as_output(bench):
    both = await bench.device.upload(X)
    _, y = await bench.run("twice", both, both, **GROUPS)
    assert (y == 2 * X).all()


async def test_every_kind_of_write_counts(bench):
    device, twice = bench.device, bench.module["twice"]
    x, y, gate = device.empty(8, np.int32), device.empty(8, np.int32), device.signal()
    one = await device.upload(np.ones(2, np.int32))
    async with device.open_stream() as first, device.open_stream() as second:
        await first.launch(twice, one, x[:2], grid=1, block=2, after=gate)
        await first.fill(x[2:4], 3)
        await first.copy(x[4:6], one)
        await second.copy(x[6:], np.array([4, 5], np.int32))
        await second.launch(twice, x, y, grid=1, block=8)
        gate.set(0)
    assert list(await y.download()) == [4, 4, 6, 6, 2, 2, 8, 10]
