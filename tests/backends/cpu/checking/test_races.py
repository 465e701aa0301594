"""Planted bugs: accesses that nothing orders, whichever of them happens to run first."""

import numpy as np
import pytest

from tests.backends.cpu.checking.reports import Side, floats, ints, read, write

SOURCE = r"""
KERNEL hand_over(int* y, int from, int to) {
    __shared__ int box[4];
    int t = threadIdx.x;
    if (t < 4) box[t] = 0;
    __syncthreads();
    if (t == from)
        box[2] = y[0];  // <- hand_over write
    if (t == to)
        y[1] = box[2];  // <- hand_over read
}
KERNEL global_hand_over(int* y, int from, int to) {
    if (INDEX == from)
        y[2] = 5;  // <- global_hand_over write
    __syncwarp(1u << threadIdx.x % 32);
    if (INDEX == to)
        y[0] = y[2];  // <- global_hand_over read
}
KERNEL barrier_between_groups(int* partial, int* y) {
    if (threadIdx.x == 0)
        partial[blockIdx.x] = 1;  // <- barrier_between_groups write
    __threadfence();
    __syncthreads();
    if (INDEX == 0)
        *y = partial[1];  // <- barrier_between_groups read
}
KERNEL reverse(float* y) {
    __shared__ float s[256];
    int t = threadIdx.x;
    s[t] = t;  // <- reverse write
    y[t] = s[255 - t];  // <- reverse read
}
KERNEL reduce(const float* x, float* y) {
    __shared__ float s[128];
    int t = threadIdx.x;
    s[t] = x[t];
    __syncthreads();
    for (int step = 64; step; step /= 2)
        if (t < step)
            s[t] += s[t + step];  // <- reduce
    if (t == 0) *y = s[0];
}
KERNEL next_tile(const float* x, float* y, int tiles) {
    __shared__ float tile[64];
    float sum = 0;
    for (int k = 0; k < tiles; k++) {
        tile[threadIdx.x] = x[k * 64 + threadIdx.x];  // <- next_tile write
        __syncthreads();
        for (int j = 0; j < 64; j++)
            sum += tile[j];  // <- next_tile read
    }
    y[threadIdx.x] = sum;
}
KERNEL scan_in_place(int* y) {
    extern __shared__ int sums[];
    int t = threadIdx.x;
    sums[t] = y[t];
    for (int step = 1; step < blockDim.x; step *= 2) {
        __syncthreads();
        if (t >= step)
            sums[t] += sums[t - step];  // <- scan_in_place
    }
    y[t] = sums[t];
}
KERNEL warp_barrier_for_two_warps(int* y) {
    __shared__ int s[64];
    int t = threadIdx.x;
    s[t] = t;  // <- two_warps write
    __syncwarp();
    if (t == 31)
        *y = s[t + 1];  // <- two_warps read
}
KERNEL half_warp_barrier(int* y) {
    __shared__ int s[32];
    int t = threadIdx.x;
    s[t] = t;  // <- half_warp write
    __syncwarp(t < 16 ? 0x0000ffffu : 0xffff0000u);
    if (t == 20)
        *y = s[3];  // <- half_warp read
}
KERNEL many_readers(int* y, int writer) {
    __shared__ int value;
    int t = threadIdx.x;
    if (t == 0) value = 1;
    __syncthreads();
    y[t] = value;  // <- many_readers read
    __syncwarp();
    if (t == writer)
        value = 2;  // <- many_readers write
    __syncthreads();
    y[t] += value;
}
KERNEL cleared_too_late(int* y) {
    __shared__ int count;
    if (threadIdx.x == 0)
        count = 0;  // <- cleared_too_late write
    atomicAdd(&count, 1);  // <- cleared_too_late atomic
    __syncthreads();
    if (threadIdx.x == 0) *y = count;
}
KERNEL histogram(const int* x, int* bins) {
    int bin = x[INDEX];
    bins[bin]++;  // <- histogram
}
KERNEL forgot_the_group(float* y) {
    y[threadIdx.x] = blockIdx.y;  // <- forgot_the_group
}
KERNEL shift_in_place(const float* x, float* y, int n) {
    if (INDEX + 1 >= n) return;
    float next = x[INDEX + 1];  // <- shift_in_place read
    y[INDEX] = next;  // <- shift_in_place write
}
KERNEL overlapping_widths(char* bytes) {
    if (threadIdx.x == 0)
        *(long long*)bytes = 0;  // <- wide
    if (threadIdx.x == 40)
        bytes[5] = 1;  // <- narrow
}
struct Flags { unsigned seen : 4, done : 4; };
KERNEL bit_fields(Flags* flags) {
    if (threadIdx.x == 0)
        flags->seen = 1;  // <- seen
    if (threadIdx.x == 33)
        flags->done = 1;  // <- done
}
__device__ int largest;
KERNEL global_maximum(const int* x) {
    int value = x[blockIdx.x];
    if (value > largest) largest = value;  // <- global_maximum
}
KERNEL read_before_all_have_added(int* sum, int* y) {
    atomicAdd(sum, 1);  // <- early atomic
    __syncthreads();
    if (INDEX == 0)
        *y = *sum;  // <- early read
}
KERNEL last_group(int* partial, unsigned* done, int* y) {
    partial[blockIdx.x] = 1;  // <- last_group write
    if (atomicInc(done, gridDim.x) != gridDim.x - 1) return;
    int sum = 0;
    for (int i = 0; i < gridDim.x; i++)
        sum += partial[i];  // <- last_group read
    *y = sum;
}
KERNEL publish(int* data, int* ready, int* y, int mistake) {
    if (blockIdx.x == 0) {
        if (mistake == 0) __threadfence();
        *data = 1;  // <- publish write
        if (mistake == 1) __threadfence_block();
        atomicExch(ready, 1);
    } else {
        while (!atomicAdd(ready, 0)) __nanosleep(100);
        __threadfence();
        *y = *data;  // <- publish read
    }
}
KERNEL publish_for_others(int* data, int* ready, int* y) {
    if (blockIdx.x == 0) {
        data[threadIdx.x] = 1;  // <- for_others write
        __threadfence();
        if (threadIdx.x == 63) atomicExch(ready, 1);
    } else if (threadIdx.x == 0) {
        while (!atomicAdd(ready, 0)) __nanosleep(100);
        __threadfence();
        *y = data[5];  // <- for_others read
    }
}
KERNEL wrong_lock(int* locks, int* sum) {
    int* lock = locks + blockIdx.x;
    while (atomicCAS(lock, 0, 1)) {}
    __threadfence();
    *sum += 1;  // <- wrong_lock
    __threadfence();
    atomicExch(lock, 0);
}
"""

