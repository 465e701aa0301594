"""Planted bugs: memory that a launch may not touch, or not in that way."""

import numpy as np
import pytest

import hsastream as hs
from tests.backends.cpu.checking.reports import Bench, Side, floats, ints, next_line, read, write

SOURCE = r"""
KERNEL inclusive_guard(float* y, int n) {
    if (INDEX <= n)
        y[INDEX] = 1;  // <- inclusive_guard
}
KERNEL difference(const float* x, float* y, int n) {
    int i = INDEX;
    if (i >= n) return;
    float left = x[i - 1];  // <- difference
    y[i] = x[i] - left;
}
KERNEL look_ahead(const float* x, float* y, int n) {
    for (int i = INDEX; i < n; i += gridDim.x * blockDim.x) {
        float next = x[i + 1];  // <- look_ahead
        y[i] = next;
    }
}
KERNEL image(float* y, int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < width && row < height)
        y[row * width + x + 1] = 1;  // <- image
}
KERNEL volume(const short* x, short* y) {
    int i = INDEX, j = blockIdx.y * blockDim.y + threadIdx.y;
    int k = blockIdx.z * blockDim.z + threadIdx.z, at = (k * 4 + j) * 4 + i;
    short next = x[at + 1];  // <- volume
    y[at] = next;
}
KERNEL terminate(char* text, int n) {
    for (int i = 0; i < n; i++) text[i] = 'a';
    text[n] = 0;  // <- terminate
}
KERNEL vector_tail(const float* x, float* y, int n) {
    if (INDEX * 4 >= n) return;
    float4 v = reinterpret_cast<const float4*>(x)[INDEX];  // <- vector_tail
    y[INDEX] = v.x + v.y + v.z + v.w;
}
struct Particle { float position[3], velocity[3], rest[26]; };
KERNEL compact(Particle* to, const Particle* from) {
    to[INDEX + 1] = from[INDEX];  // <- compact
}
KERNEL clear(int* y, int n) {
    memset(y, 0, n * sizeof(long));  // <- clear
}
KERNEL copy_row(int* y, const int* x, int n) {
    memcpy(y, x, (n + 1) * sizeof(int));  // <- copy_row
}
KERNEL histogram(const int* x, int* bins) {
    int bin = x[INDEX];
    atomicAdd(&bins[bin], 1);  // <- histogram
}
KERNEL accumulate(float* sums, int slot) {
    atomicAdd(sums + slot, 1.0f);  // <- accumulate
}
KERNEL gather(const float* x, const long long* where, float* y) {
    long long i = where[INDEX];
    float value = __ldg(x + i);  // <- gather
    y[INDEX] = value;
}
__device__ __forceinline__ void put(float* row, int column, float value) {
    row[column] = value;  // <- put
}
KERNEL through_helper(float* y, int width) {
    put(y + blockIdx.x * width, threadIdx.x + 1, 2);
}
template <class T, int N> __global__ void unrolled(T* y) {
#pragma unroll
    for (int k = 0; k <= N; k++)
        y[k] = T(k);  // <- unrolled
}
template __global__ void unrolled<double, 4>(double*);

KERNEL halo(float* y) {
    __shared__ float tile[64];
    __shared__ float weights[64];
    int t = threadIdx.x;
    weights[t] = 2;
    tile[t + 1] = t;  // <- halo
    __syncthreads();
    y[t] = tile[t] * weights[63 - t];
}
KERNEL shared_before(float* y) {
    __shared__ float first[32], second[32];
    int t = threadIdx.x;
    first[t] = second[t] = t;
    __syncthreads();
    float left = second[t - 1];  // <- shared_before
    y[t] = left + first[31 - t];
}
KERNEL dynamic(float* y) {
    extern __shared__ float scratch[];
    scratch[threadIdx.x] = 1;  // <- dynamic
    __syncthreads();
    y[threadIdx.x] = scratch[0];
}
__device__ int table[16];
__device__ int neighbour[16];
__constant__ float taps[5] = {1, 2, 3, 2, 1};
KERNEL global_array(int slot) {
    neighbour[slot % 16] = 1;
    table[slot] = 1;  // <- global_array
}
KERNEL constant_array(float* y, int radius) {
    float tap = taps[2 + radius];  // <- constant_array
    *y = tap;
}

KERNEL cast_away(const float* x, float* y) {
    y[INDEX] = x[INDEX];
    if (INDEX == 37)
        const_cast<float*>(x)[INDEX] = 0;  // <- cast_away
}
KERNEL count_in_const(const int* counts) {
    atomicAdd((int*)counts + 2, 1);  // <- count_in_const
}
KERNEL batched(const unsigned long long* rows) {
    float* row = (float*)rows[blockIdx.x];
    row[3] = 1;  // <- batched
}
struct Matrix { const float* data; long long width; };
KERNEL in_struct(Matrix m, float* y) {
    float corner = m.data[m.width];  // <- in_struct
    *y = corner;
}
KERNEL vector_load(const float* x, float* y) {
    float4 v = *reinterpret_cast<const float4*>(x);  // <- vector_load
    *y = v.x + v.y + v.z + v.w;
}
KERNEL pack(char* bytes, int offset) {
    *(int*)(bytes + offset) = 7;  // <- pack
}
KERNEL carve(double* y, int n) {
    extern __shared__ int counts[];
    double* sums = (double*)(counts + n);
    sums[0] = 1;  // <- carve
    __syncthreads();
    *y = sums[0];
}
"""


