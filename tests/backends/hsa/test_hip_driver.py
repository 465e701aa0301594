"""The direct call's driver by itself, on the real HIP runtime."""

import ctypes
import os
import signal
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import CFUNCTYPE, byref, c_int, c_void_p
from pathlib import Path

import numpy as np
import pytest

import hsastream as hs
from hsastream.abi.packet import PACKET_BYTES, Geometry
from hsastream.amdgpu.target import Target
from hsastream.backends import hsa
from hsastream.backends.base import Rpc
from hsastream.backends.hsa.compiler import PlainCompiler
from hsastream.compiler.cache import compile_cached
from tests import vgpu
from tests.backends.hsa import hip_tensor
from tests.backends.hsa.harness import ROOT
from tests.backends.hsa.hip_tensor import COUNT, Tensor
from tests.backends.hsa.test_external import FILLED, code, run
from tests.backends.hsa.test_hip_streams import LEGACY, NON_BLOCKING, NULL, PER_THREAD, capture
from tests.vgpu.selftest import hip

__all__ = ["run"]

SOURCE = Path(__file__).with_name("direct.hip").read_text()
KERNARG_AT = 40
Launch = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)


class Direct:
    """Stands in for the direct call."""

    def __init__(self, index=0, options=()):
        self.driver = hsa.open_driver(index)
        self.program = self.driver.load(compile_cached(self.driver.compiler, SOURCE, options))
        self.entries = {entry.info.name: entry for entry in self.program.entries}

    def launch(self, name, stream, arguments=b"", items=(1, 1, 1), block=(1, 1, 1), shared=0):
        image = self.entries[name].template().with_geometry(Geometry(items, block, 3, shared))
        image[PACKET_BYTES : PACKET_BYTES + len(arguments)] = arguments
        packet = ctypes.addressof(ctypes.c_char.from_buffer(image))
        struct.pack_into("<Q", image, KERNARG_AT, packet + PACKET_BYTES)
        launcher = self.driver.launcher
        if status := Launch(c_void_p.from_address(launcher).value)(launcher, packet, stream):
            raise self.driver.error(status, name)

    def run(self, name, tensor, **geometry):
        self.launch(name, tensor.stream, bytes(tensor.pointer), **geometry)
        self.driver.finish(tensor.stream.value, name)
        return tensor.tolist()

    def add(self, tensor, stream):
        arguments = struct.pack("Pbd", tensor.pointer.value, 1, 2.0)
        self.launch("add", stream, arguments, (COUNT, 1, 1), (COUNT, 1, 1))


def current_device():
    hip.call("hipGetDevice", byref(index := c_int()))
    return index.value


def replay(graph, stream, times):
    ready = hip.create("hipGraphInstantiate", graph, None, None, ctypes.c_size_t(0))
    for _ in range(times):
        hip.call("hipGraphLaunch", ready, stream)
    hip.call("hipStreamSynchronize", stream)


@contextmanager
def printed():
    """What reaches the descriptor, which for a file is only what was flushed."""
    lines, before = [], os.dup(1)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 1)
        yield lines
        os.dup2(before, 1)
        file.seek(0)
        lines += file.read().splitlines()


async def opening():
    with pytest.raises(hs.DeviceUnavailable, match="not loaded HIP"):
        hsa.open_driver(0)
    Tensor(code())
    before = set(Path("/proc/self/task").iterdir()), dict(os.environ)
    driver = hsa.open_driver(0)
    assert (set(Path("/proc/self/task").iterdir()), dict(os.environ)) == before
    with pytest.raises(hs.DeviceUnavailable, match="HIP's device 1"):
        hsa.open_driver(1)
    with pytest.raises(hs.LoadError, match="gfx90a"):
        driver.load(PlainCompiler(Target("gfx90a")).compile("__global__ void k() {}", []))
    hip.call("hipGetLastError")
    async with hs.open_device("hsa") as device:
        for name in ("block", "items", "shared_bytes", "warp_size", "compute_units", "cache_bytes"):
            assert getattr(driver.limits, name) == getattr(device.limits, name), name
        assert driver.limits.memory_bytes == device.limits.memory_bytes
        assert np.allclose(driver.limits.groups, device.limits.groups, atol=1)


def test_opening_starts_nothing_and_finds_the_devices_limits(run):
    run(opening)


