"""An open NVIDIA GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

from hsastream.abi import dlpack
from hsastream.abi.packet import Triple
from hsastream.backends.base import (
    Backend,
    Consumer,
    DeviceInfo,
    Limits,
    Memory,
    Priority,
    Program,
    Replay,
    Step,
    ring_counts,
)
from hsastream.backends.cuda import binary, marks, repeat, sanitizer, streams
from hsastream.backends.cuda.channel import allocate_channel_memory
from hsastream.backends.cuda.compiler import NvrtcCompiler
from hsastream.backends.cuda.driver import Attribute, Driver, DriverError, Gpu, Status
from hsastream.backends.cuda.engine import Engine
from hsastream.backends.cuda.memory import Allocator
from hsastream.backends.cuda.peers import Guests
from hsastream.backends.cuda.program import CudaProgram, assemble
from hsastream.backends.cuda.replay import CudaReplay
from hsastream.compiler.base import Image
from hsastream.errors import ArgumentError, CompileError, DeviceLost, DeviceUnavailable, LoadError

_EVENT_BLOCKING_UNTIMED = 1 | 2
_LEAST_CAPABILITY = 70  # threads of a warp that wait for each other make progress from here on


class CudaBackend(Backend):
    waits_on_device = True
    times_submission = True
    releases_when_idle = True
    contains_traps = False
    replays = True
    shares_streams = True
    compiler: NvrtcCompiler

    def __init__(self, info: DeviceInfo, gpu: Gpu, queues: int) -> None:
        _check_support(gpu)
        self.info, self._gpu = info, gpu
        self.limits, self.default_queues = limits_of(gpu), gpu.driver.default_queues()
        self.dlpack_device = (dlpack.CUDA, info.index)
        version = gpu.driver.get("int", "cuDriverGetVersion")
        self.compiler = NvrtcCompiler(gpu.capability, version, partial(assemble, gpu))
        with gpu.current(), ExitStack() as opened:
            self._streams = made = opened.enter_context(streams.taken(gpu, queues))
            self._spare_streams = {priority: list(each) for priority, each in made.of_rings.items()}
            self.guests = Guests(gpu, made.pool)
            self._spare_for_calls = list(made.of_calls)
            idle_stream, rings = made.idle, sum(ring_counts(queues).values())
            self._spare_memory = allocate_channel_memory(gpu.driver, rings, idle_stream, opened)
            self._engine = Engine(gpu, idle_stream, self._own_kernels(opened))
            opened.callback(self._engine.stop)
            self._engine.wait_started()
            if not sanitizer.watching():  # batches only save time, and are untried under it
                self._engine.build_graphs(idle_stream)
            self._allocator = Allocator(gpu, made.pool, idle_stream, self._engine.pause)
            opened.callback(self._allocator.close)
            self._opened: ExitStack | None = opened.pop_all()

    def _own_kernels(self, opened: ExitStack) -> dict[str, Any]:
        try:
            program = CudaProgram(self._gpu, _own_code(self._gpu), nullcontext)
        except LoadError as error:
            reason = str(error).partition("\n")[0]  # the rest is advice on the user's own code
            raise DeviceUnavailable(f"the backend's own kernels did not load: {reason}") from None
        opened.callback(program.unload)
        return {entry.info.name: entry.function for entry in program.entries}

    def start_checking(self) -> None:
        if sanitizer.watching():  # it would take guards for part of the buffer
            self.guard_bytes, self._allocator.exact = 0, True

    def is_peer(self, other: Backend) -> bool:
        if not isinstance(other, CudaBackend):
            return False
        return self.guests.can_admit(other.guests.gpu) and other.guests.can_admit(self._gpu)

    def admit(self, peer: Backend, address: int) -> bool:
        assert isinstance(peer, CudaBackend)
        return self.guests.admit(peer.guests.gpu)

    def allocate(self, size: int, memory: Memory) -> int:
        return self._allocator.allocate(size, memory)

    def free(self, address: int, size: int, memory: Memory) -> None:
        self._allocator.free(address, memory)

    def load(self, image: Image) -> Program:
        code = image.code
        if binary.identify(code) == "ptx":
            try:
                code = self.compiler.connect(binary.ptx_text(code))
            except CompileError as error:
                raise LoadError(f"PTX that prints, asserts or calls the host: {error}") from None
        return CudaProgram(self._gpu, code, self._engine.pause)

    def replay(self, steps: Sequence[Step]) -> Replay:
        return CudaReplay(self._engine, steps)

    def import_stream(self) -> int:
        return int(self._gpu.driver.ffi.cast("uintptr_t", self._streams.imports))

    def _refuse_capture(self, stream: int) -> None:
        with self._theirs() as driver:
            try:
                status = driver.ffi.new("int *")
                driver.call("cuStreamIsCapturing", driver.ffi.cast("void *", stream), status)
                capturing = status[0]
            except DriverError as error:  # the default stream, while a blocking one is captured
                capturing = error.status == Status.STREAM_CAPTURE_IMPLICIT
        if capturing:
            raise ArgumentError(
                "the tensor's library is capturing a graph, which a stream's work cannot join: "
                "call the kernel directly, through hs.jit"
            )

    def new_stream(self) -> int:
        with self._gpu.current() as driver:
            try:
                stream = self._spare_for_calls.pop()
            except IndexError:
                self._streams.of_calls.append(stream := self._streams.make())
            return int(driver.ffi.cast("uintptr_t", stream))

    def mark_stream(self, stream: int) -> Callable[[], None]:
        """An event lets the thread sleep, and leaves out the work that comes later."""
        self._refuse_capture(stream)
        with self._theirs() as driver, ExitStack() as made:
            event = driver.get("void *", "cuEventCreate", _EVENT_BLOCKING_UNTIMED)
            made.callback(driver.undo, "cuEventDestroy_v2", event)
            driver.call("cuEventRecord", event, driver.ffi.cast("void *", stream))
            kept = made.pop_all()

        def wait() -> None:
            with self._theirs(), kept:
                driver.call("cuEventSynchronize", event)

        return wait

    @contextmanager
    def _theirs(self) -> Iterator[Driver]:
        try:
            with self._gpu.current() as driver:
                yield driver
        except DriverError as error:
            raise DeviceLost(f"another library's work failed: {error}") from None

    def consume(self, ring: int, priority: Priority = Priority.NORMAL) -> Consumer:
        if not (spare := self._spare_streams[priority]):
            raise DeviceUnavailable("all queues of this device are in use; open it with more")
        return self._engine.attach(
            ring, spare.pop(0), self._spare_memory.pop(0), priority == Priority.HIGH
        )

    def close(self, *, stuck: bool) -> None:
        if self._opened is None:
            return
        if stuck:
            self._engine.abandon()
            return
        opened, self._opened = self._opened, None
        # Another library's kernel may have lost the context, with all that we had in it.
        with suppress(DriverError), self._gpu.current():
            opened.close()

    def has_stopped(self) -> bool:
        with self._theirs():
            return self._engine.stop_if_idle()


def own_ptx() -> str:
    header = f".version 7.8\n.target sm_{_LEAST_CAPABILITY}\n.address_size 64\n"
    return header + repeat.KERNELS + marks.KERNELS


@cache
def _own_code(gpu: Gpu) -> bytes:
    return assemble(gpu, own_ptx().encode())


def _check_support(gpu: Gpu) -> None:
    if gpu.capability < _LEAST_CAPABILITY:
        raise DeviceUnavailable(
            f"expected a GPU of sm_{_LEAST_CAPABILITY} (Volta) or later, but {gpu.name} is "
            f"sm_{gpu.capability}; open the cpu device instead"
        )
    if not gpu.attribute(Attribute.CAN_USE_64_BIT_STREAM_MEM_OPS):
        raise DeviceUnavailable(
            f"the driver offers no stream memory operations on {gpu.name}, which report each "
            "launch's end; update the driver, or open the cpu device instead"
        )


def limits_of(gpu: Gpu) -> Limits:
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
