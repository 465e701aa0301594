"""OpenMP target regions, with LLVM's own device runtime."""

import struct
from functools import partial

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.native._launch import unwrap
from tests import toolchain
from tests.backends.hsa.running import on_gpu, run

# A region's parameters are its variables, in the order in which it first uses them.
SOURCE = """
int omp_get_num_devices(void), omp_get_num_threads(void), omp_get_num_teams(void);
int omp_get_team_num(void);
void *malloc(unsigned long);
void scale(int n, float *v, float k) {
#pragma omp target teams distribute parallel for
    for (int i = 0; i < n; i++) v[i] *= k;
}
void sum(int n, int *v, long total) {
#pragma omp target teams distribute parallel for reduction(+ : total)
    for (int i = 0; i < n; i++) {
        total += v[i];
        if (v[i] < 0) __builtin_trap();
    }
}
void table(int n, int *v) {
#pragma omp target teams distribute
    for (int row = 0; row < n; row++) {
        v[row * 8] = omp_get_num_teams();
#pragma omp parallel for
        for (int i = 1; i < 8; i++) v[row * 8 + i] = row * i;
    }
}
void chosen(int n, int *v) {
#pragma omp target teams num_teams(n)
    v[omp_get_team_num()] = omp_get_num_teams();
}
void serial(long *v, unsigned long opaque) {
#pragma omp target
    {
        v[0] = omp_get_num_devices();
        if (opaque) ((void (*)(void))opaque)();  // which keeps it in generic mode
        long *block = malloc(8);
        v[1] = (long)block, *block = 40;
#pragma omp parallel for
        for (int i = 2; i < 100; i++) v[i] = *block + omp_get_num_threads();
    }
}
"""


def region(module, function: str, signature: str | None = None) -> hs.Kernel:
    (name,) = (name for name in module if f"_{function}_l" in name)
    return module.kernel(name, signature=signature)


async def launch(device, kernel, *args, **clauses) -> tuple[str, int, int]:
    """Returns the mode, the teams and the threads."""
    bound = kernel.bind(*args, grid=hs.teams(**clauses))
    await run(device, bound, grid=None, block=None)
    op = unwrap(bound).op
    shape = op.signature.resolve(op.grid, op.block, op.shared)
    group_size, items = struct.unpack_from("<4xH6xI", op.image)  # what the GPU is given
    assert (group_size, items) == (shape.block[0], shape.items[0])
    return shape.mode, shape.groups[0], shape.block[0]


async def check_loop(device, module) -> None:
    values = await device.upload(np.arange(5000, dtype=np.float32))
    typed = region(module, "scale", "int, float*, float")
    assert await launch(device, typed, 4999, values, 0.5, trip_count=4999) == ("spmd", 16, 256)
    arguments = np.int32(70), values, np.float32(-4)
    shape = await launch(device, region(module, "scale"), *arguments, trip_count=70)
    assert shape == ("spmd", 3, 32)
    factors = np.repeat([-2, 0.5, 1], [70, 4929, 1])
    assert np.array_equal(await values.download(), np.arange(5000) * factors)
    with pytest.raises(hs.GeometryError, match="one dimension"):
        typed.bind(1, values, 1, grid=(1, 2), block=64)


async def check_reductions(device, module) -> None:
    """From several streams at once, though they share one reduction buffer."""
    kernel = region(module, "sum", "int, long*, const int*")
    values = await device.upload(np.arange(1000, dtype=np.int32))

    async def add_up(count: int) -> None:
        total = await device.upload(np.int64([5]))
        await launch(device, kernel, count, total, values, trip_count=count)
        assert (await total.download()).tolist() == [5 + sum(range(count))]

    # The last team traps after the others have counted themselves in.
    spoilt = await device.upload(np.int32([1] * 480 + [-1] * 32))
    with pytest.raises(hs.KernelFault, match="trap"):
        await launch(device, kernel, 512, device.zeros(1, np.int64), spoilt, trip_count=512)
    async with trio.open_nursery() as nursery:
        for count in (1000, 999, 333, 1):
            nursery.start_soon(add_up, count)


async def check_generic_modes(device, module) -> None:
    cells = device.zeros((5, 8), np.int32)
    shape = await launch(device, region(module, "table", "int, int*"), 5, cells, trip_count=5)
    assert shape == ("generic-spmd", 5, 256)
    assert (await cells.download()).tolist() == [
        [5, *(r * i for i in range(1, 8))] for r in range(5)
    ]
    counts, chosen = device.zeros(4, np.int32), region(module, "chosen")
    await launch(device, chosen, counts, np.int32(3), num_teams=3)
    assert (await counts.download()).tolist() == [3, 3, 3, 0]
    out = device.zeros(100, np.int64)
    shape = await launch(device, region(module, "serial", "long*, long"), out, 0, thread_limit=64)
    assert shape == ("generic", 1, 128)
    devices, block, *rest = (await out.download()).tolist()
    assert devices == 1 and block and rest == [40 + 64] * 98


@on_gpu("gfx90a", queues=4, **{f"clang{n}": partial(toolchain.openmp, SOURCE, n) for n in (19, 22)})
async def test_target_regions(device, module):
    await check_loop(device, module)
    await check_reductions(device, module)
    await check_generic_modes(device, module)
