"""A ring's hardware queue and signals. The packets themselves move in `native/hsa/`."""

from contextlib import ExitStack, suppress

from hsastream.backends.base import Consumer, Entry, Fault, Link, Memory, Priority
from hsastream.backends.hsa.agent import Agent, Allocator
from hsastream.backends.hsa.barriers import GridBarriers
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.entry import HsaEntry
from hsastream.backends.hsa.kernargs import KernargPlace
from hsastream.backends.hsa.protocols.heap import Heap
from hsastream.backends.hsa.retired import RetiredQueues
from hsastream.backends.hsa.rpc import RpcServer
from hsastream.backends.hsa.runtime import HsaError, native_address
from hsastream.backends.hsa.watcher import Watcher, describe_fault, heed_loss
from hsastream.errors import DeviceLost, OutOfMemory
from hsastream.native._hsa import ffi, lib
from hsastream.rpc.requests import Request

SEED_SIZE = 256 << 10  # a fill up to this size is one copy
AMPLE_MIB = 256  # of each kind of memory, for a queue on any GPU

_QUEUE_MIB = 16
# When the driver refuses a queue, ROCm 7.0 to 7.2 free scratch memory that it never had, and crash.
# These are their revisions, and those up to the mend.
_CRASH_IF_REFUSED = range(8, 20)
_COUNTER_ORIGIN = 1 << 62
_SIZE_UNKNOWN = (1 << 32) - 1  # ROCr then grows a queue's scratch memory on demand
_PRIORITIES = {
    Priority.LOW: Hsa.AMD_QUEUE_PRIORITY_LOW,
    Priority.HIGH: Hsa.AMD_QUEUE_PRIORITY_HIGH,
    Priority.OWN: Hsa.AMD_QUEUE_PRIORITY_HIGH,
}


