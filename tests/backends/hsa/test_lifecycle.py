"""Finding, opening, loading and closing."""

import collections
import errno
import itertools
import os
from contextlib import suppress
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from hsastream.amdgpu.code_object import Target
from hsastream.backends import hsa
from hsastream.backends.base import ring_counts
from hsastream.backends.hsa import compiler, libraries, runtime
from hsastream.compiler.base import Image
from hsastream.errors import CompileError, DeviceUnavailable, LoadError, OutOfMemory
from tests import vgpu
from tests.backends.hsa.harness import Gpu, code, eventually, isolated
from tests.kit import run_script

TAKES = {
    "hsa_amd_signal_create": "hsa_signal_destroy",
    "hsa_queue_create": "hsa_queue_destroy",
    "hsa_amd_memory_pool_allocate": "hsa_amd_memory_pool_free",
    "hsa_executable_create_alt": "hsa_executable_destroy",
    "hsa_code_object_reader_create_from_memory": "hsa_code_object_reader_destroy",
}


class Ledger:
    """Counts what ROCr hands out, and fails the call numbered `fail_at`."""

    def __init__(self):
        self.counts, self.fail_at, self.calls = collections.Counter(), None, 0
        self._call, runtime.shared_runtime().call = runtime.shared_runtime().call, self

    def __call__(self, name, *arguments):
        self.calls += name not in TAKES.values()
        if self.calls == self.fail_at and name not in TAKES.values():
            raise runtime.HsaError(name, 0x1008, "a planted error")
        self._call(name, *arguments)
        self.counts[name] += 1

    def held(self):
        return {
            take: count
            for take, give in TAKES.items()
            if (count := self.counts[take] - self.counts[give])
        }


def watchers():
    found = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has just ended
            found += [task] * ((task / "comm").read_text() == "hs-hsa-watcher\n")
    return found


@pytest.mark.parametrize(
    ("number", "present", "advice"),
    [(errno.ENOENT, False, "no AMD GPU driver"), (errno.EACCES, True, "Join the group")],
)
def test_a_driver_that_does_not_open_is_explained(monkeypatch, number, present, advice):
    def refuse(path, flags):
        raise OSError(number, os.strerror(number), path)

    monkeypatch.setattr(runtime, "_runtime", None)  # an earlier test may have started ROCr
    monkeypatch.setattr(os, "open", refuse)
    assert hsa.hardware_present() is present
    with pytest.raises(DeviceUnavailable, match=advice):
        hsa.discover()


@isolated()
def test_missing_libraries_are_explained():
    runtime.LIBRARY_NAMES = compiler.LIBRARY_NAMES = ("libabsent.so",)
    with pytest.raises(DeviceUnavailable, match=r"libabsent\.so.*ROCM_PATH"):
        hsa.discover()
    with pytest.raises(CompileError, match="needs hiprtc"):
        compiler.HiprtcCompiler(Target("gfx942")).compile("", ())


@isolated()
def test_a_loaded_rocr_is_shared_and_hip_is_never_loaded():
    def mapped():
        return Path("/proc/self/maps").read_text()

    assert hsa.hardware_present() and "libhsa-runtime64" not in mapped()
    assert libraries.open_library(runtime.LIBRARY_NAMES).hsa_init() == 0
    root = os.environ.pop("ROCM_PATH")
    runtime.shared_runtime()
    os.environ["ROCM_PATH"] = root
    with Gpu(blits=True) as gpu:
        assert gpu.backend.info.arch == "gfx942" and gpu.backend.limits.shared_bytes == 65536
    assert "libamdhip64" not in mapped()


@isolated()
def test_closing_leaves_nothing_behind():
    ledger = Ledger()
    with Gpu() as gpu:
        ring = gpu.ring()
        ring.wait(ring.fill(gpu.allocate(1 << 20, "device"), 1 << 20, b"x"))
        assert ledger.held().keys() == TAKES.keys() and len(watchers()) == 1
    assert not ledger.held()
    eventually(lambda: not watchers())


