"""Where a queue keeps its kernels' arguments. The choice is the one that HIP's runtime makes."""

import os
import re

from hsastream.backends.hsa.agent import Agent, Allocator
from hsastream.backends.hsa.declarations import LINK_INFO_WORDS, LINK_TYPE_WORD, Hsa

_BY_DEFAULT = re.compile(r"gfx9[45][012]")


def _forced() -> bool | None:
    if (text := os.environ.get("HIP_FORCE_DEV_KERNARG")) is None:
        return None
    return bool(re.match(r"true$|\s*[-+]?0*[1-9]", text))  # as HIP reads it


def _pool_query(agent: Agent, pool: int, attribute: Hsa, words: int = 1) -> list[int]:
    query = ("hsa_amd_agent_memory_pool_get_info", agent.handle, pool, attribute)
    return list(agent.rocr.get_array(*query, ctype=f"uint32_t[{words}]"))


def _large_bar(allocator: Allocator) -> bool:
    pool, attribute = allocator.pools["device"], Hsa.AMD_AGENT_MEMORY_POOL_INFO_ACCESS
    return _pool_query(allocator.cpu, pool, attribute) != [Hsa.AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED]


def _over_xgmi(gpu: Agent, allocator: Allocator) -> bool:
    pool = allocator.pools["host"]
    (hops,) = _pool_query(gpu, pool, Hsa.AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS)
    if not hops:
        return False
    links = _pool_query(gpu, pool, Hsa.AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO, hops * LINK_INFO_WORDS)
    return links[LINK_TYPE_WORD] == Hsa.AMD_LINK_INFO_TYPE_XGMI


class KernargPlace:
    """Over PCIe, HIP trusts a read-back as a flush only on gfx90a and later CDNA."""

    def __init__(self, gpu: Agent, allocator: Allocator) -> None:
        processor, forced = gpu.target().processor, _forced()
        usual = bool(_BY_DEFAULT.fullmatch(processor))
        self.on_device = self.read_back = False
        if (usual if forced is None else forced) and _large_bar(allocator):
            coherent = _over_xgmi(gpu, allocator)
            self.read_back = not coherent and (usual or processor == "gfx90a")
            self.on_device = coherent or self.read_back
