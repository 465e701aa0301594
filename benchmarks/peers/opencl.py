"""PyOpenCL on PoCL."""

import numpy as np
import pyopencl as cl

import hsastream as hs
from benchmarks.common import blocking
from benchmarks.peers import Entries, sustained
from hsastream.bench.overhead import ITEMS

SAXPY = """
kernel void saxpy(float a, global const float* x, global float* y, int n) {
    int i = get_global_id(0);
    if (i < n) y[i] = a * x[i] + y[i];
}"""


def platform() -> cl.Platform:
    return next(found for found in cl.get_platforms() if "Portable" in found.name)


def versions() -> str:
    return f"PyOpenCL {cl.VERSION_TEXT}, {' '.join(platform().version.split()[2:4])}"


def launchers(device: hs.Device, batch: int) -> Entries:
    context = cl.Context(platform().get_devices())
    queue, kernel = cl.CommandQueue(context), cl.Program(context, SAXPY).build().saxpy
    flags, zeros = cl.mem_flags.COPY_HOST_PTR, np.zeros(ITEMS, np.float32)
    x, y = (cl.Buffer(context, flags, hostbuf=zeros) for _ in range(2))
    kernel.set_scalar_arg_dtypes([np.float32, None, None, np.int32])  # its fast way to pack
    size = (ITEMS,)

    def arguments(factor: float) -> tuple[object, ...]:
        return queue, size, size, factor, x, y, ITEMS

    def round_trips(count: int) -> None:
        for _ in range(count):
            kernel(queue, size, size, 2.0, x, y, ITEMS).wait()

    return Entries(
        sustained={"PyOpenCL": sustained(kernel, arguments, queue.finish)},
        round_trip={"PyOpenCL": blocking(round_trips)},
    )
