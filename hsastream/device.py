"""An open device: its memory, its code and its streams."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import trio
from numpy.typing import ArrayLike, DTypeLike
from trio.lowlevel import enable_ki_protection

from hsastream import launch_log, timeline
from hsastream.abi.containers import as_bytes
from hsastream.abi.names import Names
from hsastream.backends.base import Image
from hsastream.backends.cache import compile_cached
from hsastream.buffer import Buffer, Shape, check_dtype, check_shape, host_view
from hsastream.declaration import Declaration, from_triton, is_triton
from hsastream.errors import ArgumentError, CompileError, LoadError
from hsastream.exchange import Exchange
from hsastream.graph import Graph
from hsastream.hooks import Handler, PrintHook
from hsastream.kernel import Bound
from hsastream.log import logger
from hsastream.loop import checkpoint, require_trio
from hsastream.module import Module
from hsastream.native._core import lib
from hsastream.scheduler.lane import Lane
from hsastream.scheduler.resources import Resources
from hsastream.scheduler.scheduler import Scheduler
from hsastream.signal import Signal
from hsastream.staging import Array, Mover
from hsastream.stream import Stream
from hsastream.transfer import Transfers

BufferMemory = Literal["device", "host"]


@dataclass(frozen=True)
class DeviceStatistics:
    in_flight: int  # published to a queue, and not yet completed
    backlog: int  # accepted, and waiting on the host
    queues: int  # that streams share; uploads and downloads have one more
    signals: int  # completion counters, one for each queue
    slab_bytes: int  # kernarg memory, all of it taken when the device opens
    slab_used_bytes: int
    pool_bytes: int  # buffer memory taken from the driver
    pool_used_bytes: int  # of that, held by buffers or by work in flight


class Device:
    """Made by `open_device`, and used from the thread that opened it."""

    def __init__(self, scheduler: Scheduler) -> None:
        info = scheduler.backend.info
        self.backend, self.index, self.name, self.arch = (
            info.backend,
            info.index,
            info.name,
            info.arch,
        )
        self.limits = scheduler.backend.limits
        self._scheduler = scheduler
        self._resources = Resources(scheduler)
        scheduler.logs_launches = launch_log.wanted()
        self._stream_numbers = itertools.count(1)
        self._exchange = Exchange(self)
        self._zeroing = Transfers(self._new_mover())

    def _new_mover(self) -> Mover:
        """A lane to itself, so that one download that must wait holds up no other."""
        return Mover(
            Lane(self._scheduler, pinned=self._scheduler.queues.transfers), self._resources
        )

    async def compile(self, source: str | os.PathLike[str], options: Sequence[str] = ()) -> Module:
        """Compiles HIP or CUDA C++, given as text or as a `Path`. Results are cached on disk."""
        require_trio()
        self._scheduler.check_open()
        if isinstance(options, str) or not all(isinstance(option, str) for option in options):
            raise ArgumentError(f'options must be a list such as ["-DN=4"], not {options!r}')
        if isinstance(source, os.PathLike):
            path = Path(source).absolute()
            try:
                source = await trio.Path(path).read_text(encoding="utf-8")
            except (OSError, UnicodeError) as error:
                raise CompileError(f"cannot read {path} as UTF-8 source: {error}") from None
            options = [*options, f"-I{path.parent}"]
        if not isinstance(source, str):
            raise ArgumentError(f"source must be a str or a Path, not {type(source).__name__}")
        if re.fullmatch(r"[^\n;{}#]*\.(cu|hip|cpp|cc|cxx|c|cl)", source):
            raise CompileError(f"a str is the source itself; for a file, pass Path({source!r})")
        source = source.removeprefix("\ufeff")
        build = partial(compile_cached, self._scheduler.backend.compiler, source, tuple(options))
        image = await trio.to_thread.run_sync(build, abandon_on_cancel=True)
        return await self._load(image, source, {})

    async def load(self, binary: str | os.PathLike[str] | bytes | Any, /) -> Module:
        """Loads compiled code, given as a path, as bytes, or as what `triton.compile` returns."""
        self._scheduler.check_open()
        await checkpoint()
        if is_triton(binary):
            image, declared = from_triton(binary)
            return await self._load(image, "", declared)
        if isinstance(binary, str | os.PathLike):
            try:
                binary = await trio.Path(binary).read_bytes()
            except (OSError, ValueError) as error:
                raise LoadError(f"cannot read the binary: {error}") from None
        if not isinstance(binary, bytes | bytearray | memoryview):
            raise ArgumentError(f"load takes a path or bytes, not {type(binary).__name__}")
        if not isinstance(binary, bytes):
            binary = await trio.to_thread.run_sync(as_bytes, binary)
        return await self._load(Image(binary), "", {})

    async def _load(self, image: Image, source: str, declared: Mapping[str, Declaration]) -> Module:
        code = await self._resources.load(image)
        kernels = [entry.info for entry in code.program.entries]
        names = await trio.to_thread.run_sync(Names, kernels, abandon_on_cancel=True)
        logger().debug("module_loaded", kernels=len(kernels), bytes=len(image.code))
        return Module(self, code, names, image.probes, source, declared)

    def empty(self, shape: Shape, dtype: DTypeLike, memory: BufferMemory = "device") -> Buffer:
        """A buffer with unspecified contents. Kernels can use "host" memory too, across the bus."""
        sizes, checked = check_shape(shape), check_dtype(dtype)
        size = math.prod(sizes) * checked.itemsize
        return Buffer(self, self._resources.allocate_nowait(size, _check(memory)), sizes, checked)

    def empty_like(self, other: Buffer | Array, memory: BufferMemory | None = None) -> Buffer:
        if memory is None:
            memory = "host" if isinstance(other, Buffer) and other.memory == "host" else "device"
        return self.empty(other.shape, other.dtype.newbyteorder("="), memory)

    def zeros(self, shape: Shape, dtype: DTypeLike, memory: BufferMemory = "device") -> Buffer:
        """Device memory is cleared by a queued write; host memory at once, as views do not wait."""
        buffer = self.empty(shape, dtype, memory)
        if memory == "host":
            host_view(buffer, np.dtype(np.uint8), (buffer.nbytes,)).fill(0)
        else:
            self._zeroing.fill_nowait(buffer, b"\0")
        return buffer

    @enable_ki_protection
    async def upload(self, array: ArrayLike, memory: BufferMemory = "device") -> Buffer:
        """A new buffer with a copy of the array."""
        self._scheduler.check_open()
        await checkpoint()
        if isinstance(array, Buffer):
            raise ArgumentError("upload takes an array: copy a buffer with `await stream.copy`")
        array = np.asarray(array)
        dtype = check_dtype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
        allocation = await self._resources.allocate(array.nbytes, _check(memory))
        buffer = Buffer(self, allocation, array.shape, dtype)
        await Transfers(self._new_mover()).write_in_turn(buffer, array)
        return buffer

    async def _download(self, buffer: Buffer) -> Array:
        array = np.empty(buffer.shape, buffer.dtype)
        require_trio()
        await trio.lowlevel.checkpoint_if_cancelled()
        mover = self._new_mover()
        try:
            await Transfers(mover).copy(array, buffer)
        finally:
            mover.lane.close(discard=False)  # or closing the device would wait for it
        return array

    async def from_dlpack(self, tensor: Any) -> Buffer:
        """A buffer on the tensor's own memory, once the producer's pending work has finished."""
        return await self._exchange.adopt(tensor)

    @enable_ki_protection
    def graph(self, launches: Iterable[Bound]) -> Graph:
        """Bound launches with the meaning of that order, for `launch` to take in one call."""
        self._scheduler.check_open()
        return Graph(self, launches)

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Writes a timeline for Perfetto of the work that is queued and finishes in the `with`."""
        return timeline.record(self._scheduler, path, f"{self.backend}:{self.index} {self.name}")

    def open_stream(
        self,
        name: str | None = None,
        *,
        on_print: PrintHook | None = None,
        handlers: Mapping[int, Handler] | None = None,
        timing: bool = False,
    ) -> Stream:
        """A new stream, for `async with`.

        `on_print` gets what its kernels print, and `handlers` answer their `hs_call` by opcode;
        each may be plain or async. With `timing`, its futures have a `duration`.
        """
        self._scheduler.check_open()
        name = name or f"stream-{next(self._stream_numbers)}"
        return Stream(self, name, on_print, handlers, timing)

    def signal(self, value: int = 1) -> Signal:
        self._scheduler.check_open()
        return Signal(self._scheduler, value)

    @enable_ki_protection
    def statistics(self) -> DeviceStatistics:
        scheduler, pool = self._scheduler, self._resources.pool
        scheduler.check_open(losing=True)
        unfinished, queues = len(scheduler.unfinished()), scheduler.queues.all
        backlog = sum(len(lane.backlog) for lane in scheduler.blocked)
        pool.collect()
        return DeviceStatistics(
            in_flight=unfinished - backlog,
            backlog=backlog,
            queues=len(queues) - 1,
            signals=len(queues),
            slab_bytes=scheduler.queues.slab_bytes,
            slab_used_bytes=sum(lib.hs_slab_used(queue.ring) for queue in queues),
            pool_bytes=pool.reserved,
            pool_used_bytes=pool.used,
        )

    def __repr__(self) -> str:
        return f"<Device {self.backend}:{self.index} {self.name}>"


def _check(memory: BufferMemory) -> BufferMemory:
    if memory not in ("device", "host"):
        raise ArgumentError(f'memory must be "device" or "host", not {memory!r}')
    return memory
