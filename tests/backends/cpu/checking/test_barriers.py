"""Planted bugs: barriers that only some work-items reach, and masks that name absent lanes."""

import pytest

from tests.backends.cpu.checking.reports import ints

SOURCE = r"""
#include <cooperative_groups.h>
KERNEL under_guard(int* y, int n) {
    if (INDEX < n) {
        __syncthreads();  // <- under_guard
    }
    y[INDEX] = 1;
}
KERNEL one_in_each_arm(int* y) {
    if (threadIdx.x < 32) {
        y[threadIdx.x] = 1;
        __syncthreads();  // <- first arm
    } else {
        y[threadIdx.x] = 2;
        __syncthreads();  // <- second arm
    }
}
KERNEL inside_reduction(int* y) {
    int t = threadIdx.x;
    for (int step = 32; step; step /= 2) {
        if (t < step) {
            y[t] += y[t + step];
            __syncthreads();  // <- inside_reduction
        }
    }
    __syncthreads();
}
KERNEL uneven_loop(int* y, int n) {
    int sum = 0;
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        sum += i;
        __syncthreads();  // <- uneven_loop
    }
    y[threadIdx.x] = sum;
}
__device__ int count_votes(int vote) {
    return __syncthreads_count(vote);  // <- count_votes
}
KERNEL in_helper(int* y) {
    int votes = 0;
    if (threadIdx.x % 2) votes = count_votes(1);
    y[threadIdx.x] = votes;
}
KERNEL group_sync(int* y) {
    auto block = cooperative_groups::this_thread_block();
    if (block.thread_rank() == 0)
        block.sync();  // <- group_sync
    y[threadIdx.x] = 1;
}
KERNEL shuffle_under_guard(int* y, int n) {
    int value = 1;
    if (INDEX < n)
        value += __shfl_down_sync(FULL, value, 1);  // <- shuffle_under_guard
    __syncthreads();
    y[INDEX] = value;
}
KERNEL vote_under_guard(int* y, int n) {
    unsigned votes = 0;
    if (INDEX < n)
        votes = __ballot_sync(FULL, 1);  // <- vote_under_guard
    __syncthreads();
    y[INDEX] = votes;
}
KERNEL syncwarp_under_guard(int* y, int n) {
    if (INDEX < n)
        __syncwarp();  // <- syncwarp_under_guard
    __syncthreads();
    y[INDEX] = 1;
}
KERNEL shuffle_after_return(int* y, int n) {
    if (INDEX >= n) return;
    int next = __shfl_down_sync(FULL, INDEX, 1);  // <- shuffle_after_return
    y[INDEX] = next;
}
"""


def expect(report, kind, mark, group=0):
    assert report.headline.startswith(kind), report.text
    assert "{}:{},".format(*report.place(mark)) in report.text, report.text
    assert f"of group ({group}, 0, 0)" in report.text, report.text


async def test_a_barrier_under_the_bounds_guard(bench):
    report = await bench.fault("under_guard", ints(192), 150, grid=3, block=64)
    expect(report, "divergent barrier", "under_guard", group=2)


async def test_a_barrier_in_each_arm(bench):
    report = await bench.fault("one_in_each_arm", ints(64), block=64)
    expect(report, "divergent barrier", "first arm")
    expect(report, "divergent barrier", "second arm")


async def test_a_barrier_inside_the_test_of_a_reduction(bench):
    report = await bench.fault("inside_reduction", ints(64), block=64)
    expect(report, "divergent barrier", "inside_reduction")


async def test_a_loop_that_some_leave_sooner(bench):
    report = await bench.fault("uneven_loop", ints(64), 100, block=64)
    expect(report, "divergent barrier", "uneven_loop")


async def test_a_barrier_hidden_in_a_helper(bench):
    expect(await bench.fault("in_helper", ints(64), block=64), "divergent barrier", "count_votes")


async def test_a_cooperative_group(bench):
    expect(await bench.fault("group_sync", ints(64), block=64), "divergent barrier", "group_sync")


@pytest.mark.parametrize("call", ["shuffle", "vote", "syncwarp"])
async def test_a_full_mask_under_the_bounds_guard(bench, call):
    report = await bench.fault(f"{call}_under_guard", ints(128), 100, grid=2, block=64)
    expect(report, "absent lanes", f"{call}_under_guard", group=1)


async def test_a_shuffle_from_a_lane_that_has_returned(bench):
    report = await bench.fault("shuffle_after_return", ints(20), 20, block=32)
    expect(report, "absent lanes", "shuffle_after_return")
