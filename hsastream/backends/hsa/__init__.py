"""AMD GPUs, through ROCr (`libhsa-runtime64`). Only the direct call launches through HIP."""

from hsastream.backends.base import Backend, DeviceInfo, ring_counts
from hsastream.backends.hsa.backend import HsaBackend
from hsastream.backends.hsa.driver import check_driver, hardware_present
from hsastream.backends.hsa.hip_driver import open_driver
from hsastream.backends.hsa.runtime import reported_as, shared_runtime
from hsastream.backends.hsa.visibility import visible_gpus
from hsastream.errors import DeviceUnavailable

__all__ = ["discover", "hardware_present", "open_backend", "open_driver"]


def discover() -> list[DeviceInfo]:
    check_driver()
    found = []
    with reported_as(DeviceUnavailable, "ROCr could not list its devices"):
        for index, gpu in enumerate(visible_gpus(shared_runtime())):
            arch = gpu.target().processor
            found.append(DeviceInfo("hsa", index, gpu.product_name() or f"AMD {arch}", arch))
    return found


def open_backend(info: DeviceInfo, wake_fd: int, queues: int) -> Backend:
    """`wake_fd` is not needed here: each ring carries it."""
    with reported_as(DeviceUnavailable, f"cannot open hsa:{info.index}"):
        return HsaBackend(
            info, visible_gpus(shared_runtime())[info.index], sum(ring_counts(queues).values())
        )
