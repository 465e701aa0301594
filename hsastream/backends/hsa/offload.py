"""Gives a loaded code object what LLVM's OpenMP offload plugin would."""

import os
from contextlib import ExitStack, suppress
from typing import NamedTuple

from hsastream.amdgpu import openmp
from hsastream.amdgpu.code_object import CodeObject
from hsastream.backends.hsa.agent import Agent, Allocator, agents
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.executable import Executable
from hsastream.backends.hsa.runtime import HsaError
from hsastream.errors import LoadError

_POOL_VARIABLE, _POOL_BYTES = "LIBOMPTARGET_HEAP_SIZE", 64 << 20


class Reduction:
    """A kernel's launch environment and the buffer after it, for one launch at a time."""

    def __init__(self, gpu: Agent, address: int) -> None:
        self._gpu, self.address = gpu, address
        self.reset()

    def reset(self) -> None:
        buffer = self.address + openmp.LAUNCH_ENVIRONMENT_BYTES
        self._gpu.rocr.write(self.address, openmp.launch_environment(buffer))


class Region(NamedTuple):
    environment: openmp.KernelEnvironment
    reduction: Reduction | None


def _device_environment(gpu: Agent) -> bytes:
    gpus, hertz = agents(gpu.rocr, Hsa.DEVICE_TYPE_GPU), 0
    with suppress(HsaError):
        hertz = gpu.number(Hsa.AMD_AGENT_INFO_TIMESTAMP_FREQUENCY, "uint64_t")
    return openmp.device_environment(
        count=len(gpus), index=gpus.index(gpu), clock_hertz=hertz, waves=gpu.resident_waves()
    )


def _pool_bytes() -> int:
    text = os.environ.get(_POOL_VARIABLE, "").strip() or str(_POOL_BYTES)
    if not text.isdecimal():
        raise LoadError(f"{_POOL_VARIABLE} must be a count of bytes, but is {text!r}")
    return int(text)


def prepare(
    gpu: Agent, allocator: Allocator, code: CodeObject, executable: Executable, undo: ExitStack
) -> dict[str, Region]:
    """Fills the device runtime's globals, and returns the target regions by kernel name."""

    def allocate(size: int) -> int:
        address = allocator.allocate(size, "device")
        undo.callback(allocator.free, address)
        return address

    def find(name: str) -> tuple[int, int] | None:
        return executable.variable(name) if name in code.symbols else None

    if found := find(openmp.DEVICE_ENVIRONMENT):
        gpu.rocr.write(found[0], _device_environment(gpu)[: found[1]])
    if (found := find(openmp.MEMORY_POOL)) and (size := _pool_bytes()):
        gpu.rocr.write(found[0], openmp.memory_pool(allocate(size), size)[: found[1]])
    regions = {}
    for name in code.kernels:
        if found := find(name + openmp.KERNEL_SUFFIX):
            environment = openmp.kernel_environment(name, gpu.rocr.read(*found))
            size = openmp.LAUNCH_ENVIRONMENT_BYTES + environment.reduction_bytes
            reduction = Reduction(gpu, allocate(size)) if environment.reduction_bytes else None
            regions[name] = Region(environment, reduction)
    return regions
