"""Where a queue keeps its kernels' arguments. The choice is the one that HIP's runtime makes."""

import os
import re

from hsastream.backends.hsa.agent import Agent, Allocator

_BY_DEFAULT = re.compile(r"gfx9[45][012]")


def _forced() -> bool | None:
    if (text := os.environ.get("HIP_FORCE_DEV_KERNARG")) is None:
        return None
    return bool(re.match(r"true$|\s*[-+]?0*[1-9]", text))  # as HIP reads it


class KernargPlace:
    """Over PCIe, HIP trusts a read-back as a flush only on gfx90a and later CDNA."""

    def __init__(self, gpu: Agent, allocator: Allocator) -> None:
        processor, forced = gpu.target().processor, _forced()
        usual = bool(_BY_DEFAULT.fullmatch(processor))
        self.on_device = self.read_back = False
        large_bar = allocator.cpu.can_reach(allocator.pools["device"])
        if (usual if forced is None else forced) and large_bar:
            coherent = allocator.host_link.xgmi
            self.read_back = not coherent and (usual or processor == "gfx90a")
            self.on_device = coherent or self.read_back