async def test_a_guard_that_lets_one_more_through(bench):
    report = await bench.fault("inclusive_guard", floats(100), 100, grid=2, block=64)
    report.expect(
        "out-of-bounds write to y (parameter 1): index 100 of 100", write("inclusive_guard", 36, 1)
    )
    assert "y[INDEX] = 1;" in report.text


async def test_a_partial_group(bench):
    report = await bench.fault("inclusive_guard", floats(70), 70, grid=hs.exactly(71), block=32)
    report.expect(
        "out-of-bounds write to y (parameter 1): index 70 of 70", write("inclusive_guard", 6, 2)
    )


@pytest.mark.parametrize("memory", ["device", "host"])
async def test_a_slice_ends_before_its_buffer(bench, memory):
    whole = bench.device.zeros(100, np.float32, memory)
    report = await bench.fault("inclusive_guard", whole[10:30], 20, block=32)
    report.expect(
        "out-of-bounds write to y (parameter 1): index 20 of 20", write("inclusive_guard", 20, 0)
    )


async def test_a_row_of_a_matrix(bench):
    matrix = bench.device.zeros((4, 8), np.float32)
    report = await bench.fault("inclusive_guard", matrix[1], 8, block=32)
    report.expect(
        "out-of-bounds write to y (parameter 1): index 8 of 8", write("inclusive_guard", 8, 0)
    )


async def test_a_negative_index(bench):
    report = await bench.fault("difference", floats(64), floats(64), 64, grid=2, block=32)
    report.expect("out-of-bounds read of x (parameter 1): index -1 of 64", read("difference", 0, 0))


async def test_a_slice_starts_after_its_buffer(bench):
    whole = bench.device.zeros(64, np.float32)
    report = await bench.fault("difference", whole[32:], floats(32), 32, block=32)
    report.expect("out-of-bounds read of x (parameter 1): index -1 of 32", read("difference", 0, 0))


async def test_the_last_turn_of_a_strided_loop(bench):
    report = await bench.fault("look_ahead", floats(1000), floats(1000), 1000, grid=3, block=32)
    report.expect(
        "out-of-bounds read of x (parameter 1): index 1000 of 1000", read("look_ahead", 7, 1)
    )


async def test_a_grid_of_two_dimensions(bench):
    report = await bench.fault("image", floats(10, 13), 13, 10, grid=(2, 3), block=(8, 4))
    report.expect(
        "out-of-bounds write to y (parameter 1): index 130 of 130", write("image", (4, 1), (1, 2))
    )


async def test_a_grid_of_three_dimensions(bench):
    cube = np.zeros((6, 4, 4), np.int16)
    report = await bench.fault("volume", cube, cube, grid=(1, 2, 3), block=(4, 2, 2))
    report.expect(
        "out-of-bounds read of x (parameter 1): index 96 of 96",
        Side("read of 2 bytes", "volume", (3, 1, 1), (0, 1, 2)),
    )


