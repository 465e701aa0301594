"""Opens the device with one driver call failing, for each call in turn, and prints the outcomes.

Each try has a forked process, since ROCr starts only once in each. The argument is a code object.
"""

import contextlib
import itertools
import json
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import trio
from cffi import FFI

import hsastream as hs
from hsastream.backends.hsa import runtime
from hsastream.backends.hsa.libraries import open_library
from hsastream.log import logger
from tests.kit import thread_names
from tests.vgpu import control

SOURCE = 'extern "C" __global__ void mark(int *out) { *out = 7; }'
PATIENCE, PATIENCE_WITH_ROCR = 30, 2


def tell(**facts):
    print(json.dumps(facts), flush=True)


@contextlib.contextmanager
def watching_rocr_start():
    """Tells whether the failure fell within `hsa_init`, and that call never owned up to it."""
    call = runtime.Runtime.call

    def watched(self, name, *arguments):
        if name != "hsa_init" or control.failed_call():
            return call(self, name, *arguments)
        tell(hidden_by_rocr=True)  # stands if the process dies in there
        hidden = False
        try:
            call(self, name, *arguments)
            hidden = control.failed_call() is not None
        finally:
            tell(hidden_by_rocr=hidden, call=control.failed_call())
        if hidden:
            signal.alarm(PATIENCE_WITH_ROCR)

    runtime.Runtime.call = watched
    yield
    runtime.Runtime.call = call


async def use(device):
    module = await device.load(Path(sys.argv[1]).read_bytes())
    out = await device.upload(np.zeros(1, np.int32))
    async with device.open_stream() as stream:
        await stream.launch(module["mark"], out, grid=1, block=1)
    assert await out.download() == [7]


async def attempt(nth):
    """Failures stop once the open has ended, either way."""
    control.fail_call(nth)
    opened = False
    try:
        async with hs.open_device("hsa") as device:
            opened = True
            tell(call=control.failed_call())
            control.fail_call(0)
            await use(device)
    except hs.Error as error:
        if opened:
            raise
        tell(call=control.failed_call(), error=str(error))
        control.fail_call(0)
        return False
    return True


async def reopens():
    try:
        async with hs.open_device("hsa") as device:
            await use(device)
    except hs.DeviceUnavailable:
        return False
    return True


def holdings():
    tasks, descriptors = (len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd"))
    return {"threads": tasks - threading.active_count(), "descriptors": descriptors}


def threads_linger(healthy):
    """A thread is listed for a moment after it has been joined."""
    if not healthy:
        return any(name.startswith("hs-") for name in thread_names())
    return holdings()["threads"] > healthy["threads"]


def child(nth, healthy):
    signal.alarm(PATIENCE)
    with watching_rocr_start():
        worked = trio.run(attempt, nth)
    if not worked:
        tell(reopens=trio.run(reopens))
    deadline = time.monotonic() + PATIENCE / 3
    while threads_linger(healthy) and time.monotonic() < deadline:
        time.sleep(0.01)
    tell(**holdings())


def outcome(nth, healthy):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        if not (pid := os.fork()):
            os.dup2(output.fileno(), 1)
            os.dup2(errors.fileno(), 2)
            try:
                child(nth, healthy)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        errors.seek(0)
        facts = {"nth": nth, "status": status, "stderr": errors.read()}
        for line in output:
            facts |= json.loads(line) if line.startswith("{") else {}
        return facts


def main():
    # Whatever is slow and starts nothing is done once, ahead of the forks.
    open_library(runtime.LIBRARY_NAMES)
    FFI().cdef(runtime.FUNCTIONS)
    logger()
    tell(**(healthy := outcome(0, {})))
    for nth in itertools.count(1):
        tell(**(facts := outcome(nth, healthy)))
        if not facts.get("call") and not facts.get("hidden_by_rocr"):
            break


if __name__ == "__main__":
    main()
