"""Under a stand-in for rocprofiler, which `profiler.cpp` describes."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import vgpu
from tests.backends.hsa.harness import Gpu, eventually, python


@pytest.fixture(scope="module")
def profile(rocm, kernels, tmp_path_factory):
    library = tmp_path_factory.mktemp("profiler") / "libprofiler.so"
    source = Path(__file__).with_name("profiler.cpp")
    options = "-std=c++17", "-shared", "-fPIC", "-pthread", f"-isystem{rocm}/include/hsa"
    subprocess.run(["c++", *options, source, "-o", library], check=True)

    def run(check):
        env = vgpu.environment() | {"HSA_TOOLS_LIB": str(library)}
        python(f"import {__name__} as tests; tests.{check.__name__}()", kernels, env=env)

    return run


def tool():
    return ctypes.CDLL(os.environ["HSA_TOOLS_LIB"])


def kernels_are_traced():
    with Gpu() as gpu:
        ring, log, copy = gpu.ring(capacity=4), gpu.host(8), gpu.host(8)
        tool().pause_tracing(True)  # so every signal that it raised stays raised
        gate = ring.hold()
        timed = ring.launch("append", log, 1, timed=True)
        assert ring.completed() == 0
        gate[0] = 1
        ring.wait(timed)
        start, end = ring.consumer.times(timed)
        assert start <= end
        for value in (2, 3, 4):
            ring.wait(ring.launch("append", log, value))
        ring.wait(last := ring.copy(copy, log, log.nbytes))  # in the timed kernel's slot
        tool().pause_tracing(False)
        eventually(lambda: tool().traced_kernels() == 5)
        assert ring.completed() == last and copy[:5].tolist() == [4, 1, 2, 3, 4]


def test_a_trace_shows_each_kernel_and_moves_no_counter(profile):
    profile(kernels_are_traced)


def fill_ends():
    with Gpu() as gpu:
        ring, target = gpu.ring(), gpu.host(1 << 20, np.uint8)
        ring.wait(ring.fill(target, target.nbytes, b"\7"))
        assert (target == 7).all() and tool().traced_copies() == 3


def test_a_fill_ends_though_its_rounds_set_no_event(profile):
    profile(fill_ends)


def trap_is_survived():
    with Gpu() as gpu:
        ring, log = gpu.ring(), gpu.host(2)
        failed, last = ring.launch("trap"), ring.launch("append", log, 5)
        gpu.sleep_until(ring.halted)
        ring.cancel(failed)
        ring.consumer.restart()
        ring.wait(last)
        assert log.tolist() == [1, 5]
        eventually(lambda: tool().destroys_held() == 1)


def test_a_queue_that_the_tool_will_not_destroy_holds_up_nothing(profile):
    profile(trap_is_survived)
