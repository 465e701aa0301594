"""The HIP runtime, called from C."""

import functools
import time
from ctypes import c_size_t

import hsastream as hs
from benchmarks.peers import Entries, c_loops, check
from hsastream.bench.hip import Hip
from hsastream.bench.overhead import ITEMS, SAXPY

_runtime = functools.cache(Hip)


def versions(device: hs.Device) -> str:
    return _runtime(device).version


def launchers(device: hs.Device, batch: int) -> Entries:
    hip, loops = _runtime(device), c_loops()
    function, stream = hip.create("hipModuleGetFunction", hip.load(SAXPY), b"saxpy"), hip.stream
    x, y = (hip.create("hipMalloc", c_size_t(4 * ITEMS)) for _ in range(2))

    async def host_cost(count: int) -> float:
        total, launch = 0.0, hip.library.hipModuleLaunchKernel
        for _ in range(count // batch):
            start = time.perf_counter()
            check(loops.launch_saxpy(launch, None, function, stream, x, y, ITEMS, batch))
            total += time.perf_counter() - start
            hip.wait()
        return total

    return Entries(host_cost={"hipModuleLaunchKernel from C": host_cost})
