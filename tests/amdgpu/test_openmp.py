"""`hs.teams`: OpenMP's rules, worked by hand for a device of 10 compute units (40 teams)."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest

import hsastream as hs
from hsastream.amdgpu import openmp
from hsastream.amdgpu.openmp import KernelEnvironment
from hsastream.args import geometry
from hsastream.backends.base import Limits

MOST = 2**32 - 1
LIMITS = Limits(
    block=(1024, 1024, 1024),
    groups=(MOST, MOST, MOST),
    items=(MOST, MOST, MOST),
    shared_bytes=65536,
    warp_size=64,
    compute_units=10,
    memory_bytes=0,
    cache_bytes=0,
)
GENERIC, MIXED = KernelEnvironment("generic"), KernelEnvironment("generic-spmd")
NUM_TEAMS, THREAD_LIMIT, PER_UNIT, FEWEST = geometry._TEAMS_VARIABLES
REUSE = "LIBOMPTARGET_REUSE_BLOCKS_FOR_HIGH_TRIP_COUNT"
STRIDE = """extern "C" __global__ void count(int *v, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        v[i] += i;
}"""


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for variable in (NUM_TEAMS, THREAD_LIMIT, PER_UNIT, FEWEST, REUSE):
        monkeypatch.delenv(variable, raising=False)


def shape(grid, environment=None, block=None, *, most=1024, required=None) -> tuple[int, int]:
    info = SimpleNamespace(
        reqd_workgroup_size=required,
        max_flat_workgroup_size=most,
        wavefront_size=64,
        group_segment_fixed_size=0,
    )
    entry = SimpleNamespace(info=info, environment=environment, cooperative=False, cluster=None)
    found = geometry.resolve(entry, LIMITS, grid, block, 0)
    assert found.mode == (environment.mode if environment else "spmd")
    return found.groups[0], found.block[0]


@pytest.mark.parametrize(
    ("clauses", "environment", "expected"),
    [
        ((), None, (40, 256)),
        ((0,), None, (40, 256)),
        ((10**12,), None, (40, 256)),
        ((40 * 128 + 1,), None, (21, 256)),
        ((40 * 128,), None, (40, 128)),
        ((40 * 32 + 1,), None, (21, 64)),
        ((40 * 32 - 1,), None, (40, 32)),
        ((33,), None, (2, 32)),
        ((101, None, 100), None, (2, 100)),
        ((5, 77), None, (77, 256)),
        ((None, 10**9), None, (MOST // 1024, 256)),
        ((None, None, 5000), None, (40, 1024)),
        ((7,), GENERIC, (7, 256)),
        ((99, None, 100), GENERIC, (40, 164)),
        ((7, None, 100), MIXED, (7, 100)),
        ((), KernelEnvironment(min_threads=512), (40, 512)),
        ((None, None, 128), KernelEnvironment("generic", max_threads=128), (40, 128)),
        ((10**6,), KernelEnvironment(max_teams=3), (3, 256)),
    ],
)
def test_clauses(clauses, environment, expected):
    assert shape(hs.teams(*clauses), environment) == expected


@pytest.mark.parametrize(
    ("variable", "value", "clauses", "expected"),
    [
        (NUM_TEAMS, "6", (), (6, 256)),
        (NUM_TEAMS, "6", (None, 9), (6, 256)),
        (NUM_TEAMS, "600", (), (40, 256)),
        (NUM_TEAMS, "-1", (), (40, 256)),
        (THREAD_LIMIT, " 48 ", (None, None, 100), (40, 48)),
        (PER_UNIT, "1", (10**6,), (10, 256)),
        (FEWEST, "8", (33,), (5, 8)),
        (REUSE, "False", (10**6,), (3907, 256)),
    ],
)
def test_variables_are_read_at_the_call(monkeypatch, variable, value, clauses, expected):
    earlier = hs.teams(*clauses)
    before = shape(earlier)
    monkeypatch.setenv(variable, value)
    assert shape(hs.teams(*clauses)) == expected and shape(earlier) == before


def test_the_kernels_own_sizes_hold():
    assert shape(hs.teams(10**6), most=96) == (40, 96)
    assert shape(hs.teams(130), required=(128, 1, 1)) == shape(hs.teams(130), block=128) == (2, 128)
    with pytest.raises(hs.GeometryError, match="one dimension"):
        shape(hs.teams(), block=(8, 8))
    with pytest.raises(hs.GeometryError, match="exceeds thread_limit=4"):
        shape(hs.teams(thread_limit=4), block=8)


def test_equal_requests_are_one_object():
    grid = hs.teams(np.int64(9), thread_limit=3)
    assert grid is hs.teams(9, None, 3) and repr(grid) == "teams(trip_count=9, thread_limit=3)"


@pytest.mark.parametrize("clauses", [(-1,), (1.0,), ([1],), (np.ones(2),), (1, 0), (1, 1, "2")])
def test_bad_clauses(clauses):
    with pytest.raises(hs.GeometryError, match="must be an integer"):
        hs.teams(*clauses)


@pytest.mark.parametrize("variable", [NUM_TEAMS, REUSE])
def test_bad_variables(monkeypatch, variable):
    monkeypatch.setenv(variable, "many")
    with pytest.raises(hs.GeometryError, match=f"{variable} must be .* 'many'"):
        hs.teams()


def test_a_kernels_environment_is_read_or_refused():
    data = struct.pack("<4B6i20x", 1, 1, 3, 0, 1, 128, 1, -1, 8, 1024)
    assert openmp.kernel_environment("k", data) == KernelEnvironment(
        "generic-spmd", 1, 128, -1, 8192
    )
    for unknown in (data[:24], data.replace(b"\3", b"\7"), b""):
        with pytest.raises(hs.LoadError, match="OpenMP environment of k"):
            openmp.kernel_environment("k", unknown)


async def test_any_striding_kernel_takes_teams(device):
    count, values = (await device.compile(STRIDE))["count"], device.zeros(3000, np.int32)
    async with device.open_stream() as stream:
        for grid in (hs.teams(3000), hs.teams(3000, num_teams=2, thread_limit=7)):
            await stream.launch(count, values, 3000, grid=grid)
    assert (await values.download()).tolist() == list(range(0, 6000, 2))
