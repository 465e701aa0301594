"""Whether the kernel's driver is there, what to do if it is not, and what only it can say."""

import fcntl
import os
import struct

from hsastream.backends.hsa.runtime import started
from hsastream.errors import DeviceUnavailable

DRIVER = "/dev/kfd"
WSL_DRIVER = "/dev/dxg"  # WSL 2 passes every maker's GPU through this one
WSL_NVIDIA = "/usr/lib/wsl/lib/nvidia-smi"

_AVAILABLE_MEMORY = 0xC0104B23  # AMDKFD_IOC_AVAILABLE_MEMORY


def ask(request: int, layout: str, *fields: int) -> tuple[int, ...]:
    """An ioctl whose argument is a struct of this layout. Raises `OSError`."""
    descriptor = os.open(DRIVER, os.O_RDWR | os.O_CLOEXEC)
    try:
        return struct.unpack(layout, fcntl.ioctl(descriptor, request, struct.pack(layout, *fields)))
    finally:
        os.close(descriptor)


def available_memory(gpu_id: int) -> int:
    return ask(_AVAILABLE_MEMORY, "QI4x", 0, gpu_id)[0]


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
