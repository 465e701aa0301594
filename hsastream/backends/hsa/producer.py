"""HIP's streams, on which other libraries work, through the HIP runtime that they loaded."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.hip_runtime import LIBRARY_NAMES, NULL_STREAM, Hip, HipError
from hsastream.backends.hsa.libraries import find_loaded, open_library
from hsastream.backends.hsa.marks import Mark
from hsastream.backends.hsa.watcher import heed_loss
from hsastream.errors import ArgumentError, DeviceLost, DeviceUnavailable

_STREAM_NON_BLOCKING = 1
_LOSS_SECONDS = 1  # between looks at whether the GPU still runs anything

# The streams of closed devices, by HIP's index. A library's allocator may remember them.
_spare: dict[int, list[int]] = {}


def _check_same_gpu(hip: Hip, gpu: Agent) -> None:
    place = ctypes.create_string_buffer(32)  # domain:bus:device.function
    hip.call("hipDeviceGetPCIBusId", place, len(place), hip.index)
    # Some hosts give each GPU a domain to itself, and all of them the same bus number.
    ours = [gpu.number(Hsa.AMD_AGENT_INFO_DOMAIN), gpu.number(Hsa.AMD_AGENT_INFO_BDFID) >> 8 & 0xFF]
    if [int(part, 16) for part in place.value.split(b":")[:2]] != ours:
        raise ArgumentError(
            f"HIP's device {hip.index} is another GPU than hsa:{hip.index}: set "
            "HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES before either library starts"
        )


def _refuse_capture(hip: Hip, stream: int) -> None:
    if hip.capturing(stream):
        raise ArgumentError(
            "the tensor's library is capturing a graph, which a launch cannot join: "
            "call the kernel directly, with hs.jit"
        )


class HipStreams:
    """Any thread may call it."""

    def __init__(self, gpu: Agent, index: int) -> None:
        self._gpu, self._index = gpu, index
        self._hip: Hip | None = None
        self._held: list[int] = []

    def _adopt(self, library: ctypes.CDLL) -> Hip:
        _check_same_gpu(hip := Hip(library, self._index), self._gpu)
        self._hip = hip
        return hip

    @contextmanager
    def _loaded(self) -> Iterator[Hip | None]:
        """None in a process without HIP, which has no streams."""
        try:
            if self._hip is None and (library := find_loaded(LIBRARY_NAMES)):
                self._adopt(library)
            if self._hip is None:
                yield None
            else:
                with self._hip.current():
                    yield self._hip
        except HipError as error:
            raise DeviceLost(f"cannot order work with HIP's: {error}") from None

    def create(self) -> int:
        """Blocking."""
        try:
            hip = self._hip or self._adopt(open_library(LIBRARY_NAMES))
            stream = self._spare_or_new(hip)
        except (OSError, ArgumentError, HipError) as error:
            raise DeviceUnavailable(f"an external call needs a HIP stream: {error}") from None
        self._held.append(stream)
        return stream

    def _spare_or_new(self, hip: Hip) -> int:
        with suppress(LookupError):
            return _spare[self._index].pop()
        with hip.current():
            return hip.create("hipStreamCreateWithFlags", _STREAM_NON_BLOCKING).value or NULL_STREAM

    def mark(self, stream: int) -> Callable[[], None] | None:
        with self._loaded() as hip:
            if hip is None:
                return None
            _refuse_capture(hip, stream)  # even a query would spoil it
            return None if hip.idle(stream) else partial(self._wait, Mark(hip, stream))

    def _wait(self, mark: Mark) -> None:
        while not mark.wait(_LOSS_SECONDS):
            if loss := heed_loss(self._gpu):
                raise DeviceLost(f"HIP's work will never finish: the GPU was lost to {loss}")

    def release(self) -> None:
        _spare.setdefault(self._index, []).extend(self._held)
        self._held.clear()
