"""What a bug report needs to know of ROCm and the GPU."""

import platform
from pathlib import Path

from hsastream.amdgpu.target import Target
from hsastream.backends.base import DeviceInfo
from hsastream.backends.hsa import runtime
from hsastream.backends.hsa.compiler import HiprtcCompiler
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.driver import DRIVER, ask, check_driver
from hsastream.backends.hsa.libraries import open_library
from hsastream.backends.hsa.slots import default_queues, queue_slots
from hsastream.backends.hsa.visibility import visible_gpus
from hsastream.backends.report import Facts, attempt
from hsastream.compiler.loader import loaded_path

_BUILD_VERSION = 0x200  # HSA_AMD_SYSTEM_INFO_BUILD_VERSION
_GET_VERSION = 0x80084B01  # AMDKFD_IOC_GET_VERSION
_MODULE_VERSION = Path("/sys/module/amdgpu/version")  # only AMD's own build of the module has one
_ANY_TARGET = Target("gfx900")


def software() -> Facts:
    return {
        "ROCr": attempt(_rocr),
        "hiprtc": attempt(_hiprtc),
        "comgr": attempt(lambda: str(loaded_path(HiprtcCompiler(_ANY_TARGET).comgr()))),
        "driver": attempt(_driver),
    }


def hardware(info: DeviceInfo) -> Facts:
    gpu = visible_gpus(runtime.shared_runtime())[info.index]
    return {
        "target": ", ".join(map(str, gpu.targets())),
        "wave size": str(gpu.number(Hsa.AGENT_INFO_WAVEFRONT_SIZE)),
        "queues": f"{default_queues(gpu)} for streams; the GPU runs {queue_slots(gpu)} at once",
    }


def driver_version() -> str:
    return f"ROCr {_rocr_version()}, {_kernel_release()}"


def compiler_version() -> str:
    return f"hiprtc {HiprtcCompiler(_ANY_TARGET).release()}"


def _rocr() -> str:
    return f"{loaded_path(open_library(runtime.LIBRARY_NAMES))} ({attempt(_rocr_version)})"


def _rocr_version() -> str:
    check_driver()
    rocr = runtime.shared_runtime()
    text = rocr.get_array("hsa_system_get_info", _BUILD_VERSION, ctype="const char *[1]")[0]
    return rocr.text(text).strip('"')


def _hiprtc() -> str:
    compiler = HiprtcCompiler(_ANY_TARGET)
    return f"{compiler.library_path()} ({attempt(compiler.release)})"


def _driver() -> str:
    return f"{DRIVER} ({_kernel_release()})"


def _kernel_release() -> str:
    check_driver()
    major, minor = ask(_GET_VERSION, "II", 0, 0)
    module = f"amdgpu {_MODULE_VERSION.read_text().strip()}, " if _MODULE_VERSION.exists() else ""
    return f"KFD {major}.{minor}, {module}Linux {platform.release()}"
