"""An open device: its memory, its code and its streams."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hsastream.abi.binaries import as_bytes
from hsastream.api.buffer import Buffer, Shape, check_dtype, check_shape
from hsastream.api.external import External
from hsastream.api.future import Future
from hsastream.api.graph import Graph, make_graph
from hsastream.api.kernel import Bound
from hsastream.api.message import PrintHook
from hsastream.api.module import Module
from hsastream.api.signal import Signal, signal_value
from hsastream.api.stream import Stream, open_stream
from hsastream.args.catalogue import Catalogue
from hsastream.args.declaration import Declaration
from hsastream.args.refusals import as_tuple
from hsastream.backends.base import Limits, Priority
from hsastream.compiler.base import Image
from hsastream.compiler.languages import Language
from hsastream.compiler.unit import Unit, make_unit
from hsastream.debug import launch_log, trace
from hsastream.debug.checking import Checker
from hsastream.debug.guards import Guards
from hsastream.engine.counter import Counter
from hsastream.engine.memory import LARGEST_SHARED_BLOCK, tracked
from hsastream.engine.resources import Code
from hsastream.engine.reuse import Then, new_claim
from hsastream.engine.task import WAITING
from hsastream.errors import ArgumentError, LoadError
from hsastream.graphs.placeholders import Placeholder, frozen, names_in
from hsastream.graphs.templates import Template, TransferTemplate
from hsastream.interop.external import Calls
from hsastream.interop.foreign import ForeignStreams
from hsastream.interop.tensors import DeviceTensors
from hsastream.log import logger
from hsastream.native._core import lib
from hsastream.native._launch import Op, Span, wrap
from hsastream.public import Public
from hsastream.runtime.code import LoadedCode
from hsastream.runtime.hooks import Handler
from hsastream.runtime.loops import protected
from hsastream.runtime.runtime import Runtime
from hsastream.switches import switched_on
from hsastream.transfers import copies
from hsastream.transfers.bound import bound_copy, bound_fill, memory_of
from hsastream.transfers.fills import clear
from hsastream.transfers.staging import Array
from hsastream.triton_support.compiled import from_triton, is_triton

BufferMemory = Literal["device", "host"]

_PRIORITIES = {"high": Priority.HIGH, "normal": Priority.NORMAL, "low": Priority.LOW}


@final
@dataclass(frozen=True)
class DeviceStatistics:
    """What `Device.statistics` returns.

    Attributes:
      in_flight: Work that has been handed to the device, and has not finished.
      backlog: Work that has been accepted, and is waiting on the host.
      queues: The queues that streams share so far. The device keeps one more for its own copies.
      signals: Completion counters, of which each queue has one.
      slab_bytes: Memory for kernel arguments, all of it taken when the device opens.
      slab_used_bytes: The part of that which work in flight holds.
      pool_bytes: Buffer memory that has been taken from the driver.
      pool_used_bytes: The part of that which buffers and work in flight hold.
    """

    in_flight: int
    backlog: int
    queues: int
    signals: int
    slab_bytes: int
    slab_used_bytes: int
    pool_bytes: int
    pool_used_bytes: int


def _check(memory: BufferMemory) -> BufferMemory:
    if memory not in ("device", "host"):
        raise ArgumentError(f'memory must be "device" or "host", not {memory!r}')
    return memory


@final
class Device(Public[Runtime]):
    """An open GPU or CPU, made by `open_device`.

    Use it from the thread and the event loop that opened it. Once it has closed, its methods raise
    `ClosedResourceError`; after a fault that loses it, they raise `DeviceLost`.
    """

    __slots__ = ("_guards", "_small_buffer", "_stream_numbers")
    _guards: Guards | None
    _stream_numbers: Iterator[int]
    _small_buffer: Callable[[Any, Any, Any], Span | None]

    @property
    def backend(self) -> str:
        """Its kind: ``"hsa"``, ``"cuda"`` or ``"cpu"``."""
        return self._inner.engine.backend.info.backend

    @property
    def index(self) -> int:
        """Its number among the backend's devices."""
        return self._inner.engine.backend.info.index

    @property
    def name(self) -> str:
        """The vendor's name for it."""
        return self._inner.engine.backend.info.name

    @property
    def arch(self) -> str:
        """What its code is compiled for, such as ``"gfx942"`` or ``"sm_90"``."""
        return self._inner.engine.backend.info.arch

    @property
    def limits(self) -> Limits:
        """The largest launch that it takes, and the sizes of its parts."""
        return self._inner.engine.backend.limits

    @property
    def checking(self) -> bool:
        """Whether it looks for bugs in kernels: see `open_device`."""
        return self._guards is not None

    @property
    def times_submission(self) -> bool:
        """Whether, on an idle stream, `Future.duration` can include a delay of the host's."""
        return self._inner.engine.backend.times_submission

    async def compile(
        self,
        source: str | os.PathLike[str],
        options: Sequence[str] = (),
        *,
        instances: Sequence[str] = (),
        language: Language | None = None,
    ) -> Module:
        """Compiles HIP or CUDA C++ on another thread, and loads it. Results are cached on disk.

        Args:
          source: The text itself, or a `Path` to a file.
          options: The compiler's, such as ``["-DN=4", "-Iinclude"]``.
          instances: Kernel templates to instantiate, such as ``["scale<float, 4>"]``.
            ``module[...]`` then takes the same text.
          language: ``"cuda"`` or ``"hip"``: whose warps and macros the source expects. A ``.cu`` or
            ``.cuh`` file is CUDA. Other source needs it only if it means different things in them.

        Raises:
          CompileError: with the compiler's log, in which a file has its own name, and text is
            ``kernel.hip``.
        """
        loop = self._inner.caller()
        self._inner.engine.check_open()
        make, backend = (
            partial(make_unit, source, options, instances, language),
            self._inner.engine.backend,
        )
        unit = await loop.run_in_thread(make) if isinstance(source, os.PathLike) else make()
        first = backend.checking_options if self.checking else ()
        image = await loop.run_in_thread(partial(unit.compile, backend.compiler, first))
        return await self._load(image, unit.source, {}, unit)

    async def load(self, binary: str | os.PathLike[str] | bytes | Any, /) -> Module:
        """Loads compiled code, on another thread.

        Args:
          binary: A path, bytes, or what ``triton.compile`` returns.

        Raises:
          LoadError: if it cannot be read, is damaged, or is for another device.
        """
        loop = self._inner.caller()
        self._inner.engine.check_open()
        await loop.checkpoint()
        if is_triton(binary):
            image, declared = from_triton(binary)
            return await self._load(image, "", declared)
        if isinstance(binary, str | os.PathLike):
            try:
                binary = await loop.run_in_thread(Path(binary).read_bytes)
            except (OSError, ValueError) as error:
                raise LoadError(f"cannot read the binary: {error}") from None
        if not isinstance(binary, bytes | bytearray | memoryview):
            raise ArgumentError(f"load takes a path or bytes, not {type(binary).__name__}")
        if not isinstance(binary, bytes):
            binary = await loop.run_in_thread(partial(as_bytes, binary))
        return await self._load(Image(binary), "", {})

    @protected
    async def _load(
        self,
        image: Image,
        source: str,
        declared: Mapping[str, Declaration],
        unit: Unit | None = None,
    ) -> Module:
        runtime, engine = self._inner, self._inner.engine
        engine.check_open()
        runtime.check_not_in_hook()  # a driver may load code only between kernels
        code = await runtime.run_blocking(
            lambda: Code(engine.backend.load(image)), engine.resources.keep
        )
        instances = unit.instances if unit else ()
        naming = partial(Catalogue, code.program.entries, image, source, declared, instances)
        catalogue = await runtime.caller().run_in_thread(naming)
        logger().debug("module_loaded", kernels=len(catalogue.entries), bytes=len(image.code))
        lanes = 32 if unit and unit.language != "hip" else engine.backend.limits.warp_size
        return wrap(Module, LoadedCode(engine, code, catalogue, lanes, image.log), self)

    @protected
    def empty(self, shape: Shape, dtype: DTypeLike, memory: BufferMemory = "device") -> Buffer:
        """A buffer with unspecified contents.

        It comes from a pool, which keeps up to 1 GiB that no buffer lies in, or an eighth of the
        device's memory if that is less. When the pool has to grow, this blocks while the driver
        allocates.

        Args:
          shape: A length, or a tuple of lengths.
          dtype: Any NumPy dtype of plain values.
          memory: ``"host"`` memory is pinned, and kernels can use it across the bus.

        Raises:
          OutOfMemory: if there is no room, even with the pool emptied.
        """
        span = self._small_buffer(shape, dtype, memory)
        return wrap(Buffer, span, None) if span else self._new_buffer(shape, dtype, memory, None)

    def _new_buffer(
        self, shape: Shape, dtype: DTypeLike, memory: BufferMemory, then: Then | None
    ) -> Buffer:
        resources, sizes, checked = (
            self._inner.engine.resources,
            check_shape(shape),
            check_dtype(dtype),
        )
        size, claim = math.prod(sizes) * checked.itemsize, None
        if self._guards is not None:
            span = self._guards.allocate(size, _check(memory), sizes, checked)
        elif size > LARGEST_SHARED_BLOCK and _check(memory) == "device":
            claim = new_claim()
            return wrap(Buffer, resources.reuse.buffer(size, sizes, checked, claim, then), claim)
        else:
            span = tracked(resources.allocate(size, _check(memory)), sizes, checked)
            resources.pool.learn(dtype, checked)
        if then is not None:
            then(span)
        return wrap(Buffer, span, claim)

    def empty_like(self, other: Buffer | Array, memory: BufferMemory | None = None) -> Buffer:
        """`empty`, with the shape and dtype of a buffer or an array, and with a buffer's memory."""
        if memory is None:
            memory = "host" if isinstance(other, Buffer) and other.memory == "host" else "device"
        dtype = other.dtype
        return self.empty(other.shape, dtype if dtype.isnative else dtype.newbyteorder("="), memory)

    @protected
    def zeros(self, shape: Shape, dtype: DTypeLike, memory: BufferMemory = "device") -> Buffer:
        """`empty`, and then a queued fill, which all work on the buffer follows.

        For over 1 MiB of ``"host"`` memory, ``np.asarray`` blocks until that fill has finished,
        unless you ``await buffer.wait_idle()`` first.
        """
        if (span := self._small_buffer(shape, dtype, memory)) is None:
            return self._new_buffer(shape, dtype, memory, clear)
        clear(span)
        return wrap(Buffer, span, None)

    @protected
    async def upload(self, array: ArrayLike, memory: BufferMemory = "device") -> Buffer:
        """A new buffer with a copy of an array, which may have any strides.

        Args:
          array: Anything that ``np.asarray`` takes. It is not read once this has returned.
          memory: As for `empty`.

        Raises:
          OutOfMemory: if there is no room.
        """
        runtime = self._inner
        # First, so that the copy joins the work that follows it.
        small = type(array) is np.ndarray and array.nbytes <= copies.SMALL_BYTES
        loop = runtime.caller()
        if (pause := runtime.pace() if small else loop.checkpoint()) is not None:
            await pause
        if isinstance(array, Buffer):
            raise ArgumentError("upload takes an array: copy a buffer with `await stream.copy`")
        array, claim = np.asarray(array), None
        if (span := self._small_buffer(array.shape, array.dtype, memory)) is None:
            native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
            size, shape, dtype = array.nbytes, array.shape, check_dtype(native)
            if self._guards is not None:
                span = self._guards.allocate(size, _check(memory), shape, dtype)
            else:
                span = tracked(await runtime.allocate(size, _check(memory)), shape, dtype)
                runtime.pool.learn(native, dtype)
                if size > LARGEST_SHARED_BLOCK and memory == "device":
                    runtime.engine.resources.reuse.watch(span, claim := new_claim())
        await copies.upload(runtime, span, array)
        return wrap(Buffer, span, claim)

    @protected
    async def from_dlpack(self, tensor: Any) -> Buffer:
        """A buffer on another library's memory.

        Work on it follows what that library had queued on its current stream at this call, but not
        what it queues later. To be ordered both ways, pass the tensor itself to `Stream.launch`.

        Args:
          tensor: A contiguous tensor on this device, with a ``__dlpack__`` method.

        Raises:
          ArgumentError: if it is strided, on another device, or of a type that NumPy lacks.
        """
        await self._inner.caller().checkpoint_if_cancelled()
        self._inner.engine.check_open()
        if isinstance(tensor, Buffer):
            if tensor.device is self:
                await self._inner.caller().checkpoint()
                return tensor
            await tensor.wait_idle()
        return wrap(Buffer, await self._inner.part(ForeignStreams).import_tensor(tensor), None)

    @protected
    def external(
        self,
        function: Callable[[Any], object],
        /,
        reads: Any = (),
        writes: Any = (),
        *,
        capture: bool = False,
    ) -> External:
        """A call of another library, such as cuBLAS or PyTorch, as something to launch.

        In its turn, ``function(native)`` gets the vendor's handle of a stream, which is meanwhile
        also PyTorch's and CuPy's current stream. What it queues there is the launch. On ``cpu`` it
        gets None and runs on another thread. An exception in it fails that launch.

        Args:
          function: A plain function. On a GPU it runs on the event loop, so it should only queue.
          reads: The buffers and tensors that it reads.
          writes: Those that it writes, and perhaps also reads.
          capture: Whether a graph on ``cuda`` may record what it queues, and replay that in place
            of calling it. All that it takes from Python, such as a random seed, is then frozen.

        Raises:
          ArgumentError: if one of them is on another device, or is written but read-only.

        Example::

            product = device.external(lambda native: torch.mm(a, b, out=c), [a, b], [c])
            await stream.launch(product)
        """
        self._inner.engine.check_open()
        read, written = as_tuple(reads), as_tuple(writes)
        make = partial(self._inner.part(Calls).make, function, read, written, capture=capture)
        op = make()
        template = Template(op, f"<External {op.subject.removeprefix('external ')}>", written)
        template.remake = make  # which also holds the buffers, so that their memory is not reused
        return wrap(External, template, None)

    @protected
    def bind_copy(self, target: Any, source: Any, /) -> Bound:
        """A copy between buffers or tensors of this device, for a graph or a launch.

        Raises:
          ArgumentError: as `Stream.copy` does.
        """
        self._inner.engine.check_open()
        return self._bind("copy", bound_copy, (target, source), (target, source))

    @protected
    def bind_fill(self, buffer: Any, value: Any, /) -> Bound:
        """A fill, for a graph or a launch.

        Raises:
          ArgumentError: as `Stream.fill` does.
        """
        self._inner.engine.check_open()
        return self._bind("fill", bound_fill, (buffer, value), (buffer,))

    def _bind(
        self, name: str, make: Callable[..., Op], args: tuple[Any, ...], sides: tuple[Any, ...]
    ) -> Bound:
        engine = self._inner.engine
        if not names_in(args):
            template = Template(make(engine, *args), f"<Bound {name}>", args)
            template.remake = partial(make, engine, *frozen(args))
            return wrap(Bound, template, None)
        for side in sides:
            if type(side) is not Placeholder:
                memory_of(engine, f"bind_{name}", side)
        return wrap(Bound, TransferTemplate(engine, name, make, args), None)

    @protected
    def graph(self, launches: Iterable[Bound | External]) -> Graph:
        """Joins bound launches, copies, fills and external calls, for one `Stream.launch`.

        Raises:
          ArgumentError: if any is no `Bound` or `External`, or is on another device.
        """
        self._inner.engine.check_open()
        return make_graph(self._inner.engine, launches)

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Writes a timeline for Perfetto, of the work that is queued and finishes in the ``with``.

        Raises:
          OSError: on entering the block, if the file cannot be written.
          RuntimeError: if the device is already being traced.
        """
        return trace.record(self._inner.engine, path, f"{self.backend}:{self.index} {self.name}")

    def open_stream(
        self,
        name: str | None = None,
        *,
        on_print: PrintHook | None = None,
        handlers: Mapping[int, Handler] | None = None,
        timing: bool = False,
        priority: Literal["high", "normal", "low"] = "normal",
    ) -> Stream:
        """A new stream, for ``async with``. Streams are cheap: any number share a few queues.

        Args:
          name: For errors, logs and traces.
          on_print: Gets a `Message` for each ``printf`` of its kernels, in place of `sys.stdout`.
            It may be plain or async.
          handlers: By opcode, the functions that answer its kernels' ``hs_call``. Each may be plain
            or async. Both kinds of hook see the context variables of this call.
          timing: Whether its futures have a `Future.duration`.
          priority: Each has queues of its own, so lower streams never keep it waiting for one. The
            device also prefers its work to theirs, but lets work that has begun go on.

        Raises:
          ArgumentError: if a hook is no function, or there is no such priority.
        """
        self._inner.engine.check_open()
        if not isinstance(priority, str) or priority not in _PRIORITIES:
            raise ArgumentError(f'priority must be "high", "normal" or "low", not {priority!r}')
        name = name or f"stream-{next(self._stream_numbers)}"
        return open_stream(self._inner, name, on_print, handlers, timing, _PRIORITIES[priority])

    def signal(self, value: int = 1) -> Signal:
        """A new `Signal` with this value."""
        self._inner.engine.check_open()
        return wrap(Signal, Counter(self._inner.engine, signal_value(value)), self._inner)

    @protected
    def statistics(self) -> DeviceStatistics:
        """How much work has yet to finish, and how much memory is held."""
        engine = self._inner.engine
        engine.check_open(allow_lost=True)
        states = [task.state for task in engine.unfinished()]
        pool, queues = engine.resources.pool, engine.queues.all
        return DeviceStatistics(
            in_flight=len(states) - states.count(WAITING),
            backlog=states.count(WAITING),
            queues=len(queues) - 1,
            signals=len(queues),
            slab_bytes=engine.queues.slab_bytes,
            slab_used_bytes=sum(lib.hs_slab_used(queue.ring) for queue in queues),
            pool_bytes=pool.reserved,
            pool_used_bytes=pool.used,
        )

    def __repr__(self) -> str:
        return repr(self._inner.engine)


def new_device(runtime: Runtime, *, check: bool) -> Device:
    engine, device = runtime.engine, wrap(Device, runtime, None)
    runtime.device, runtime.pacer.future_type = device, Future
    engine.adopt = runtime.part(DeviceTensors).adopt
    device._guards = guards = Guards(engine) if check else None  # noqa: SLF001
    device._small_buffer = runtime.pool.small_buffer  # noqa: SLF001
    device._stream_numbers = itertools.count(1)  # noqa: SLF001
    if switched_on("HSASTREAM_TRACE"):
        engine.observers.append(launch_log.LaunchLog())
    if guards is not None:
        engine.observers.append(Checker(engine, guards))
    return device
