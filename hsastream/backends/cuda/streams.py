"""A device's CUDA streams, and the memory pool that allocates on one of them.

They outlive the device, since an external call's library may remember a stream for good. A later
device takes the whole set: streams that are made together get connections of their own, and the
driver crashes if a stream outlives a pool that it has served and then serves another.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from hsastream.backends.base import Priority, ring_counts
from hsastream.backends.cuda.driver import LOCATION_DEVICE, Attribute, Gpu, structs

_STREAM_NON_BLOCKING = 1
_ALLOCATION_PINNED = 1


class StreamSet:
    """Creating a stream can wait for every running kernel, so all are made at once."""

    def __init__(self, gpu: Gpu, queues: int) -> None:
        """The context is current."""
        self._gpu, numbers = gpu, _priorities(gpu)
        self.of_calls: list[Any] = []  # made when needed
        self.pool: Any = None
        with ExitStack() as undo:

            def make(priority: int = 0) -> Any:
                undo.callback(gpu.driver.undo, "cuStreamDestroy_v2", stream := self.make(priority))
                return stream

            self.idle = make()  # it never carries work
            self.of_rings = {
                priority: [make(numbers[priority]) for _ in range(count)]
                for priority, count in ring_counts(queues).items()
            }
            self.imports = make()
            if gpu.attribute(Attribute.MEMORY_POOLS_SUPPORTED):  # some virtual GPUs have none
                fields = (_ALLOCATION_PINNED, 0, LOCATION_DEVICE, gpu.handle)
                properties = structs().new("CUmemPoolProps *", fields)
                self.pool = gpu.driver.get("void *", "cuMemPoolCreate", properties)
            undo.pop_all()

    def make(self, priority: int = 0) -> Any:
        driver = self._gpu.driver
        return driver.get("void *", "cuStreamCreateWithPriority", _STREAM_NON_BLOCKING, priority)


_unused: defaultdict[tuple[Gpu, int], list[StreamSet]] = defaultdict(list)


@contextmanager
def taken(gpu: Gpu, queues: int) -> Iterator[StreamSet]:
    """The context is current."""
    try:
        streams = _unused[gpu, queues].pop()
    except IndexError:
        streams = StreamSet(gpu, queues)
    try:
        yield streams
    finally:
        _unused[gpu, queues].append(streams)


def _priorities(gpu: Gpu) -> dict[Priority, int]:
    """A lower number goes first. The default is the least, so normal streams are one above it."""
    ends = gpu.driver.ffi.new("int[2]")
    gpu.driver.call("cuCtxGetStreamPriorityRange", ends, ends + 1)
    least, greatest = ends
    return {
        Priority.LOW: least,
        Priority.NORMAL: least - (least - greatest > 1),
        Priority.HIGH: greatest,
        Priority.OWN: greatest,
    }
