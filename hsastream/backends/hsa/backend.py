"""An open AMD GPU."""

from collections.abc import Callable
from contextlib import ExitStack

from hsastream.abi import dlpack
from hsastream.backends.base import Backend, Consumer, DeviceInfo, Memory, Priority, Program
from hsastream.backends.hsa import dumps
from hsastream.backends.hsa.agent import Agent, Allocator, limits
from hsastream.backends.hsa.barriers import GridBarriers
from hsastream.backends.hsa.blits import Blits
from hsastream.backends.hsa.caches import Caches, least_scope
from hsastream.backends.hsa.compiler import HiprtcCompiler
from hsastream.backends.hsa.consumer import AMPLE_MIB, HsaConsumer
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.heap import DeviceHeap
from hsastream.backends.hsa.hip_runtime import NULL_STREAM
from hsastream.backends.hsa.init_kernels import InitKernelRunner
from hsastream.backends.hsa.kernargs import KernargPlace
from hsastream.backends.hsa.peers import Guests
from hsastream.backends.hsa.producer import HipStreams
from hsastream.backends.hsa.program import HsaProgram
from hsastream.backends.hsa.runtime import HsaError
from hsastream.backends.hsa.slots import default_queues
from hsastream.backends.hsa.watcher import Watcher, gpu_loss
from hsastream.compiler.base import Image
from hsastream.errors import DeviceLost, DeviceUnavailable, Error, OutOfMemory

_QUEUE_MEMORY: tuple[Memory, ...] = ("host", "device")


class HsaBackend(Backend):
    checking_options = ("-DHS_CHECK_WARPS",)

    def __init__(self, info: DeviceInfo, gpu: Agent, rings: int) -> None:
        self.info = info
        self.dlpack_device = (dlpack.ROCM, info.index)
        self._gpu = gpu
        self._refuse_if_lost()
        self._allocator = Allocator(gpu)
        self.guests = Guests(gpu, self._allocator.pools["device"])
        self.limits = limits(gpu, self._allocator.pools["device"])
        self.default_queues = default_queues(gpu)
        self.compiler = HiprtcCompiler(gpu.target())
        self._heap = DeviceHeap(self._allocator)
        self._init_runner = InitKernelRunner(gpu, self._allocator, self._heap.blocks)
        self._kernargs = KernargPlace(gpu, self._allocator)
        self._hip_streams = HipStreams(gpu, info.index)
        self._room = rings
        self._consumers: list[HsaConsumer] = []
        least = least_scope(gpu.target().processor)
        self._watcher = Watcher(gpu, rings)  # last, as only this needs releasing
        self._caches = Caches(gpu, self._allocator, self._watcher, least)
        self._blits = Blits(gpu, self._watcher, self._caches)
        self._barriers = GridBarriers(gpu, self._allocator, self._caches, self.limits)
        self._released = False
        self._no_dumps = ExitStack()
        if gpu.rocr.may_dump and not dumps.wanted():
            self._no_dumps.enter_context(dumps.disabled_by_limit)

    def _refuse_if_lost(self) -> None:
        if loss := gpu_loss(self._gpu):
            raise DeviceUnavailable(
                f"hsa:{self.info.index} was lost to {loss}. The driver runs no more of this "
                "process's work on it: start a new process."
            )

    def import_stream(self) -> int:
        self._caches.share()  # a tensor that is ready needs the fences, though no stream is awaited
        return NULL_STREAM

    def new_stream(self) -> int:
        return self._hip_streams.create()

    def mark_stream(self, stream: int) -> Callable[[], None] | None:
        self._caches.share()  # its library reads what our work on its tensors writes
        return self._hip_streams.mark(stream)

    def prepare_export(self) -> None:
        self._caches.share()
        self._caches.write_back()

    def is_peer(self, other: Backend) -> bool:
        """ROCr wants each agent of a copy to reach both buffers, and a link may go one way only."""
        if not isinstance(other, HsaBackend):
            return False
        return self.guests.can_admit(other.guests.gpu) and other.guests.can_admit(self._gpu)

    def admit(self, peer: Backend, address: int) -> bool:
        assert isinstance(peer, HsaBackend)
        return self.guests.admit(peer.guests.gpu, address)

    def allocate(self, size: int, memory: Memory) -> int:
        address = self._allocator.allocate(size, memory)
        if memory == "device":
            self._caches.invalidate()  # L2 may still hold what these pages were before
        return address

    def free(self, address: int, size: int, memory: Memory) -> None:
        if memory == "device":
            self._caches.before_freeing()
        self.guests.forget(address)
        self._allocator.free(address)

    def load(self, image: Image) -> Program:
        parts = self._gpu, self._allocator, self._heap, self._init_runner, self._caches
        program = HsaProgram(*parts, self._barriers, image.code)
        # Opening must not wait for hiprtc, and until now no copy had a kernel to follow.
        self._blits.prepare()
        return program

    def consume(self, ring: int, priority: Priority = Priority.NORMAL) -> Consumer:
        self._refuse_if_lost()
        if len(self._consumers) == self._room:
            raise DeviceUnavailable(f"the device was opened for {self._room} queues, all in use")
        try:
            parts = self._gpu, self._allocator, self._heap.blocks, self._watcher
            more = self._kernargs, priority, self._barriers
            self._consumers.append(HsaConsumer(*parts, ring, *more))
        except OutOfMemory as error:
            raise OutOfMemory(f"cannot make a queue: {error}") from error
        except HsaError as error:
            raise self._no_queue(error) from error
        return self._consumers[-1]

    def _no_queue(self, error: HsaError) -> Error:
        """ROCr has one status for every shortage, so a trial allocation tells them apart."""
        if error.status != Hsa.STATUS_ERROR_OUT_OF_RESOURCES:
            return DeviceUnavailable(f"cannot make a queue: {error}")
        for memory in _QUEUE_MEMORY:
            if not self._allocator.has_room(AMPLE_MIB << 20, memory):
                return OutOfMemory(
                    f'cannot make a queue with under {AMPLE_MIB} MiB of "{memory}" memory left; '
                    f"free some: {error}"
                )
        return DeviceUnavailable(
            "cannot make a queue: the driver has no more to give. Close other devices or programs "
            f"that use this GPU ({error})"
        )

    def close(self, *, stuck: bool) -> None:
        with self._no_dumps:
            self._init_runner.closed.set()
            self._watcher.stop()
            for consumer in self._consumers:
                consumer.stop_rpc()
            if gpu_loss(
                self._gpu
            ):  # the driver has stopped the queues, and destroying one can hang
                self._caches.close()
            elif stuck:
                for consumer in self._consumers:
                    consumer.abandon()
            elif not self._released:
                self._released = True
                self._release()

    def has_stopped(self) -> bool:
        if loss := self._watcher.loss():
            raise DeviceLost(loss)
        if not all(consumer.has_stopped() for consumer in self._consumers):
            return False
        self._init_runner.closed.clear()  # modules have yet to run their fini kernels
        return True

    def _release(self) -> None:
        self._caches.before_freeing()
        self._caches.close()
        with ExitStack() as release:
            release.callback(self._watcher.release)
            release.callback(self._blits.release)
            release.callback(self._heap.release)
            release.callback(self._barriers.release)
            release.callback(self._hip_streams.release)
            for consumer in self._consumers:
                release.callback(consumer.release)
            release.callback(self._caches.release)