async def test_one_byte_too_many(bench):
    report = await bench.fault("terminate", np.zeros(13, np.int8), 13)
    report.expect(
        "out-of-bounds write to text (parameter 1): index 13 of 13",
        Side("write of 1 byte", "terminate", 0, 0),
    )


async def test_a_vector_that_straddles_the_end(bench):
    report = await bench.fault("vector_tail", floats(30), floats(8), 30, block=8)
    report.expect("out-of-bounds read of x (parameter 1): ... of 30", read("vector_tail", 7, 0))


async def test_a_struct_copy(bench):
    particles = np.zeros(4, "V128")
    report = await bench.fault("compact", particles, particles, block=4)
    report.expect("out-of-bounds write to to (parameter 1): index 4 of 4", write("compact", 3, 0))


async def test_memset_with_the_wrong_size(bench):
    report = await bench.fault("clear", ints(10), 10)
    report.expect("out-of-bounds write to y (parameter 1): ... of 10", write("clear", 0, 0))


async def test_memcpy_with_the_wrong_size(bench):
    report = await bench.fault("copy_row", ints(11), ints(10), 10)
    report.expect("out-of-bounds read of x (parameter 2): ... of 10", read("copy_row", 0, 0))


async def test_an_atomic_past_the_last_bin(bench):
    x = ints(64)
    x[41] = 16
    report = await bench.fault("histogram", x, ints(16), grid=2, block=32)
    report.expect(
        "out-of-bounds write to bins (parameter 2): index 16 of 16", Side("", "histogram", 9, 1)
    )


async def test_a_float_atomic_before_the_first_slot(bench):
    report = await bench.fault("accumulate", floats(4), -2)
    report.expect("out-of-bounds ... sums (parameter 1): index -2 of 4", Side("", "accumulate"))


@pytest.mark.parametrize("index", [8, 1 << 36])
async def test_a_bad_index_from_memory(bench, index):
    where = np.array([0, 1, index, 3])
    report = await bench.fault("gather", floats(8), where, floats(4), block=4)
    # Nothing says which argument an address far from all of them came from.
    what = "x (parameter 1): index 8 of 8" if index == 8 else "..."
    report.expect(f"out-of-bounds read of {what}", read("gather", 2, 0))


async def test_a_null_pointer(bench):
    report = await bench.fault("inclusive_guard", None, 0)
    report.expect("out-of-bounds write to", write("inclusive_guard", 0, 0))


async def test_the_line_is_in_the_helper(bench):
    report = await bench.fault("through_helper", floats(3, 8), 8, grid=3, block=8)
    report.expect("out-of-bounds write to y (parameter 1): index 24 of 24", write("put", 7, 2))


async def test_an_unrolled_loop_in_a_template(bench):
    report = await bench.fault("unrolled<double, 4>", np.zeros(4))
    report.expect(
        "out-of-bounds write to y (parameter 1): index 4 of 4",
        Side("write of 8 bytes", "unrolled", 0, 0),
    )


async def test_a_shared_array_with_no_room_for_its_halo(bench):
    report = await bench.fault("halo", floats(64), block=64)
    report.expect("out-of-bounds write to shared tile: index 64 of 64", write("halo", 63, 0))


async def test_one_shared_array_does_not_excuse_another(bench):
    report = await bench.fault("shared_before", floats(32), block=32)
    report.expect("out-of-bounds read of shared second: index -1 of 32", read("shared_before", 0))


async def test_too_little_dynamic_shared_memory(bench):
    report = await bench.fault("dynamic", floats(33), block=33, shared=32 * 4)
    report.expect("out-of-bounds write to ...shared", write("dynamic", 32, 0))


async def test_dynamic_shared_memory_was_forgotten(bench):
    report = await bench.fault("dynamic", floats(1))
    report.expect("out-of-bounds write to ...shared", write("dynamic", 0, 0))


async def test_a_global_array(bench):
    report = await bench.fault("global_array", 16)
    report.expect("out-of-bounds write to ...table: index 16 of 16", write("global_array", 0, 0))


