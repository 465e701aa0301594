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


def _driver_version() -> int:
    """The driver answers this even if it cannot start."""
    return int(Driver().get("int", "cuDriverGetVersion"))


def _driver() -> str:
    major, rest = divmod(_driver_version(), 1000)
    return f"{loaded_path(ctypes.CDLL(LIBRARY))} (CUDA {major}.{rest // 10})"


def _nvrtc() -> str:
    path = find_toolkit(_driver_version()).library
    major, minor = ctypes.c_int(), ctypes.c_int()
    ctypes.CDLL(str(path)).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{path} ({major.value}.{minor.value})"
