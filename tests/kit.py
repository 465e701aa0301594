"""Kernels and helpers that many tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import anyio
import numpy as np

import hsastream as hs
from hsastream.transfers import chunked, copies, relay, staging

ROOT = Path(__file__).parents[1]

SOURCE = r"""
#define PAUSE() __nanosleep(200000)
#define KERNEL extern "C" __global__ void
#define INDEX (int)(blockIdx.x * blockDim.x + threadIdx.x)

KERNEL gate(volatile int* flags) {
    flags[1] = 1;
    __threadfence_system();
    while (!flags[0]) PAUSE();
}
KERNEL nothing() {}
KERNEL trap() { __trap(); }
KERNEL trap_writing(int* out) { if (out) __trap(); }
KERNEL saxpy(float a, const float* x, float* y, int n) {
    int i = INDEX;
    if (i < n) y[i] = a * x[i] + y[i];
}
KERNEL store(int* out, int value, int n) { if (INDEX < n) out[INDEX] = value; }
KERNEL add(int* out, int value, int n) { if (INDEX < n) out[INDEX] += value; }
KERNEL mix(int* out, const int* in, int salt, int n) {
    if (INDEX < n) out[INDEX] = (int)((unsigned)out[INDEX] * 31u + (unsigned)in[INDEX] + salt);
}
KERNEL tally(int* counts, int index) { atomicAdd(counts + index, 1); }
KERNEL read_behind_gate(const int* in, int* out, volatile int* flags) {
    flags[1] = 1;
    __threadfence_system();
    while (!flags[0]) PAUSE();
    *out = *in;
}
"""

ONE = {"grid": 1, "block": 1}


class Gate:
    """Holds a stream with a kernel that runs until `open`."""

    def __init__(self, kit):
        self.kernel = kit.module["gate"]
        self.flags = kit.device.zeros(2, np.int32, memory="host")
        self._view = np.asarray(self.flags)

    async def hold(self, stream):
        self.future = await stream.launch(self.kernel, self.flags, **ONE)
        return self

    async def reached(self):
        while not self._view[1]:
            await anyio.sleep(0.001)

    def open(self):
        self._view[0] = 1


class Kit(contextlib.AbstractContextManager):
    def __init__(self, device, module):
        self.device, self.module = device, module
        self._gates = []

    @classmethod
    async def load(cls, device):
        return cls(device, await device.compile(SOURCE))

    def __getitem__(self, name):
        return self.module[name]

    def gate(self):
        self._gates.append(Gate(self))
        return self._gates[-1]

    async def hold(self, stream):
        return await self.gate().hold(stream)

    async def ints(self, n=1):
        """Zeros that are already written, so that no launch has to wait for them."""
        buffer = await self.device.upload(np.zeros(n, np.int32))
        await buffer.wait_idle()
        return buffer

    async def store(self, stream, buffer, value, name="store", **options):
        n = buffer.size
        return await stream.launch(self[name], buffer, value, n, grid=hs.cover(n), **options)

    async def add(self, stream, buffer, value, **options):
        return await self.store(stream, buffer, value, "add", **options)

    def __exit__(self, *_):
        for gate in self._gates:
            gate.open()


@contextlib.asynccontextmanager
async def open_kit(backend, **options):
    async with hs.open_device(backend, **options) as device:
        with await Kit.load(device) as kit:
            yield kit


async def until(condition):
    """For what the device does in its own time, with nothing to await."""
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.001)


def thread_names():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            names.append((task / "comm").read_text().strip())
    return names


def cuda_threads():
    return thread_names().count("hsastream-cuda")


PRELUDE = """\
import os, sys
import numpy as np, trio
import hsastream as hs
from tests.kit import ONE, Kit, open_kit
"""


def script_command(script):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]


def script_options(backend, env=None):
    """A script's `hs.open_device()` opens `backend`."""
    # With more connections, a fault on cuda stalls every process on the GPU for seconds.
    few = {} if env else {"CUDA_DEVICE_MAX_CONNECTIONS": "12"}
    environment = {**few, **(env or os.environ), "HSASTREAM_DEVICE": backend}
    return {"cwd": ROOT, "env": environment, "text": True}


def run_script(backend, script, *, env=None, status=0):
    """For what would harm the test process: losing a device, forking, exiting."""
    options = script_options(backend, env)
    result = subprocess.run(script_command(script), capture_output=True, timeout=100, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Exception ignored" not in result.stderr
    return result


def shrink_copies(monkeypatch, chunk, staged=400):
    """Has a copy of a few hundred bytes take the routes of a large one."""
    for module, name, value in [
        *((module, "CHUNK_BYTES", chunk) for module in (chunked, copies, relay)),
        *((staging, name, chunk // 2) for name in ("_CONTIGUOUS_PIECE", "_STRIDED_PIECE")),
        (copies, "SMALL_BYTES", chunk // 4),
        (copies, "STAGED_BYTES", staged),
    ]:
        monkeypatch.setattr(module, name, value)
