"""Which job the one helper of a two-core device works on."""

import contextlib
import os

import numpy as np
import pytest

from hsastream.backends.base import Priority
from hsastream.backends.cpu import host
from hsastream.backends.cpu.compiler import HostCompiler
from tests.backends.cpu.test_queues import Rig
from tests.backends.hsa.harness import eventually

# A group runs until `flags[0]` passes its index. `flags[1]` counts those that have started.
SOURCE = r"""
#include <sys/resource.h>
extern "C" __global__ void steps(volatile int* flags) {
    atomicAdd((int*)flags + 1, 1);
    while (flags[0] <= blockIdx.x) __nanosleep(50000);
}
extern "C" __global__ void niceness(volatile int* flags) {
    flags[2 + blockIdx.x] = getpriority(PRIO_PROCESS, 0);
    atomicAdd((int*)flags + 1, 1);
    while (flags[1] < gridDim.x) __nanosleep(50000);
}
"""
GROUPS = 8  # so few that each is claimed singly
LOW, NORMAL, HIGH, OWN = Priority


@pytest.fixture(scope="module")
def code():
    return HostCompiler().compile(SOURCE, []).code


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: 2)


@contextlib.contextmanager
def held_jobs(code, *priorities):
    """Starts a job on a ring of each priority, in turn. The helper is in the first."""
    jobs = np.zeros((len(priorities), 2), np.int32)
    with Rig(code, len(priorities), priorities) as rig:
        try:
            for ring, flags in enumerate(jobs):
                rig.launch(ring, "steps", flags, groups=GROUPS)
                eventually(lambda ring=ring: jobs[ring, 1] == (1 if ring else 2))
            yield jobs
        finally:
            jobs[:, 0] = GROUPS
        assert all(rig.wait(ring, 1) for ring in range(len(jobs)))
    assert (jobs[:, 1] == GROUPS).all()


def started(jobs, total):
    eventually(lambda: jobs[:, 1].sum() == total)
    return jobs[:, 1].tolist()


@pytest.mark.parametrize(
    ("first", "second", "leaves"),
    [
        (LOW, NORMAL, True),
        (NORMAL, HIGH, True),
        (NORMAL, OWN, True),
        (NORMAL, NORMAL, False),
        (HIGH, OWN, False),
        (NORMAL, LOW, False),
    ],
)
def test_a_helper_leaves_a_job_only_for_a_higher_one(code, first, second, leaves):
    with held_jobs(code, first, second) as jobs:
        jobs[0, 0] = 2
        assert started(jobs, 5) == ([3, 2] if leaves else [4, 1])


@pytest.mark.parametrize("others", [(NORMAL, LOW), (LOW, NORMAL)])
def test_a_free_helper_joins_the_highest_job(code, others):
    with held_jobs(code, HIGH, *others) as jobs:
        jobs[0, 0] = GROUPS
        assert started(jobs, GROUPS + 3)[1:] == [1 + (each == NORMAL) for each in others]


def test_a_low_queue_gives_way_but_the_helper_that_it_starts_does_not(code):
    flags, ours = np.zeros(4, np.int32), os.getpriority(os.PRIO_PROCESS, 0)
    with Rig(code, 1, [LOW]) as rig:
        assert rig.wait(0, rig.launch(0, "niceness", flags, groups=2))
    assert sorted(flags[2:]) == [ours, min(ours + 10, 19)]
