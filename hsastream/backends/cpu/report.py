"""What a bug report needs to know of the host."""

import platform
import shlex
import shutil

from hsastream.backends.base import Backend, DeviceInfo
from hsastream.backends.cpu import host
from hsastream.backends.cpu.compiler import HostCompiler
from hsastream.backends.cpu.program import WARP_SIZE
from hsastream.backends.report import Facts, attempt


def software() -> Facts:
    return {"compiler": attempt(_compiler)}


def hardware(info: DeviceInfo) -> Facts:
    return {
        "target": info.arch,
        "cores": str(host.cores()),
        "warp size": str(WARP_SIZE),
        "queues": f"{Backend.default_queues} for streams",
    }


def driver_version() -> str:
    return f"Linux {platform.release()}"


def compiler_version() -> str:
    return HostCompiler().version.partition("\n")[0]


def _compiler() -> str:
    version = compiler_version()
    return f"{shutil.which(shlex.split(HostCompiler().command)[0])} ({version})"
