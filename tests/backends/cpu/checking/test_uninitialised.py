"""Planted bugs: reads of shared memory, or of an `empty` buffer, that nothing has written."""

import numpy as np
import pytest

import hsastream as hs
from tests.backends.cpu.checking.reports import Side, floats, ints, next_line, read

SOURCE = r"""
KERNEL total(const float* x, float* y, int n) {
    float sum = 0;
    for (int i = 0; i < n; i++)
        sum += x[i];  // <- total
    *y = sum;
}
KERNEL add_into(const float* x, float* y) {
    y[INDEX] += x[INDEX];  // <- add_into
}
KERNEL set(float* y, int n, int step) { if (INDEX < n) y[INDEX * step] = 1; }
KERNEL count(int* counter) {
    atomicAdd(counter, 1);  // <- count
}
KERNEL low_bytes(unsigned* y) { *(unsigned short*)y = 1; }
KERNEL word(const unsigned* x, unsigned* y) {
    unsigned value = ((const unsigned short*)x)[1];  // <- word
    *y = value + 1;
}
struct Hit { float distance; int object; };
KERNEL trace(Hit* hits) { hits[INDEX].distance = 1; }
KERNEL shade(const Hit* hits, float* y) {
    float distance = hits[2].distance;
    int object = hits[2].object;  // <- shade
    *y = distance * object;
}
KERNEL shared_sum(float* y) {
    __shared__ float sum;
    sum += y[0];  // <- shared_sum
    __syncthreads();
    y[1] = sum;
}
KERNEL shared_histogram(const int* x, int* y) {
    __shared__ int bins[64];
    bins[threadIdx.x] = 0;
    __syncthreads();
    int bin = x[threadIdx.x];
    atomicAdd(&bins[bin], 1);  // <- shared_histogram
    __syncthreads();
    y[threadIdx.x] = bins[threadIdx.x];
}
KERNEL ragged_reduce(const float* x, float* y, int n) {
    __shared__ float partial[64];
    int t = threadIdx.x;
    if (INDEX < n) partial[t] = x[INDEX];
    __syncthreads();
    for (int step = 32; step; step /= 2) {
        if (t < step)
            partial[t] += partial[t + step];  // <- ragged_reduce
        __syncthreads();
    }
    if (t == 0) y[blockIdx.x] = partial[0];
}
KERNEL first_group_sets(float* y) {
    __shared__ float scale;
    if (INDEX == 0) scale = 2;
    __syncthreads();
    if (threadIdx.x == 3)
        y[blockIdx.x] = scale;  // <- first_group_sets
}
KERNEL kept_between_launches(float* y, int first) {
    __shared__ float kept[4];
    if (first) kept[2] = 1;
    __syncthreads();
    *y = kept[2];  // <- kept_between_launches
}
KERNEL dynamic_halo(float* y) {
    extern __shared__ float tile[];
    tile[threadIdx.x] = 1;
    __syncthreads();
    y[threadIdx.x] = tile[threadIdx.x + 1];  // <- dynamic_halo
}
KERNEL padded_column(float* y) {
    __shared__ float tile[4][5];
    int x = threadIdx.x, row = threadIdx.y;
    tile[row][x] = 1;
    __syncthreads();
    y[row * 4 + x] = tile[row][row == 2 ? x + 1 : x];  // <- padded_column
}
"""


def unwritten(index, size):
    return f"uninitialised read of x (parameter 1): index {index} of {size}"


async def test_empty_is_taken_for_zeros(bench):
    report = await bench.fault("add_into", floats(1), bench.device.empty(1, np.float32))
    report.expect("uninitialised read of y (parameter 2): index 0 of 1", read("add_into", 0, 0))


async def test_a_counter_is_never_cleared(bench):
    report = await bench.fault("count", bench.device.empty(1, np.int32), grid=2, block=32)
    report.expect("uninitialised read of counter (parameter 1): index 0 of 1", Side("", "count"))


