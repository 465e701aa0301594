"""What a bug report needs to know of the host."""

import shlex
import shutil

from hsastream.backends.base import DEFAULT_QUEUES, DeviceInfo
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
        "queues": f"{DEFAULT_QUEUES} for streams",
    }


def _compiler() -> str:
    compiler = HostCompiler()
    version = compiler.version.partition("\n")[0]
    return f"{shutil.which(shlex.split(compiler.command)[0])} ({version})"