@isolated()
def test_a_failure_at_any_step_releases_the_earlier_ones():
    with Gpu() as gpu, capture_logs() as events:
        ring = int(gpu.ring(4).consumer._ring)
        info, ledger = gpu.backend.info, Ledger()
        for step in itertools.count(1):
            ledger.calls, ledger.fail_at, backend = 0, step, None
            try:
                backend = hsa.open_backend(info, gpu.wake_fd, 1)
                backend.load(Image(code())).unload()
                backend.consume(ring)
            except (DeviceUnavailable, LoadError, OutOfMemory) as error:
                assert "a planted error" in str(error)
            if backend:
                backend.close(stuck=False)
            assert not ledger.held()
            if ledger.calls < step:
                break
        assert step > 30
        logged = collections.Counter(event["event"] for event in events)
        assert logged.keys() == {"compiled", "no_copy_kernels", "write_back_failed"}
        assert logged["write_back_failed"] == 2  # unload, close
        ledger.fail_at = None


@isolated()
def test_the_watcher_sleeps_while_it_waits():
    def asleep():
        return [(task / "stat").read_text().split()[2] for task in watchers()] == ["S"]

    with Gpu() as gpu:
        ring = gpu.ring()
        gate = ring.hold()
        last = ring.fill(gpu.host(1), 4, b"x")
        eventually(asleep)
        gate[0] = 1
        ring.wait(last)
        eventually(asleep)


@isolated()
def test_refusals():
    other_target = bytearray(code())
    other_target[48] = 0x2F
    with Gpu(rings=1) as gpu:
        with pytest.raises(LoadError, match=r"for gfx906.*is gfx942.*--offload-arch=gfx942"):
            gpu.backend.load(Image(bytes(other_target)))
        for size in (2 * gpu.backend.limits.memory_bytes, 1 << 70):
            with pytest.raises(OutOfMemory, match="no room"):
                gpu.allocate(size, "device")
        for _ in range(sum(ring_counts(1).values())):
            gpu.ring()
        with pytest.raises(DeviceUnavailable, match="all in use"):
            gpu.ring()


@isolated()
def test_other_code_may_open_the_driver_too():
    with Gpu() as gpu:
        os.close(os.open("/dev/kfd", os.O_RDWR))
        ring, log = gpu.ring(), gpu.host(2)
        ring.wait(ring.launch("append", log, 7))
        assert log.tolist() == [1, 7]


@isolated(small_bar=True)
def test_variables():
    with Gpu() as gpu:
        ring, out = gpu.ring(), gpu.host(3)
        ring.wait(ring.copy(out, *gpu.program.variable("table")))
        assert out.tolist() == [4, 5, 6]
        assert gpu.program.variable("absent") is gpu.program.variable("append.kd") is None


@pytest.mark.parametrize("closed_one", [False, True])
def test_rocr_runs_out_of_device_memory_only_while_that_is_safe(rocm, closed_one):
    """Whether it crashes depends on what the heap holds, so this looks at the driver."""
    program = f"""
    async def main():
        if {closed_one}:
            async with hs.open_device("hsa"):
                pass
        async with hs.open_device("hsa") as device:
            memory = device.limits.memory_bytes
            tiles = [device.empty(256 << 10, "u1") for _ in range(memory * 8 // 10 >> 18)]
            del tiles[len(tiles) // 3 :]  # ROCr caches these
            for _ in range(2):
                try:
                    tiles.append(device.empty(memory * 6 // 10, "u1"))
                    print("granted")
                except hs.OutOfMemory:
                    print("refused")
            tiles += [device.empty(256 << 10, "u1") for _ in range(memory // 20 >> 18)]
    trio.run(main)
    """
    result = run_script("hsa", program, env=vgpu.environment() | {"VGPU_TRACE": "1"})
    assert result.stdout.split() == ["refused" if closed_one else "granted", "refused"]
    assert ("is out of memory" in result.stderr) is not closed_one


def test_rocrs_cache_of_small_blocks_stays_on_for_other_libraries(rocm):
    program = """
    from ctypes import byref, c_size_t, c_void_p
    from tests.vgpu.selftest import hip

    async def main():
        async with hs.open_device("hsa"):
            for number in range(101):
                if number == 1:
                    print("small allocations", file=sys.stderr, flush=True)
                hip.call("hipMalloc", byref(c_void_p()), c_size_t(4096))
            print("small allocations", file=sys.stderr, flush=True)

    hs.devices()
    trio.run(main)
    """
    trace = run_script("hsa", program, env=vgpu.environment() | {"VGPU_TRACE": "1"}).stderr
    before, during, _ = (part.count("ALLOC_MEMORY") for part in trace.split("small allocations"))
    assert before and during <= 1