async def test_a_grid_that_was_rounded_down(bench):
    x = bench.device.empty(100, np.float32)
    await bench.run("set", x, 100, 1, grid=100 // 32, block=32)
    (await bench.fault("total", x, floats(1), 100)).expect(unwritten(96, 100), read("total", 0, 0))


async def test_every_other_item_was_written(bench):
    x = bench.device.empty(64, np.float32)
    await bench.run("set", x, 32, 2, block=32)
    (await bench.fault("total", x, floats(1), 64)).expect(unwritten(1, 64), read("total", 0, 0))


@pytest.mark.parametrize("way", ["fill", "copy", "array"])
async def test_a_transfer_leaves_a_gap(bench, way):
    x = bench.device.empty(50, np.float32)
    async with bench.device.open_stream() as stream:
        for part in (x[:30], x[31:]):
            if way == "fill":
                await stream.fill(part, 1)
            else:
                source = floats(part.size)
                await stream.copy(
                    part, await bench.device.upload(source) if way == "copy" else source
                )
    report = await bench.fault("total", x[10:], floats(1), 40)
    report.expect(unwritten(20, 40), read("total", 0, 0))


async def test_the_fill_is_queued_after_the_launch(bench):
    device = bench.device
    x, y, gate = device.empty(8, np.float32), device.zeros(1, np.float32), device.signal()
    with pytest.raises(hs.KernelFault) as caught:
        async with device.open_stream() as stream:
            line = next_line()
            await stream.launch(bench.module["total"], x, y, 8, grid=1, block=1, after=gate)
            await stream.fill(x, 0)
            gate.set(0)
    bench.report(caught.value, line).expect(unwritten(0, 8), read("total", 0, 0))


async def test_the_steps_of_a_graph_are_swapped(bench):
    x, y = bench.device.empty(8, np.float32), bench.device.zeros(1, np.float32)
    consume = bench.module["total"].bind(x, y, 8, grid=1, block=1)
    produce = bench.module["set"].bind(x, 8, 1, grid=1, block=8)
    with pytest.raises(hs.KernelFault) as caught:
        async with bench.device.open_stream() as stream:
            line = next_line()
            await stream.launch(bench.device.graph([consume, produce]))
    bench.report(caught.value, line).expect(unwritten(0, 8), read("total", 0, 0))


async def test_memory_that_an_earlier_buffer_wrote(bench):
    await bench.run("total", floats(8), floats(1), 8)
    report = await bench.fault("total", bench.device.empty(8, np.float32), floats(1), 8)
    report.expect(unwritten(0, 8), read("total", 0, 0))


async def test_half_of_a_word_was_written(bench):
    x = bench.device.empty(1, np.uint32)
    await bench.run("low_bytes", x)
    report = await bench.fault("word", x, np.zeros(1, np.uint32))
    report.expect(unwritten(0, 1), read("word", 0, 0))


async def test_one_member_was_never_set(bench):
    hits = bench.device.empty(4, [("distance", np.float32), ("object", np.int32)])
    await bench.run("trace", hits, block=4)
    report = await bench.fault("shade", hits, floats(1))
    report.expect("uninitialised read of hits (parameter 1): index 2 of 4", read("shade", 0, 0))


async def test_shared_memory_is_taken_for_zeros(bench):
    report = await bench.fault("shared_sum", floats(2))
    report.expect("uninitialised read of shared sum", read("shared_sum", 0, 0))


async def test_more_bins_than_work_items_to_clear_them(bench):
    x = ints(32)
    x[5] = 40
    report = await bench.fault("shared_histogram", x, ints(32), block=32)
    report.expect(
        "uninitialised read of shared bins: index 40 of 64", Side("", "shared_histogram", 5, 0)
    )


async def test_the_last_group_does_not_fill_its_tile(bench):
    report = await bench.fault("ragged_reduce", floats(319), floats(5), 319, grid=5, block=64)
    report.expect(
        "uninitialised read of shared partial: index 63 of 64", read("ragged_reduce", 31, 4)
    )


async def test_each_group_has_its_own_shared_memory(bench):
    report = await bench.fault("first_group_sets", floats(2), grid=2, block=32)
    report.expect("uninitialised read of shared scale", read("first_group_sets", 3, 1))


async def test_shared_memory_does_not_outlast_a_launch(bench):
    await bench.run("kept_between_launches", floats(1), 1)
    report = await bench.fault("kept_between_launches", floats(1), 0)
    report.expect(
        "uninitialised read of shared kept: index 2 of 4", read("kept_between_launches", 0, 0)
    )


async def test_a_halo_that_nobody_loads(bench):
    report = await bench.fault("dynamic_halo", floats(32), block=32, shared=33 * 4)
    report.expect("uninitialised read of ...shared", read("dynamic_halo", 31, 0))


async def test_the_padding_of_a_tile(bench):
    report = await bench.fault("padded_column", floats(16), block=(4, 4))
    report.expect(
        "uninitialised read of shared tile: index 14 of 20", read("padded_column", (3, 2), 0)
    )