class HsaConsumer(Consumer):
    def __init__(
        self,
        gpu: Agent,
        allocator: Allocator,
        heap: Heap,
        watcher: Watcher,
        ring: int,
        kernargs: KernargPlace | None = None,
        priority: Priority = Priority.NORMAL,
        barriers: GridBarriers | None = None,
    ) -> None:
        self._gpu, self._rocr, self._watcher, self._ring = gpu, gpu.rocr, watcher, ring
        self._allocator, self._priority, self._barriers = allocator, priority, barriers
        self._capacity: int = lib.hs_hsa_ring_capacity(ring)
        self._signals: list[int] = []
        self._retired = RetiredQueues(gpu.rocr)
        self._abandoned = False
        with ExitStack() as undo, ExitStack() as until_attached:
            undo.callback(self._destroy_signals)
            counter = self._signal(_COUNTER_ORIGIN, awaited=False)
            signals = counter, self._signal(_COUNTER_ORIGIN), self._signal(0)  # the bell, a round
            slots = [self._signal(0, awaited=False) for _ in range(self._capacity)]
            stamps = [self._signal(_COUNTER_ORIGIN, awaited=False) for _ in slots]
            self._slots, self._stamps = ffi.new("uint64_t[]", slots), ffi.new("uint64_t[]", stamps)
            seed = allocator.allocate(SEED_SIZE, "host")
            undo.callback(allocator.free, seed)
            blits = allocator.allocate(self._capacity * lib.HS_HSA_BLIT_BYTES, "kernarg")
            undo.callback(allocator.free, blits)
            by_slot = self._slots, self._stamps
            parts = ffi.new("hs_hsa_parts *", [*signals, *by_slot, seed, SEED_SIZE, blits])
            if kernargs and kernargs.on_device:
                parts.mirror = allocator.allocate_mapped(lib.hs_hsa_ring_slab_size(ring))
                parts.read_back = kernargs.read_back
                undo.callback(allocator.free, parts.mirror)
            self._native = lib.hs_hsa_queue_create(watcher.native, ring, parts)
            if not self._native:
                raise OutOfMemory("the host has no memory for another queue")
            until_attached.callback(lib.hs_hsa_queue_destroy, self._native)
            self._rpc = RpcServer(gpu, allocator, heap, ring, self._native)
            undo.callback(self._rpc.release)
            self._hardware = self._create_hardware()
            lib.hs_hsa_queue_attach(self._native, self._hardware)
            until_attached.pop_all()
            undo.callback(self._destroy_hardware)
            self._release = undo.pop_all()

    def _signal(self, value: int, *, awaited: bool = True) -> int:
        self._signals.append(self._rocr.create_signal(value, awaited=awaited))
        return self._signals[-1]

    def _destroy_signals(self) -> None:
        while self._signals:
            self._rocr.call("hsa_signal_destroy", self._signals.pop())

    def _check_room(self) -> None:
        """Foresees the usual reason for the driver to refuse a queue."""
        units = self._gpu.number(Hsa.AMD_AGENT_INFO_COMPUTE_UNIT_COUNT)
        # Saving a unit's waves takes under 1 MiB, and the first queue brings one of ROCr's own.
        host_mib = min(_QUEUE_MIB + 2 * units, AMPLE_MIB)
        needs: dict[Memory, int] = {"host": host_mib, "device": _QUEUE_MIB}
        for memory, mib in needs.items():
            if not self._allocator.has_room(mib << 20, memory):
                status = Hsa.STATUS_ERROR_OUT_OF_RESOURCES
                raise HsaError("a trial allocation", status, self._rocr.describe(status))

    def _create_hardware(self) -> int:
        if self._rocr.revision in _CRASH_IF_REFUSED:
            self._check_room()
        size = max(4 * self._capacity, self._gpu.number(Hsa.AGENT_INFO_QUEUE_MIN_SIZE))
        on_error = native_address("hs_hsa_on_queue_error"), ffi.cast("void *", self._native)
        shape = self._gpu.handle, size, Hsa.QUEUE_TYPE_SINGLE
        queue = self._rocr.get("hsa_queue_create", *shape, *on_error, _SIZE_UNKNOWN, _SIZE_UNKNOWN)
        try:
            # From the start, since firmware may read the setting only when it maps the queue.
            self._rocr.call("hsa_amd_profiling_set_profiler_enabled", queue, 1)
            if self._priority != Priority.NORMAL:
                self._rocr.call("hsa_amd_queue_set_priority", queue, _PRIORITIES[self._priority])
        except HsaError:
            self._rocr.call("hsa_queue_destroy", queue)
            raise
        return queue

    def _destroy_hardware(self) -> None:
        if lib.hs_hsa_queue_was_traced(self._native):
            # A profiler may use these at any later time, and after a trap it does so for ever.
            self._signals = list(set(self._signals) - set(self._stamps))
        if self._abandoned or lib.hs_hsa_ring_halted(self._ring):
            self._retired.add(self._hardware)
        else:
            self._rocr.call("hsa_queue_destroy", self._hardware)
        self._retired.wait()

    def times(self, position: int) -> tuple[float, float]:
        ticks = ffi.new("uint64_t[2]")
        status = lib.hs_hsa_queue_ticks(self._native, position, ticks)
        self._rocr.check("hsa_amd_profiling_get_dispatch_time or _get_async_copy_time", status)
        return self._rocr.seconds(ticks[0], self._rpc.last_tick(position) or ticks[1])

    def connect(self, entry: Entry, position: int) -> Link:
        assert isinstance(entry, HsaEntry)
        link = self._rpc.connect(entry, position)
        lib.hs_hsa_queue_expect_calls(self._native, position)
        return link

    def take(self) -> list[Request]:
        return self._rpc.take()

    def fault(self) -> Fault:
        if loss := heed_loss(self._gpu) or self._watcher.loss():
            return Fault(loss, fatal=True)
        return Fault(describe_fault(self._rocr, lib.hs_hsa_queue_fault(self._native)), fatal=False)

    def restart(self) -> None:
        if self._watcher.loss():
            return
        completed = lib.hs_hsa_ring_completed(self._ring)
        try:
            # The new one comes first, so that `publish` always has a queue to write to.
            replacement = self._create_hardware()
        except HsaError as error:
            self._watcher.lose(f"a queue could not be replaced after a fault: {error}")
            return
        try:
            self._retired.add(self._hardware)
            self._rpc.recover(completed + 1)
            if self._barriers and lib.hs_hsa_queue_gave_barrier(self._native, completed + 1):
                self._barriers.reset()
        finally:
            self._hardware = replacement
            lib.hs_hsa_queue_restart(self._native, replacement, completed)

    def stop_rpc(self) -> None:
        self._rpc.stop_rpc()

    def abandon(self) -> None:
        """Takes the queue off the GPU and frees nothing."""
        with suppress(HsaError):  # nothing more can be done for a queue that will not stop
            self._rocr.call("hsa_queue_inactivate", self._hardware)
            self._abandoned = True

    def has_stopped(self) -> bool:
        """After `abandon`. A copy engine cannot be stopped, and finishes what it was given."""
        if not self._abandoned:
            raise DeviceLost("a queue could not be taken off the GPU")
        return not lib.hs_hsa_queue_copying(self._native)

    def release(self) -> None:
        """After the watcher has stopped."""
        self._release.close()
