"""The HIP runtime, called from C."""

import ctypes
import functools
import os
import time
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import hsastream as hs
from benchmarks.peers import Entries, c_loops, check
from hsastream.bench.overhead import ITEMS, SAXPY
from hsastream.native._launch import unwrap


@functools.cache
def runtime() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib/libamdhip64.so")))


def versions() -> str:
    version = ctypes.c_int()
    check(runtime().hipRuntimeGetVersion(byref(version)))
    return f"HIP {version.value // 10**7}.{version.value // 10**5 % 100}"


def launchers(device: hs.Device, batch: int) -> Entries:
    hip, loops = runtime(), c_loops()
    module, function, stream, x, y = (c_void_p() for _ in range(5))
    code = unwrap(device).engine.backend.compiler.compile(SAXPY, ()).code
    check(hip.hipModuleLoadData(byref(module), code))
    check(hip.hipModuleGetFunction(byref(function), module, b"saxpy"))
    check(hip.hipStreamCreateWithFlags(byref(stream), 1))
    for buffer in (x, y):
        check(hip.hipMalloc(byref(buffer), c_size_t(4 * ITEMS)))

    async def host_cost(count: int) -> float:
        total, launch = 0.0, hip.hipModuleLaunchKernel
        for _ in range(count // batch):
            start = time.perf_counter()
            check(loops.launch_saxpy(launch, None, function, stream, x, y, ITEMS, batch))
            total += time.perf_counter() - start
            check(hip.hipStreamSynchronize(stream))
        return total

    return Entries(host_cost={"hipModuleLaunchKernel from C": host_cost})
