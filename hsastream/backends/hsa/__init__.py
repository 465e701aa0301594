"""AMD GPUs, through ROCr (`libhsa-runtime64`) and with no HIP runtime."""

import os

from hsastream.backends.base import Backend, DeviceInfo
from hsastream.backends.hsa.backend import HsaBackend
from hsastream.backends.hsa.runtime import reported_as, shared_runtime, started
from hsastream.backends.hsa.visibility import visible_gpus
from hsastream.errors import DeviceUnavailable

_DRIVER = "/dev/kfd"


def _driver_error() -> OSError | None:
    if started():
        return None  # ROCr has it open
    try:
        os.close(os.open(_DRIVER, os.O_RDWR | os.O_CLOEXEC))
    except OSError as error:
        return error
    return None


def _check_driver() -> None:
    error = _driver_error()
    if isinstance(error, FileNotFoundError):
        raise DeviceUnavailable(
            f"no AMD GPU driver: {_DRIVER} does not exist. With an AMD GPU, load amdgpu, or give "
            f"the container {_DRIVER} and /dev/dri."
        )
    if isinstance(error, PermissionError):
        raise DeviceUnavailable(
            f"no permission to open {_DRIVER}. Join the group that owns it (usually render) and "
            "log in again."
        )
    if error:
        raise DeviceUnavailable(f"the AMD GPU driver refused to open {_DRIVER}: {error.strerror}")


def hardware_present() -> bool:
    return not isinstance(_driver_error(), FileNotFoundError)


def discover() -> list[DeviceInfo]:
    _check_driver()
    found = []
    with reported_as(DeviceUnavailable, "ROCr could not list its devices"):
        for index, gpu in enumerate(visible_gpus(shared_runtime())):
            arch = gpu.target().processor
            found.append(DeviceInfo("hsa", index, gpu.product_name() or f"AMD {arch}", arch))
    return found


def open_backend(info: DeviceInfo, wake_fd: int, rings: int) -> Backend:
    """`wake_fd` is not needed here: each ring carries it."""
    with reported_as(DeviceUnavailable, f"cannot open hsa:{info.index}"):
        return HsaBackend(info, visible_gpus(shared_runtime())[info.index], rings)
