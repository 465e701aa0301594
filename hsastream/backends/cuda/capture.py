"""Records what an external call queues as a CUDA graph, with memory that only that graph uses.

The capture is the driver's, not `torch.cuda.CUDAGraph`'s. PyTorch then refuses to draw random
numbers in it, which every replay would repeat, and a capture that fails leaves PyTorch as it was.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from hsastream.backends.cuda.driver import DriverError, Gpu
from hsastream.log import logger

_STREAM_NON_BLOCKING = 1


class Captures:
    """Those of one replay. They run in order, so they share their scratch memory."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._held = ExitStack()
        self._stream: Any = None
        self._torch_pool: Any = None
        self._cupy_pool: Any = None

    def take(self, call: Callable[[int], object]) -> Any:
        """The graph, or None if the call cannot be captured or queues nothing."""
        try:
            with self._gpu.current() as driver, ExitStack() as allocating:
                self._allocate_privately(allocating)
                graph = self._record(call)
                count = driver.ffi.new("size_t *")
                driver.call("cuGraphGetNodes", graph, driver.ffi.NULL, count)
        except Exception as error:  # each replay then makes the call, and reports any real failure
            logger().info("call_not_captured", reason=repr(error))
            return None
        return graph if count[0] else None

    def _record(self, call: Callable[[int], object]) -> Any:
        driver, stream = self._gpu.driver, self._own_stream()
        graph = driver.ffi.new("void **")
        driver.begin_capture(stream)
        try:
            call(int(driver.ffi.cast("uintptr_t", stream)))
        finally:
            driver.call("cuStreamEndCapture", stream, graph)
            self._held.callback(driver.undo, "cuGraphDestroy", graph[0])
        return graph[0]

    def _own_stream(self) -> Any:
        """Libraries keep a workspace for each stream for good, so live graphs never share one."""
        if self._stream is None:
            spare, driver = self._gpu.capture_streams, self._gpu.driver
            try:
                self._stream = spare.pop()
            except IndexError:
                self._stream = driver.get("void *", "cuStreamCreate", _STREAM_NON_BLOCKING)
            self._held.callback(spare.append, self._stream)
        return self._stream

    def _allocate_privately(self, allocating: ExitStack) -> None:
        """What the call frees must go to nobody else, as each replay uses it again."""
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            self._torch_pool = self._torch_pool or torch.cuda.graph_pool_handle()
            pool = self._gpu.index, self._torch_pool
            # The public `MemPool` frees memory in its destructor, which waits for every kernel.
            allocator = torch._C  # noqa: SLF001
            allocator._cuda_beginAllocateCurrentThreadToPool(*pool)  # noqa: SLF001
            self._held.callback(allocator._cuda_releasePool, *pool)  # noqa: SLF001
            allocating.callback(allocator._cuda_endAllocateToPool, *pool)  # noqa: SLF001
        if cupy := sys.modules.get("cupy"):
            self._cupy_pool = self._cupy_pool or cupy.cuda.MemoryPool()
            allocating.enter_context(cupy.cuda.using_allocator(self._cupy_pool.malloc))

    def close(self) -> None:
        """*Blocking.* No graph that was made from these is in flight."""
        if self._stream is not None:
            with suppress(DriverError), self._gpu.current():
                self._held.close()
        self._cupy_pool = None