async def test_a_constant_array(bench):
    report = await bench.fault("constant_array", floats(1), 3)
    report.expect("out-of-bounds read of ...taps: index 5 of 5", read("constant_array", 0, 0))


async def test_const_is_cast_away(bench):
    report = await bench.fault("cast_away", floats(64), floats(64), grid=2, block=32)
    report.expect("write through const x (parameter 1): index 37 of 64", write("cast_away", 5, 1))


async def test_an_atomic_on_const(bench):
    report = await bench.fault("count_in_const", ints(4))
    report.expect(
        "write through const counts (parameter 1): index 2 of 4", Side("", "count_in_const", 0, 0)
    )


async def test_a_table_of_pointers_with_one_left_out(bench):
    rows = [bench.device.zeros(n, np.float32) for n in (5, 6, 7)]
    table = np.array([row.address for row in rows], np.uint64)
    report = await bench.fault("batched", table, grid=3, uses=rows[:2])
    report.expect("access missing from uses=...float32[7]", write("batched", 0, 2))


async def test_an_overrun_of_what_is_in_uses(bench):
    row = bench.device.zeros(3, np.float32)
    report = await bench.fault("batched", np.array([row.address], np.uint64), uses=[row])
    report.expect("out-of-bounds write to ...uses=...index 3 of 3", write("batched", 0, 0))


async def test_a_pointer_in_a_struct_that_uses_leaves_out(bench):
    data = bench.device.zeros((2, 4), np.float32)
    matrix = np.array((data.address, 4), [("data", np.uint64), ("width", np.int64)])[()]
    report = await bench.fault("in_struct", matrix, floats(1), uses=[])
    report.expect("access missing from uses=...float32[2, 4]", read("in_struct", 0, 0))


async def test_a_vector_load_from_an_odd_slice(bench):
    x = bench.device.zeros(16, np.float32)
    report = await bench.fault("vector_load", x[1:], floats(1))
    report.expect("misaligned read ...x (parameter 1)", read("vector_load", 0, 0))


async def test_a_word_among_bytes(bench):
    report = await bench.fault("pack", np.zeros(16, np.int8), 6)
    report.expect("misaligned write ...bytes (parameter 1): index 6 of 16", write("pack", 0, 0))


async def test_doubles_after_an_odd_count_of_ints(bench):
    report = await bench.fault("carve", np.zeros(1), 3, shared=64)
    report.expect("misaligned write ...shared", write("carve", 0, 0))


async def test_a_step_of_a_graph(bench):
    y, kernel = bench.device.zeros(8, np.float32), bench.module["inclusive_guard"]
    graph = bench.device.graph([kernel.bind(y, n, grid=1, block=32) for n in (7, 8, 7)])
    with pytest.raises(hs.KernelFault) as caught:
        async with bench.device.open_stream() as stream:
            line = next_line()
            await stream.launch(graph)
    bench.report(caught.value, line).expect(
        "out-of-bounds write to y (parameter 1): index 8 of 8", write("inclusive_guard", 8, 0)
    )


async def test_files_with_accents_and_windows_line_ends(bench, tmp_path):
    (folder := tmp_path / "mes données").mkdir()
    header, source = folder / "opérations.h", folder / "noyau é.cu"
    texts = {
        header: """// Décale d'un cran.
            template <class T> __device__ void shift(T* y, int i) {
                y[i + 1] = 1;  // <- header
            }
            """,
        source: """#include "opérations.h"
            /* Déjà
               vu. */
            extern "C" __global__ void in_header(int* y) { shift(y, threadIdx.x); }
            extern "C" __global__ void in_source(int* y) {
                y[threadIdx.x + 1] = 1;  // <- source
            }
            """,
    }
    for path, text in texts.items():
        path.write_text(text, "utf-8", newline="\r\n")
    files = await Bench.load(bench.device, source, header)
    for mark in ("header", "source"):
        report = await files.fault(f"in_{mark}", ints(4), block=4)
        report.expect("out-of-bounds write to y (parameter 1): index 4 of 4", write(mark, 3, 0))
        assert f"// <- {mark}\n" in report.text
