"""Seeded launches of the kernels of differential.hip, through HIP or through hsastream.

The arguments are "hip" or "hsastream", a seed, and code objects.
"""

import ctypes
import math
import random
import sys
from ctypes import c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trio

import hsastream as hs
from tests.vgpu.selftest import hip

ROUNDS = 8
OUT = "a buffer"
MAYBE = "a buffer or null"
PADDED = np.dtype([("tag", "i1"), ("value", "f8"), ("count", "i2")], align=True)
WIDE = np.dtype([("words", "u4", 16)])
PARAMETERS = {
    "nothing": [],
    "only_hidden": [],
    "scalars": ["i1", OUT, "u2", "f8", "f4", "i8", MAYBE, "u1"],
    "structs": ["i1", PADDED, OUT, "u2"],
    "over_aligned": ["u1", WIDE, OUT],
    "static_lds": [OUT, "u4"],
    "dynamic_lds": [OUT, "u4"],
    "both_lds": [OUT, "u4"],
    "scratch": [OUT, "u4"],
    "dynamic_stack": [OUT, "u4"],
    "queue_pointer": [OUT],
    "prints": ["i4"],
}


@dataclass
class Launch:
    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    arguments: list

    def bound(self, buffer):
        return [buffer if argument is OUT else argument for argument in self.arguments]


def _argument(rng, kind):
    if kind is OUT or kind is MAYBE:
        return OUT if kind is OUT or rng.random() < 0.5 else None
    dtype = np.dtype(kind)
    if dtype.kind == "f":
        return dtype.type(rng.uniform(-1e6, 1e6))
    if not dtype.names:
        return np.frombuffer(rng.randbytes(dtype.itemsize), dtype)[0]
    # Padding is zero, as neither launcher has to carry it.
    record = np.zeros(1, dtype)
    for name in dtype.names:
        record[name] = np.frombuffer(rng.randbytes(dtype[name].itemsize), dtype[name].base)
    return record[0]


def _block(rng):
    while True:
        block = tuple(rng.randint(1, 2 ** rng.randint(0, 10)) for _ in range(rng.randint(1, 3)))
        if math.prod(block) <= 1024:
            return block


def plan(seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        for kernel, kinds in PARAMETERS.items():
            grid = tuple(rng.randint(1, 3) for _ in range(rng.randint(1, 3)))
            dynamic = kernel in ("dynamic_lds", "both_lds") or rng.random() < 0.25
            shared = rng.randint(4, 60_000) if dynamic else 0
            yield Launch(kernel, grid, _block(rng), shared, [_argument(rng, k) for k in kinds])


def through_hip(code, seed):
    module, out = hip.create("hipModuleLoadData", code), hip.upload(np.zeros(1, "u4"))
    for launch in plan(seed):
        values = [
            np.uint64(0) if value is None else value for value in launch.bound(np.uint64(out.value))
        ]
        copies = [ctypes.create_string_buffer(value.tobytes()) for value in values]
        pointers = (c_void_p * len(copies))(*map(ctypes.addressof, copies))
        kernel = hip.create("hipModuleGetFunction", module, launch.kernel.encode())
        shape = (*launch.grid, 1, 1)[:3] + (*launch.block, 1, 1)[:3]
        hip.call("hipModuleLaunchKernel", kernel, *shape, launch.shared, None, pointers, None)
    hip.call("hipDeviceSynchronize")


async def through_hsastream(code, seed):
    async with hs.open_device("hsa") as device:
        module, out = await device.load(code), await device.upload(np.zeros(1, "u4"))
        async with device.open_stream() as stream:
            for launch in plan(seed):
                shape = {"grid": launch.grid, "block": launch.block, "shared": launch.shared}
                await stream.launch(module[launch.kernel], *launch.bound(out), **shape)


if __name__ == "__main__":
    launcher, seed, *paths = sys.argv[1:]
    for path in paths:
        if launcher == "hip":
            through_hip(Path(path).read_bytes(), int(seed))
        else:
            trio.run(through_hsastream, Path(path).read_bytes(), int(seed))