async def features():
    theirs, direct = Tensor(code()), Direct()
    direct.launch("nothing", theirs.stream)
    direct.run("insist", theirs)
    assert [direct.run("count", theirs)[0] for _ in range(2)] == [15, 25]
    address, size = direct.program.variable("total")
    hip.download(c_void_p(address), total := np.zeros(1, np.int32))
    assert (total[0], size, direct.program.variable("absent")) == (25, 4, None)
    with printed() as lines:
        direct.run("say", theirs)
        direct.run("say_within", theirs)
    assert lines == ["x is 25", "hm"]
    assert direct.run("allocate", theirs)[0] == 9
    shape = direct.run("shape", theirs, items=(8, 15, 6), block=(4, 5, 6), shared=1024)
    assert shape[:8] == [2, 3, 1, 4, 5, 6, 7, 8]
    sums = direct.run("sum_warps", theirs, items=(COUNT, 1, 1), block=(COUNT, 1, 1))
    assert sums == [sum(range(32))] * 32 + [sum(range(32, 64))] * 32


def test_what_our_compiler_offers_works_under_hip(run):
    run(features)


async def speakers():
    def found(*options):
        return {name: entry.rpc for name, entry in Direct(0, options).entries.items() if entry.rpc}

    Tensor(code())
    assert found() == {"say": Rpc.PRINTS, "say_within": Rpc.PRINTS, "ask": Rpc.CALLS}
    # The compiler cannot see through the check of a warp.
    assert found("-DQUIET", "-DHS_CHECK_WARPS") == {}
    for option in ("-O0", "-mcode-object-version=4", "-mprintf-kind=buffered"):
        rpc = found(option)
        assert rpc["say"] & rpc["say_within"] & Rpc.PRINTS and rpc["ask"] & Rpc.CALLS, option


def test_only_printf_counts_as_printing(run):
    run(speakers)


async def ordered():
    theirs = Tensor(code())
    gate = theirs.fill_behind_gate()
    direct = Direct()  # which must not wait for the device
    side = hip.create("hipStreamCreateWithFlags", NON_BLOCKING).value
    direct.add(theirs, theirs.stream)
    last = theirs.stream.value
    for stream in (side, NULL, PER_THREAD, LEGACY):
        direct.driver.follow(stream, last)
        direct.add(theirs, last := stream)
    gate[0] = 1
    direct.driver.finish(last, "add")
    assert theirs.tolist() == (FILLED + 15).tolist()
    hip.call("hipStreamDestroy", c_void_p(side))
    with pytest.raises(hs.ArgumentError, match="could not launch add"):
        direct.add(theirs, side)
    hip.call("hipGetLastError")


def test_launches_keep_the_order_of_every_kind_of_stream(run):
    run(ordered)


async def captured():
    theirs, other = Tensor(code()), Tensor(code())
    with capture(theirs.stream) as graph:
        direct = Direct()
        assert direct.driver.capturing(theirs.stream.value)
        assert not direct.driver.capturing(other.stream.value)
        direct.add(theirs, theirs.stream)
        direct.program.variable("total")
        direct.add(other, other.stream)
        direct.driver.finish(other.stream.value, "add")
    assert (theirs.tolist(), other.tolist()) == ([0] * COUNT, [3] * COUNT)
    replay(graph, theirs.stream, 2)
    assert theirs.tolist() == [6] * COUNT


def test_a_first_use_may_be_inside_a_capture(run):
    run(captured)


async def second_gpu():
    theirs = Tensor(code(), device=1)

    def elsewhere():
        direct = Direct(1)
        for stream in (theirs.stream.value, NULL):
            direct.add(theirs, stream)
            direct.driver.finish(stream, "add")
        return current_device()

    with ThreadPoolExecutor() as pool:
        assert pool.submit(elsewhere).result() == 0
    assert theirs.tolist() == [6] * COUNT


def test_another_thread_reaches_hips_second_gpu_and_keeps_its_own(run):
    run(second_gpu, gpus=2, HIP_VISIBLE_DEVICES="1,0")


def fail_an_assert():
    theirs, direct = Tensor(hip.build(hip_tensor.SOURCE)), Direct()
    direct.add(theirs, theirs.stream)
    direct.run("insist", theirs)


def test_a_failed_assert_is_reported_and_ends_the_process_as_in_hip(rocm):
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"import {__name__} as tests; tests.fail_an_assert()"
    )
    options = {"env": vgpu.environment(), "cwd": ROOT, "capture_output": True, "timeout": 45}
    result = subprocess.run([sys.executable, "-c", program], **options)
    assert b"x[0] == 0" in result.stderr
    assert result.returncode == -signal.SIGABRT