PAIRS = [(0, 1), (1, 0), (3, 40), (40, 3)]  # in one warp and in two, each in both orders


@pytest.mark.parametrize(("writer", "reader"), PAIRS)
async def test_shared_memory_with_no_barrier(bench, writer, reader):
    report = await bench.fault("hand_over", ints(2), writer, reader, block=64)
    report.expect(
        "race on shared box: index 2 of 4",
        write("hand_over write", writer, 0),
        read("hand_over read", reader, 0),
    )


@pytest.mark.parametrize(("writer", "reader"), [*PAIRS, (5, 64 * 7 + 5), (64 * 7 + 5, 5)])
async def test_global_memory_with_no_barrier(bench, writer, reader):
    report = await bench.fault("global_hand_over", ints(4), writer, reader, grid=8, block=64)
    report.expect(
        "race on y (parameter 1): index 2 of 4",
        write("global_hand_over write", writer % 64, writer // 64),
        read("global_hand_over read", reader % 64, reader // 64),
    )


async def test_a_barrier_does_not_order_groups(bench):
    report = await bench.fault("barrier_between_groups", ints(2), ints(1), grid=2, block=32)
    report.expect(
        "race on partial (parameter 1): index 1 of 2",
        write("barrier_between_groups write", 0, 1),
        read("barrier_between_groups read", 0, 0),
    )


async def test_a_missing_barrier_is_not_taken_for_a_missing_write(bench):
    report = await bench.fault("reverse", floats(256), block=256)
    report.expect("race on shared s: ... of 256", write("reverse write"), read("reverse read"))


async def test_a_reduction_with_no_barrier_in_its_loop(bench):
    report = await bench.fault("reduce", floats(128), floats(1), block=128)
    report.expect("race on shared s: ... of 128", write("reduce"), read("reduce"))


async def test_a_tile_is_loaded_while_the_last_is_being_read(bench):
    report = await bench.fault("next_tile", floats(128), floats(64), 2, block=64)
    report.expect(
        "race on shared tile: ... of 64", write("next_tile write"), read("next_tile read")
    )


async def test_a_scan_with_one_buffer(bench):
    report = await bench.fault("scan_in_place", ints(64), block=64, shared=256)
    report.expect("race on ...shared", write("scan_in_place"), read("scan_in_place"))


async def test_syncwarp_does_not_order_warps(bench):
    report = await bench.fault("warp_barrier_for_two_warps", ints(1), block=64)
    report.expect(
        "race on shared s: index 32 of 64", write("two_warps write", 32), read("two_warps read", 31)
    )


async def test_syncwarp_orders_only_the_lanes_of_its_mask(bench):
    report = await bench.fault("half_warp_barrier", ints(1), block=32)
    report.expect(
        "race on shared s: index 3 of 32", write("half_warp write", 3), read("half_warp read", 20)
    )


@pytest.mark.parametrize("writer", [0, 95])
async def test_a_write_that_follows_only_some_of_the_reads(bench, writer):
    report = await bench.fault("many_readers", ints(96), writer, block=96)
    report.expect(
        "race on shared value", write("many_readers write", writer), read("many_readers read")
    )


async def test_a_counter_is_cleared_while_others_add(bench):
    report = await bench.fault("cleared_too_late", ints(1), block=64)
    report.expect(
        "race on shared count",
        write("cleared_too_late write", 0),
        Side("", "cleared_too_late atomic"),
    )


async def test_a_histogram_with_no_atomics(bench):
    x = np.arange(128, dtype=np.int32)
    x[100] = 7
    report = await bench.fault("histogram", x, ints(128), grid=4, block=32)
    report.expect(
        "race on bins (parameter 2): index 7 of 128",
        Side("", "histogram", 7, 0),
        Side("", "histogram", 4, 3),
    )


async def test_groups_write_the_same_items(bench):
    report = await bench.fault("forgot_the_group", floats(32), grid=(1, 2), block=32)
    report.expect(
        "race on y (parameter 1): ... of 32",
        write("forgot_the_group", group=(0, 0)),
        write("forgot_the_group", group=(0, 1)),
    )


async def test_one_buffer_is_both_input_and_output(bench):
    both = bench.device.zeros(3, np.float32)
    report = await bench.fault("shift_in_place", both, both, 3, grid=2)
    report.expect(
        "race on ...: index 1 of 3",
        read("shift_in_place read", 0, 0),
        write("shift_in_place write", 0, 1),
    )


async def test_accesses_of_different_widths(bench):
    report = await bench.fault("overlapping_widths", np.zeros(8, np.int8), block=64)
    report.expect("race on bytes (parameter 1): ... of 8", write("wide", 0), write("narrow", 40))


async def test_bit_fields_share_their_bytes(bench):
    report = await bench.fault("bit_fields", np.zeros(1, "V4"), block=64)
    report.expect(
        "race on flags (parameter 1): index 0 of 1", Side("", "seen", 0), Side("", "done", 33)
    )


async def test_a_global_variable(bench):
    report = await bench.fault("global_maximum", np.array([1, 2], np.int32), grid=2)
    report.expect("race on ...largest", write("global_maximum"), Side("", "global_maximum"))


async def test_a_sum_is_read_before_every_group_has_added(bench):
    report = await bench.fault("read_before_all_have_added", ints(1), ints(1), grid=2, block=32)
    report.expect(
        "race on sum (parameter 1): index 0 of 1",
        Side("", "early atomic", group=1),
        read("early read", 0, 0),
    )


async def test_the_last_group_reduces_with_no_fence(bench):
    report = await bench.fault("last_group", ints(4), np.zeros(1, np.uint32), ints(1), grid=4)
    report.expect(
        "race on partial (parameter 1): ... of 4",
        write("last_group write"),
        read("last_group read"),
    )


@pytest.mark.parametrize("mistake", [0, 1, 2], ids=["too early", "too narrow", "missing"])
async def test_a_flag_with_the_wrong_fence(bench, mistake):
    report = await bench.fault("publish", ints(1), ints(1), ints(1), mistake, grid=2)
    report.expect(
        "race on data (parameter 1): index 0 of 1",
        write("publish write", 0, 0),
        read("publish read", 0, 1),
    )


async def test_a_flag_is_set_before_the_whole_group_has_written(bench):
    report = await bench.fault("publish_for_others", ints(64), ints(1), ints(1), grid=2, block=64)
    report.expect(
        "race on data (parameter 1): index 5 of 64",
        write("for_others write", 5, 0),
        read("for_others read", 0, 1),
    )


async def test_each_group_takes_its_own_lock(bench):
    report = await bench.fault("wrong_lock", ints(2), ints(1), grid=2)
    report.expect(
        "race on sum (parameter 2): index 0 of 1",
        Side("", "wrong_lock", 0, 0),
        Side("", "wrong_lock", 0, 1),
    )
