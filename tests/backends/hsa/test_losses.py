"""Memory faults beside the real HIP runtime."""

import os
import resource
import signal
import subprocess
import sys
from ctypes import c_void_p
from pathlib import Path

import pytest

import hsastream as hs
from hsastream.backends import hsa
from tests import toolchain, vgpu
from tests.backends.hsa import hip_tensor
from tests.backends.hsa.harness import ROOT, Gpu
from tests.backends.hsa.test_faults import UNMAPPED, lose
from tests.backends.hsa.test_hip_streams import streams_of
from tests.vgpu.selftest import hip


@pytest.fixture(scope="module")
def outcome(kernels, tmp_path_factory):
    theirs = tmp_path_factory.mktemp("losses") / "tensor.co"
    theirs.write_bytes(toolchain.hiprtc(hip_tensor.SOURCE))

    def run(check, *arguments):
        program = f"import {__name__} as tests; tests.{check.__name__}(*{arguments})"
        command = [sys.executable, "-c", program, kernels, theirs]
        env = vgpu.environment(gpus=2)
        done = subprocess.run(
            command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=60
        )
        return done.returncode, done.stderr

    return run


def tensor():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return hip_tensor.Tensor(Path(sys.argv[2]).read_bytes(), 0)


def fault_and_wait(theirs):
    theirs.launch("twice", c_void_p(UNMAPPED))
    hip.call("hipStreamSynchronize", theirs.stream)


def hip_faults(beside):
    theirs = tensor()
    if beside == "a lost GPU":
        lose(1).backend.close(stuck=True)
    else:
        ring = Gpu().ring()
        ring.wait(ring.launch("append", ring.gpu.host(2), 1))
        if beside == "our work":
            ring.hold()
    fault_and_wait(theirs)


@pytest.mark.parametrize("beside", ["an idle device", "our work", "a lost GPU"])
def test_a_fault_that_we_do_not_raise_ends_the_process(outcome, beside):
    status, stderr = outcome(hip_faults, beside)
    assert status == -signal.SIGABRT and "Memory access fault" in stderr, stderr


def waits_end():
    theirs, driver = tensor(), hsa.open_driver(0)
    theirs.fill_behind_gate()  # which stays shut, as a lost GPU would leave HIP's work
    wait = streams_of().mark(theirs.stream.value)
    lose(0)
    with pytest.raises(hs.DeviceLost, match="never finish"):
        wait()
    with pytest.raises(hs.DeviceLost, match=r"cannot finish slow_fill.*memory fault"):
        driver.finish(theirs.stream.value, "slow_fill")
    with pytest.raises(hs.DeviceLost, match="cannot load"):
        driver.load(None)
    os._exit(0)  # HIP's own exit would wait for its stream


def test_our_fault_is_raised_beside_hip_and_ends_our_waits_for_it(outcome):
    assert outcome(waits_end) == (0, "")
