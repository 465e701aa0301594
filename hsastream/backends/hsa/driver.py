"""Whether the kernel's driver is there, and what to do if it is not."""

import os

from hsastream.backends.hsa.runtime import started
from hsastream.errors import DeviceUnavailable

DRIVER = "/dev/kfd"
WSL_DRIVER = "/dev/dxg"  # WSL 2 passes every maker's GPU through this one
WSL_NVIDIA = "/usr/lib/wsl/lib/nvidia-smi"


def _driver_error() -> OSError | None:
    if started():
        return None  # ROCr has it open
    try:
        os.close(os.open(DRIVER, os.O_RDWR | os.O_CLOEXEC))
    except OSError as error:
        return error
    return None


def check_driver() -> None:
    error = _driver_error()
    if isinstance(error, FileNotFoundError) and os.access(WSL_DRIVER, os.F_OK):
        raise DeviceUnavailable(
            f"this is WSL 2, where Windows drives the GPU through {WSL_DRIVER}. hsastream reaches "
            f"AMD GPUs only through Linux's own driver ({DRIVER}): run it on native Linux."
        )
    if isinstance(error, FileNotFoundError):
        raise DeviceUnavailable(
            f"no AMD GPU driver: {DRIVER} does not exist. With an AMD GPU, load amdgpu, or give "
            f"the container {DRIVER} and /dev/dri."
        )
    if isinstance(error, PermissionError):
        raise DeviceUnavailable(
            f"no permission to open {DRIVER}. Join the group that owns it (usually render) and "
            "log in again."
        )
    if error:
        raise DeviceUnavailable(f"the AMD GPU driver refused to open {DRIVER}: {error.strerror}")


def hardware_present() -> bool:
    """Under WSL 2 any GPU may be AMD's, unless NVIDIA's driver accounts for it."""
    if not isinstance(_driver_error(), FileNotFoundError):
        return True
    return os.access(WSL_DRIVER, os.F_OK) and not os.access(WSL_NVIDIA, os.F_OK)
