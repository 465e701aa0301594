"""What a bug report needs to know of CUDA and the GPU."""

import ctypes

from hsastream.backends.base import DeviceInfo
from hsastream.backends.cuda.driver import LIBRARY, Attribute, Driver, gpus
from hsastream.backends.cuda.toolkit import find_toolkit
from hsastream.backends.report import Facts, attempt
from hsastream.compiler.loader import loaded_path


def software() -> Facts:
    return {"driver": attempt(_driver), "NVRTC": attempt(_nvrtc)}


def hardware(info: DeviceInfo) -> Facts:
    return {
        "target": info.arch,
        "warp size": str(gpus()[info.index].attribute(Attribute.WARP_SIZE)),
        "queues": f"{gpus()[info.index].driver.default_queues()} for streams",
    }


def driver_version() -> str:
    """The library's name ends in the driver's own release."""
    return f"{_cuda_release()}, {loaded_path(ctypes.CDLL(LIBRARY)).name}"


def compiler_version() -> str:
    return f"NVRTC {_nvrtc_release()}"


def _cuda_version() -> int:
    """The driver answers this even if it cannot start."""
    return int(Driver().get("int", "cuDriverGetVersion"))


def _cuda_release() -> str:
    major, rest = divmod(_cuda_version(), 1000)
    return f"CUDA {major}.{rest // 10}"


def _nvrtc_release() -> str:
    library = ctypes.CDLL(str(find_toolkit(_cuda_version()).library))
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _driver() -> str:
    release = _cuda_release()
    return f"{loaded_path(ctypes.CDLL(LIBRARY))} ({release})"


def _nvrtc() -> str:
    return f"{find_toolkit(_cuda_version()).library} ({_nvrtc_release()})"
