"""Lets other GPUs reach a GPU's memory pool.

A pool takes no notice of `cuCtxEnablePeerAccess`, which would map other libraries' memory instead.
"""

from typing import Any

from hsastream.backends.cuda.driver import LOCATION_DEVICE, DriverError, Gpu, structs

_READ_WRITE = 3


class Guests:
    """The GPUs that may reach the pool, if there is one. Any thread may call it."""

    def __init__(self, gpu: Gpu, pool: Any) -> None:
        self.gpu, self._pool = gpu, pool

    def can_admit(self, guest: Gpu) -> bool:
        gpu = self.gpu
        if self._pool is None:
            return False
        if guest is gpu:  # which the driver does not call its own peer
            return True
        try:
            return bool(gpu.driver.get("int", "cuDeviceCanAccessPeer", guest.handle, gpu.handle))
        except DriverError:
            return False

    def admit(self, guest: Gpu) -> bool:
        """*Blocking.* For all of the pool's allocations, and for good, as NVIDIA advises.

        Ask `can_admit` first. The driver may accept any GPU here, and fail the next allocation.
        """
        if guest is self.gpu:
            return True
        ffi = structs()
        access = ffi.new("CUmemAccessDesc *", ((LOCATION_DEVICE, guest.handle), _READ_WRITE))
        location = ffi.addressof(access, "location")
        try:
            with self.gpu.current() as driver:
                if driver.get("int", "cuMemPoolGetAccess", self._pool, location) != _READ_WRITE:
                    driver.call("cuMemPoolSetAccess", self._pool, access, 1)
        except DriverError:  # a GPU can have only so many peers
            return False
        return True
