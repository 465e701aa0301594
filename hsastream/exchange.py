"""Memory shared with other libraries through DLPack, and its order with our own work."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any

from trio.lowlevel import enable_ki_protection

from hsastream.abi import dlpack
from hsastream.buffer import Buffer, host_view
from hsastream.errors import ArgumentError
from hsastream.loop import checkpoint
from hsastream.scheduler.blocking import block_until_finished
from hsastream.scheduler.memory import Allocation
from hsastream.scheduler.ordering import History
from hsastream.scheduler.work import Work

if TYPE_CHECKING:
    from hsastream.device import Device

_NO_ORDERING = -1  # DLPack's stream for a consumer that will see to it


class Exchange:
    def __init__(self, device: Device) -> None:
        self._device, self._scheduler = device, device._scheduler
        self._backend = device._scheduler.backend
        # Two imports may overlap, so all share one history, by address.
        self._foreign = History(2**64)
        self._lent: weakref.WeakSet[Allocation] = weakref.WeakSet()

    def lend(self, allocation: Allocation) -> None:
        if not allocation.exported:
            self._scheduler.check_open()
            allocation.exported = True
            self._lent.add(allocation)

    def place(self, buffer: Buffer) -> tuple[int, int]:
        return (dlpack.CPU, 0) if buffer.memory == "host" else self._backend.dlpack_device

    def export(self, buffer: Buffer, stream: int | None, version: tuple[int, int] | None) -> Any:
        self._scheduler.check_open()
        view = host_view(buffer, buffer.dtype, buffer.shape)
        view.flags.writeable = not buffer._allocation.read_only
        capsule = dlpack.write(view, self.place(buffer), version)
        if stream != _NO_ORDERING:
            on_device = self.place(buffer)[0] != dlpack.CPU
            for work in buffer._pending():
                if not (on_device and self._order_on_device(work, stream)):
                    block_until_finished(self._scheduler, work)
                if work._failure is not None and not work._failure.raised:
                    work._failure.throw()
        self.lend(buffer._allocation)
        return capsule

    def _order_on_device(self, work: Work, stream: int | None) -> bool:
        queue = work._queue
        if work._finished() or work._held or queue is None:
            return False
        return queue.consumer.hold_foreign_stream(stream, work._position)

    @enable_ki_protection
    async def adopt(self, tensor: Any) -> Buffer:
        await checkpoint()
        self._scheduler.check_open()
        if isinstance(tensor, Buffer) and tensor.device is self._device:
            return tensor
        if not hasattr(tensor, "__dlpack__"):
            raise ArgumentError(f"expected a tensor with __dlpack__, not {type(tensor).__name__}")
        place = tuple(map(int, tensor.__dlpack_device__()))
        if isinstance(tensor, Buffer):
            await tensor.wait_idle()
        if place != self._backend.dlpack_device:
            raise ArgumentError(
                f"{self._device!r} is DLPack device {self._backend.dlpack_device}, but the tensor "
                f"is on {place}: move it there, or use device.upload for one on the host"
            )
        capsule = _capsule(tensor, self._backend.import_stream())
        buffer = self._wrap(dlpack.read(capsule), capsule)
        if place[0] != dlpack.CPU:
            await self._scheduler.offload(self._backend.wait_for_producer)
        return buffer

    def _wrap(self, tensor: dlpack.Tensor, capsule: object) -> Buffer:
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        allocation = Allocation(tensor.address, size, "device", capsule)
        allocation.read_only = tensor.read_only
        allocation.history, allocation.origin = self._foreign, 0
        for ours in self._lent:  # it may be our own memory, come back
            if ours.address <= tensor.address < ours.address + ours.size:
                allocation.history, allocation.origin = ours.history, ours.origin
        return Buffer(self._device, allocation, tensor.shape, tensor.dtype)


def _capsule(tensor: Any, stream: int | None) -> object:
    try:
        try:
            return tensor.__dlpack__(stream=stream, max_version=dlpack.VERSION)
        except TypeError:  # the standard's way to learn that a producer predates versions
            return tensor.__dlpack__(stream=stream)
    except BufferError as error:
        raise ArgumentError(f"the tensor cannot be shared: {error}") from error
