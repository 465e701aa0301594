"""An open NVIDIA GPU."""

from contextlib import ExitStack, nullcontext, suppress
from typing import Any

from hsastream.abi.packet import Triple
from hsastream.backends.base import Backend, Consumer, DeviceInfo, Image, Limits, Memory, Program
from hsastream.backends.cuda import repeat
from hsastream.backends.cuda.compiler import NvrtcCompiler
from hsastream.backends.cuda.driver import Attribute, DriverError, Gpu
from hsastream.backends.cuda.engine import Engine
from hsastream.backends.cuda.memory import Allocator
from hsastream.backends.cuda.program import CudaProgram
from hsastream.errors import DeviceUnavailable, LoadError

_STREAM_NON_BLOCKING = 1


class CudaBackend(Backend):
    waits_on_device = True

    def __init__(self, info: DeviceInfo, gpu: Gpu, rings: int) -> None:
        self.info, self._gpu = info, gpu
        self.limits = _limits(gpu)
        self.compiler = NvrtcCompiler(gpu.capability, gpu.driver.get("int", "cuDriverGetVersion"))
        with gpu.current(), ExitStack() as opened:
            # Creating a stream can wait for every running kernel, so `consume` must find them made.
            idle_stream, *self._spare_streams = (self._stream(opened) for _ in range(rings + 1))
            self._engine = Engine(gpu, idle_stream, self._repeat_kernels(opened))
            opened.callback(self._engine.stop)
            self._allocator = Allocator(gpu, idle_stream, self._engine.pause)
            opened.callback(self._allocator.close)
            self._opened: ExitStack | None = opened.pop_all()

    def _stream(self, opened: ExitStack) -> Any:
        stream = self._gpu.driver.get("void *", "cuStreamCreate", _STREAM_NON_BLOCKING)
        opened.callback(self._gpu.driver.call, "cuStreamDestroy_v2", stream)
        return stream

    def _repeat_kernels(self, opened: ExitStack) -> list[Any]:
        try:
            program = CudaProgram(self._gpu, repeat.PTX.encode(), nullcontext)
        except LoadError as error:
            raise DeviceUnavailable(f"the NVIDIA driver cannot load PTX: {error}") from None
        opened.callback(program.unload)
        functions = {entry.info.name: entry.function for entry in program.entries}
        return [functions[name] for name in repeat.NAMES]

    def allocate(self, size: int, memory: Memory) -> int:
        return self._allocator.allocate(size, memory)

    def free(self, address: int, size: int, memory: Memory) -> None:
        self._allocator.free(address, memory)

    def load(self, image: Image) -> Program:
        return CudaProgram(self._gpu, image.code, self._engine.pause)

    def consume(self, ring: int) -> Consumer:
        if not self._spare_streams:
            raise DeviceUnavailable("all queues of this device are in use; open it with more")
        return self._engine.attach(ring, self._spare_streams.pop(0))

    def close(self, *, stuck: bool) -> None:
        opened, self._opened = self._opened, None
        if opened is None:
            return
        if stuck:
            self._engine.abandon()
            return
        # Another library's kernel may have lost the context, with all that we had in it.
        with suppress(DriverError), self._gpu.current():
            opened.close()


def _limits(gpu: Gpu) -> Limits:
    def dimensions(first: Attribute) -> Triple:
        return gpu.attribute(first), gpu.attribute(first + 1), gpu.attribute(first + 2)

    block, groups = dimensions(Attribute.MAX_BLOCK_DIM_X), dimensions(Attribute.MAX_GRID_DIM_X)
    return Limits(
        block=block,
        groups=groups,
        items=(block[0] * groups[0], block[1] * groups[1], block[2] * groups[2]),
        shared_bytes=gpu.attribute(Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        warp_size=gpu.attribute(Attribute.WARP_SIZE),
        compute_units=gpu.attribute(Attribute.MULTIPROCESSOR_COUNT),
        memory_bytes=gpu.driver.get("size_t", "cuDeviceTotalMem_v2", gpu.handle),
        cache_bytes=gpu.attribute(Attribute.L2_CACHE_SIZE),
    )
