"""NVIDIA GPUs, through the CUDA driver API and NVRTC."""

from pathlib import Path

from hsastream.backends.base import Backend, DeviceInfo
from hsastream.backends.cuda.backend import CudaBackend
from hsastream.backends.cuda.direct import CudaDriver
from hsastream.backends.cuda.driver import gpus, structs, unavailable_on_error
from hsastream.backends.direct import VendorDriver
from hsastream.errors import DeviceUnavailable


def hardware_present() -> bool:
    """Whether this process is given an NVIDIA GPU, natively or under WSL."""
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()


def discover() -> list[DeviceInfo]:
    with unavailable_on_error():
        found = [
            DeviceInfo("cuda", index, gpu.name, f"sm_{gpu.capability}")
            for index, gpu in enumerate(gpus())
        ]
    if not found:
        raise DeviceUnavailable("the NVIDIA driver lists no GPU; check CUDA_VISIBLE_DEVICES")
    return found


def open_backend(info: DeviceInfo, wake_fd: int, queues: int) -> Backend:
    """Only rings write to `wake_fd`, and each carries it."""
    structs()  # on this thread, so that the event loop never parses them
    with unavailable_on_error():
        return CudaBackend(info, gpus()[info.index], queues)


def open_driver(index: int) -> VendorDriver:
    """A library with a tensor here has started the driver, so its connections stay as they are."""
    with unavailable_on_error():
        if index >= len(found := gpus()):
            raise DeviceUnavailable(f"there is no cuda:{index}: cuda has {len(found)} device(s)")
        return CudaDriver(found[index])
