"""Races that `volatile`, a fence or an atomic fails to prevent, beside the sound forms of each."""

import numpy as np
import pytest

from tests.backends.cpu.checking.reports import Side, ints, read, write

SOURCE = r"""
KERNEL add_up(volatile int* sum) {
    int old = *sum;
    *sum = old + 1;  // <- add_up
}
KERNEL overwrite(volatile int* y, int step) {
    if (threadIdx.x % 32 == 0) *y = 1 + step * INDEX;  // <- overwrite
}
enum { NONE, BLOCK, DEVICE, ORDER };
__device__ void fence(int how) {
    if (how == BLOCK) __threadfence_block();
    if (how == DEVICE) __threadfence();
}
template <class T> __device__ void pass_on(T* data, int* ready, int* y, int before, int after) {
    if (INDEX == 0) {
        *data = 42;  // <- pass_on write
        fence(before);
        atomicExch(ready, 1);
    } else if (threadIdx.x % 32 == 0) {
        if (after == ORDER)
            while (!__atomic_load_n(ready, __ATOMIC_ACQUIRE)) {}
        while (!atomicAdd(ready, 0)) {}
        fence(after);
    }
    __syncwarp();
    if (INDEX == 33) *y = *data;  // <- pass_on read
}
KERNEL plain(int* data, int* ready, int* y, int before, int after) {
    pass_on(data, ready, y, before, after);
}
KERNEL fresh(volatile int* data, int* ready, int* y, int before, int after) {
    pass_on(data, ready, y, before, after);
}
KERNEL locked(int* lock, volatile int* y, int first, int second) {
    if (threadIdx.x % 32) return;
    while (atomicCAS(lock, 0, 1)) {}
    if (INDEX == 0) {
        fence(first);
        *y = 1;  // <- first holder
    } else {
        fence(second);
        *y = 2;  // <- second holder
    }
    __threadfence();
    atomicExch(lock, 0);
}
KERNEL count(float* counts, int stride) {
    atomicAdd_block(counts + stride * blockIdx.x, 1.0f);  // <- count
}
KERNEL last_group(int* partial, unsigned* done, int* y) {
    __shared__ bool last;
    atomicAdd_block(partial + blockIdx.x, 1);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) last = atomicInc(done, gridDim.x) == gridDim.x - 1;
    __syncthreads();
    if (last && threadIdx.x < gridDim.x) atomicAdd(y, partial[threadIdx.x]);
    if (last && threadIdx.x == 1) *(volatile unsigned*)done = 0;
}
KERNEL ticket_lock(int* tickets, volatile int* serving, int* y) {
    if (threadIdx.x % 32) return;
    for (int ticket = atomicAdd(tickets, 1); *serving != ticket;) {}
    __threadfence();
    *y += 1;
    __threadfence();
    *serving += 1;
}
KERNEL volatile_unlock(int* lock, volatile int* notes, int* y) {
    if (threadIdx.x % 32) return;
    while (atomicCAS(lock, 0, 1)) {}
    __threadfence();
    for (int i = 0; i < 8; i++) notes[i] += 1;
    *y += 1;
    __threadfence();
    *(volatile int*)lock = 0;
}
KERNEL take_turns(volatile int* turn, int* log, int* y) {
    if (threadIdx.x % 32) return;
    while (*turn != INDEX / 32) {}
    atomicAdd(y, 1);
    *turn = INDEX / 32 + 1;
}
"""

NONE, BLOCK, DEVICE, ORDER = range(4)
TWO_GROUPS, TWO_WARPS = {"grid": 2, "block": 32}, {"grid": 1, "block": 64}


@pytest.mark.parametrize("shape", [{"grid": 2}, {"block": 2}])
async def test_a_lost_update(bench, shape):
    report = await bench.fault("add_up", ints(1), **shape)
    side = Side("volatile write", "add_up")
    report.expect("race on sum (parameter 1)... an update can be lost", side, side)


@pytest.mark.parametrize("shape", [TWO_GROUPS, TWO_WARPS])
async def test_volatile_stores_race_if_they_differ(bench, shape):
    assert await bench.run("overwrite", ints(1), 0, **shape) == [1]
    report = await bench.fault("overwrite", ints(1), 1, **shape)
    report.expect("race on y (parameter 1)", write("overwrite"), write("overwrite"))


@pytest.mark.parametrize(
    ("name", "shape", "fences", "cause"),
    [
        ("plain", TWO_GROUPS, (DEVICE, NONE), "the reader needs"),
        ("plain", TWO_GROUPS, (DEVICE, BLOCK), "the reader needs"),
        ("plain", TWO_GROUPS, (BLOCK, DEVICE), "__threadfence_block"),
        ("fresh", TWO_GROUPS, (BLOCK, DEVICE), "__threadfence_block"),
    ],
)
async def test_a_fence_that_is_missing_or_too_narrow(bench, name, shape, fences, cause):
    report = await bench.fault(name, ints(1), ints(1), ints(1), *fences, **shape)
    report.expect(f"race on data ...; {cause}", write("pass_on write"), read("pass_on read"))


@pytest.mark.parametrize(
    ("name", "shape", "fences"),
    [
        ("plain", TWO_GROUPS, (DEVICE, DEVICE)),
        ("plain", TWO_GROUPS, (DEVICE, ORDER)),
        ("plain", TWO_WARPS, (BLOCK, BLOCK)),
        ("fresh", TWO_GROUPS, (DEVICE, NONE)),
    ],
)
async def test_fences_that_suffice(bench, name, shape, fences):
    *_, y = await bench.run(name, ints(1), ints(1), ints(1), *fences, **shape)
    assert y == 42


@pytest.mark.parametrize(("shape", "enough"), [(TWO_GROUPS, DEVICE), (TWO_WARPS, BLOCK)])
async def test_every_holder_of_a_lock_has_to_fence(bench, shape, enough):
    assert await bench.run("locked", ints(1), ints(1), enough, enough, **shape) == [0, 2]
    for fences in (enough - 1, enough), (enough, enough - 1):
        report = await bench.fault("locked", ints(1), ints(1), *fences, **shape)
        report.expect("race on y ...; each holder", write("first holder"), write("second holder"))


async def test_a_block_atomic_serves_one_group(bench):
    [counts] = await bench.run("count", np.zeros(2, np.float32), 1, **TWO_GROUPS)
    assert list(counts) == [32, 32]
    report = await bench.fault("count", np.zeros(2, np.float32), 0, **TWO_GROUPS)
    sides = (Side("atomic", "count", group=group) for group in range(2))
    report.expect("race on counts ...; a _block atomic", *sides)


async def test_a_last_group_that_fences_only_before_its_ticket(bench):
    *_, y = await bench.run(
        "last_group", ints(4), np.zeros(1, np.uint32), ints(1), grid=4, block=64
    )
    assert y == 256


@pytest.mark.parametrize("name", ["ticket_lock", "volatile_unlock", "take_turns"])
async def test_volatile_words_that_pass_a_turn_on(bench, name):
    *_, y = await bench.run(name, ints(1), ints(8), ints(1), grid=4, block=96)
    assert y == 12
