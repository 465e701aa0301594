"""Opening a device over a fake driver, each of whose calls fails in turn."""

import struct
import threading
from collections import Counter
from functools import partial
from itertools import count

import pytest

from hsastream.backends import cuda
from hsastream.backends.base import DeviceInfo, ring_counts
from hsastream.backends.cuda import backend, driver, marks, repeat, streams
from hsastream.errors import DeviceUnavailable
from hsastream.native import _cuda
from tests.kit import cuda_threads

UNKNOWN = 999
# What makes each thing, and what gives it back.
PAIRS = {
    "cuCtxPushCurrent_v2": "cuCtxPopCurrent_v2",
    "cuStreamCreateWithPriority": "cuStreamDestroy_v2",
    "cuEventCreate": "cuEventDestroy_v2",
    "cuMemPoolCreate": "cuMemPoolDestroy",
    "cuMemAlloc_v2": "cuMemFree_v2",
    "cuMemHostAlloc": "cuMemFreeHost",
    "cuLinkCreate_v2": "cuLinkDestroy",
    "cuModuleLoadData": "cuModuleUnload",
    "cuGraphCreate": "cuGraphDestroy",
    "cuGraphInstantiateWithFlags": "cuGraphExecDestroy",
}
THREAD_STATE = ("cuCtxPushCurrent_v2", "cuThreadExchangeStreamCaptureMode")  # outlives a context
NAMES = [f"{name}\0".encode() for name in (*repeat.NAMES, *marks.NAMES)]
# The header of an ELF file for EM_CUDA, with no sections.
CUBIN = struct.pack("<16sHHI24xI6H", b"\x7fELF\2\1\1", 2, 190, 1, 0, 64, 56, 0, 64, 0, 0)


class FakeLibrary:
    """Fails its call of this number. With `sticky`, so do all after it, as in a lost context."""

    def __init__(self, ffi, failing, sticky):
        self.ffi, self.failing, self.sticky = ffi, failing, sticky
        self.calls, self.made, self.failed = count(), Counter(), None
        self._kept, self._lock = [], threading.Lock()

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, name, *arguments):
        with self._lock:
            if name.startswith("cuGetError"):
                return 1
            if name in PAIRS.values():
                self.made[name] -= 1
                return UNKNOWN if self.sticky and self.failed else 0
            # One of a graph's many nodes stands for them all.
            if name.startswith("cuGraphAdd") and self.made["cuGraphExecDestroy"]:
                return 0
            lost = self.sticky and self.failed and name not in THREAD_STATE
            if next(self.calls) == self.failing or lost:
                self.failed = self.failed or name
                return UNKNOWN
            if name in PAIRS:
                self.made[PAIRS[name]] += 1
            return self._answer(name, *arguments) or 0

    def _keep(self, data):
        self._kept.append(self.ffi.new("char[]", data))
        return self._kept[-1]

    def _answer(self, name, out, *rest):
        ffi = self.ffi
        if name == "cuMemHostAlloc":
            out[0] = int(ffi.cast("uintptr_t", self._keep(rest[0])))
        elif name in ("cuMemAlloc_v2", "cuDeviceGetAttribute", "cuDriverGetVersion"):
            out[0] = 8
        elif name == "cuLinkComplete":
            rest[0][0], rest[1][0] = self._keep(CUBIN), len(CUBIN)
        elif name == "cuModuleGetFunctionCount":
            out[0] = len(NAMES)
        elif name == "cuModuleEnumerateFunctions":
            out[0 : len(NAMES)] = [self._keep(each) for each in NAMES]
        elif name == "cuFuncGetName":
            out[0] = ffi.cast("char *", rest[0])
        elif name in PAIRS and name not in ("cuCtxPushCurrent_v2", "cuLinkCreate_v2"):
            out[0] = ffi.cast("void *", 1)
        return {"cuFuncGetParamInfo": 1, "cuModuleGetGlobal_v2": 500}.get(name)


class FakeDriver(driver.Driver):
    def __init__(self, failing, sticky):
        self._library, self._callbacks = FakeLibrary(self.ffi, failing, sticky), []

    def address(self, name):
        ctype = dict(_cuda.ffi.typeof("hs_cuda_driver").fields)[name].type
        self._callbacks.append(_cuda.ffi.callback(ctype, getattr(self._library, name)))
        return self._callbacks[-1]


@pytest.mark.parametrize("sticky", [False, True])
def test_a_failure_at_any_step_names_its_call_and_leaks_nothing(monkeypatch, sticky):
    refused, threads = set(), cuda_threads()
    for failing in count(1):
        fake = FakeDriver(failing, sticky)
        library, gpu = fake._library, driver.Gpu(fake, 0)
        monkeypatch.setattr(cuda, "gpus", lambda gpu=gpu: (gpu,))
        try:
            opened = cuda.open_backend(DeviceInfo("cuda", 0, "fake", "sm_88"), -1, 1)
        except DeviceUnavailable as error:
            # A ring can do without graphs, and a capture mode need not be put back.
            if not library.failed.startswith(("cuGraph", "cuThreadExchange")):
                assert f"from {library.failed.removesuffix('_v2')}" in str(error)
            refused.add(library.failed)
        else:
            whole = library.failed is None
            library.failing, library.sticky = None, False
            opened.close(stuck=False)
            assert whole or library.failed.startswith(("cuGraph", "cuThreadExchange"))
        backend._own_code.cache_clear()
        if streams._unused.pop((gpu, 1), None):  # a whole set is kept for the next device
            library.made["cuStreamDestroy_v2"] -= 2 + sum(ring_counts(1).values())
            library.made["cuMemPoolDestroy"] -= 1
        assert not any(library.made.values()), (library.failed, library.made)
        if library.failed is None:
            break
    assert refused >= {"cuCtxSetCurrent", "cuMemPoolCreate", "cuFuncLoad", "cuEventRecord"}
    assert cuda_threads() == threads
