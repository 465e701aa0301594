"""Runs a module's init or fini kernel on a queue of its own, and serves it from the calling thread.

The event loop's queues are no use here: they belong to its thread, and it has gone by the time the
device unloads its last modules.
"""

import os
import select
import struct
import sys
import threading
import time
from contextlib import ExitStack

from hsastream.abi.packet import PACKET_BYTES, Geometry
from hsastream.backends.base import Link
from hsastream.backends.hsa.agent import Agent, Allocator
from hsastream.backends.hsa.consumer import HsaConsumer
from hsastream.backends.hsa.entry import HsaEntry
from hsastream.backends.hsa.protocols.heap import Heap
from hsastream.backends.hsa.watcher import Watcher, gpu_loss
from hsastream.errors import LoadError, OutOfMemory
from hsastream.native._core import ffi, lib
from hsastream.rpc.requests import CALL_FAILED, Call, Print, Request

_ONE_ITEM = Geometry((1, 1, 1), (1, 1, 1), 1)
_ALIGNMENT, _PAGE = 128, 4096
_LOOK_UP_MS = 100  # how soon a closing device or a deadline is noticed

_leaked: list[object] = []


class Stuck(LoadError):
    """The kernel may still be running, so nothing that it can reach may be freed."""


class _Output:
    """What one launch printed. Its text goes where that of a stream with no hook does."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.last_stderr = ""

    def handle(self, request: Request) -> None:
        if isinstance(request, Print):
            text = request.text.decode(errors="replace")
            self.last_stderr = text.strip() if request.stderr else self.last_stderr
            try:
                (sys.stderr if request.stderr else sys.stdout).write(text)
            except Exception as error:  # the kernel must still be served to its end
                self.failure = f"its output could not be written ({error})"
        elif isinstance(request, Call):
            request.answer(CALL_FAILED % (1 << 64))
            self.failure = "it used hs_call, which only a stream can answer"
        else:
            self.failure = request.reason


class InitKernelRunner:
    """Any thread may call it, and several at once."""

    def __init__(self, gpu: Agent, allocator: Allocator, heap: Heap) -> None:
        self._gpu, self._allocator, self._heap = gpu, allocator, heap
        self.closed = threading.Event()

    def run(self, entry: HsaEntry, seconds: float = float("inf")) -> None:
        """With one work-item. Raises `LoadError` if it fails."""
        what = f"the module's {entry.info.kind} kernel {entry.info.name}"
        if self.closed.is_set() or gpu_loss(self._gpu):
            raise Stuck(f"{what} cannot run: the device is closed or lost")
        image, output = entry.template().with_geometry(_ONE_ITEM), _Output()
        with ExitStack() as undo:
            wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            undo.callback(os.close, wake_fd)
            ring = self._make_ring(len(image), wake_fd, undo)
            watcher = Watcher(self._gpu, 1)
            undo.callback(watcher.release)
            with ExitStack() as serving:
                serving.callback(watcher.stop)
                address = int(ffi.cast("uintptr_t", ring))
                consumer = HsaConsumer(self._gpu, self._allocator, self._heap, watcher, address)
                undo.callback(consumer.release)
                serving.callback(consumer.stop_rpc)
                self._launch(ring, image, consumer.connect(entry, 1))
                ended = self._serve(ring, wake_fd, consumer, output, time.monotonic() + seconds)
            if (loss := gpu_loss(self._gpu)) or not ended:
                _leaked.append(undo.pop_all())
                if not loss:
                    consumer.abandon()
                raise Stuck(f"{what} did not finish: {loss or 'it was still running'}")
            failure = consumer.fault().reason if lib.hs_halted(ring) else output.failure
        if failure:
            raise LoadError(f"{what} failed: {failure}. {output.last_stderr}".rstrip())

    def _make_ring(self, size: int, wake_fd: int, undo: ExitStack) -> object:
        size = max(_PAGE, 2 << size.bit_length())  # the ring may begin halfway through it
        slab = self._allocator.allocate(size, "kernarg")
        undo.callback(self._allocator.free, slab)
        if not (ring := lib.hs_ring_create(1, slab, size, wake_fd)):
            raise OutOfMemory("the host has no memory for another queue")
        undo.callback(lib.hs_ring_destroy, ring)
        return ring

    def _launch(self, ring: object, image: bytearray, link: Link) -> None:
        for offset, word in link:
            struct.pack_into("<Q", image, PACKET_BYTES + offset, word)
        position = lib.hs_write(ring, bytes(image), len(image), _ALIGNMENT, False)
        lib.hs_publish(ring)
        lib.hs_wake_at(ring, position)

    def _serve(
        self, ring: object, wake_fd: int, consumer: HsaConsumer, output: _Output, deadline: float
    ) -> bool:
        """Returns whether the kernel ended, well or not."""
        poller = select.poll()
        poller.register(wake_fd, select.POLLIN)
        while True:
            ended = lib.hs_completed(ring) or lib.hs_halted(ring)
            requests = consumer.take()
            for request in requests:
                output.handle(request)
            if ended and not requests:
                return True
            if not ended and (self.closed.is_set() or time.monotonic() > deadline):
                return False
            if not requests and poller.poll(_LOOK_UP_MS):
                os.eventfd_read(wake_fd)
