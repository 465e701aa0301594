"""A GPU as ROCr describes it, and its memory."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from hsastream.amdgpu.target import Target
from hsastream.backends.base import Limits, Memory
from hsastream.backends.hsa.declarations import (
    LINK_ATOMICS_WORD,
    LINK_INFO_WORDS,
    LINK_TYPE_WORD,
    Hsa,
)
from hsastream.backends.hsa.driver import available_memory
from hsastream.backends.hsa.runtime import HsaError, Runtime, reported_as
from hsastream.errors import DeviceUnavailable, OutOfMemory

_KERNARG = Hsa.AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT
_FINE = Hsa.AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED
_COARSE = Hsa.AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED
_BLOCK_BYTES = 2 << 20  # ROCr and the driver hand out device memory in these
_PAGE = 4096
MOST_ITEMS = (1 << 32) - 1  # what a packet can hold
# ROCr 6 reports no limit, but gfx12 has 16 bits for a group's y and z. These are ROCr 7's figures.
_MOST_GROUPS = (1 << 31) - 1, (1 << 16) - 1, (1 << 16) - 1


class Link(NamedTuple):
    xgmi: bool
    atomics: bool


@dataclass(frozen=True)
class Agent:
    rocr: Runtime
    handle: int

    def number(self, attribute: Hsa, ctype: str = "uint32_t") -> int:
        return self.rocr.get("hsa_agent_get_info", self.handle, attribute, ctype=ctype)

    def numbers(self, attribute: Hsa, ctype: str) -> list[int]:
        return list(self.rocr.get_array("hsa_agent_get_info", self.handle, attribute, ctype=ctype))

    def product_name(self) -> str:
        return self._text(Hsa.AMD_AGENT_INFO_PRODUCT_NAME)

    def uuid(self) -> str:
        return self._text(Hsa.AMD_AGENT_INFO_UUID)

    def _text(self, attribute: Hsa) -> str:
        name = self.rocr.get_array("hsa_agent_get_info", self.handle, attribute, ctype="char[65]")
        return self.rocr.text(name).strip()

    def target(self) -> Target:
        return self._isa(self.number(Hsa.AGENT_INFO_ISA, "uint64_t"))

    def targets(self) -> list[Target]:
        """Its own first, then any generic ones that it runs."""
        return [self._isa(isa) for isa in self.rocr.collect("hsa_agent_iterate_isas", self.handle)]

    def _isa(self, isa: int) -> Target:
        query = ("hsa_isa_get_info_alt", isa)
        length = self.rocr.get(*query, Hsa.ISA_INFO_NAME_LENGTH, ctype="uint32_t")
        name = self.rocr.get_array(*query, Hsa.ISA_INFO_NAME, ctype=f"char[{length + 1}]")
        return Target.parse(self.rocr.text(name))

    def resident_waves(self) -> int:
        units = self.number(Hsa.AMD_AGENT_INFO_COMPUTE_UNIT_COUNT)
        return units * self.number(Hsa.AMD_AGENT_INFO_MAX_WAVES_PER_CU)

    def pool_info(self, pool: int, attribute: Hsa, ctype: str = "uint32_t") -> int:
        return self.rocr.get("hsa_amd_memory_pool_get_info", pool, attribute, ctype=ctype)

    def _route(self, pool: int, attribute: Hsa, words: int = 1) -> list[int]:
        query = ("hsa_amd_agent_memory_pool_get_info", self.handle, pool, attribute)
        return list(self.rocr.get_array(*query, ctype=f"uint32_t[{words}]"))

    def can_reach(self, pool: int) -> bool:
        (access,) = self._route(pool, Hsa.AMD_AGENT_MEMORY_POOL_INFO_ACCESS)
        return access != Hsa.AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED

    def link_to(self, pool: int) -> Link:
        (hops,) = self._route(pool, Hsa.AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS)
        if not hops:
            return Link(xgmi=False, atomics=True)
        words = self._route(pool, Hsa.AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO, hops * LINK_INFO_WORDS)
        xgmi = words[LINK_TYPE_WORD] == Hsa.AMD_LINK_INFO_TYPE_XGMI
        return Link(xgmi, atomics=bool(words[LINK_ATOMICS_WORD] & 0xFFFF))

    def pool_size(self, pool: int) -> int:
        return self.pool_info(pool, Hsa.AMD_MEMORY_POOL_INFO_SIZE, "size_t")

    def pools(self, segment: Hsa) -> list[int]:
        pools = self.rocr.collect("hsa_amd_agent_iterate_memory_pools", self.handle)
        return [p for p in pools if self.pool_info(p, Hsa.AMD_MEMORY_POOL_INFO_SEGMENT) == segment]

    def heaps(self) -> dict[int, int]:
        """The flags of each pool that can be allocated from."""
        return {
            pool: self.pool_info(pool, Hsa.AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS)
            for pool in self.pools(Hsa.AMD_SEGMENT_GLOBAL)
            if self.pool_info(pool, Hsa.AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED, "_Bool")
        }


def agents(rocr: Runtime, kind: Hsa) -> list[Agent]:
    found = (Agent(rocr, handle) for handle in rocr.collect("hsa_iterate_agents"))
    return [agent for agent in found if agent.number(Hsa.AGENT_INFO_DEVICE) == kind]


def _cpus(gpu: Agent) -> list[Agent]:
    """Every NUMA node, the GPU's own first."""
    cpus = agents(gpu.rocr, Hsa.DEVICE_TYPE_CPU)
    with suppress(HsaError):
        nearest = gpu.number(Hsa.AMD_AGENT_INFO_NEAREST_CPU, "uint64_t")
        cpus.sort(key=lambda cpu: cpu.handle != nearest)
    return cpus


def _choose(heaps: dict[int, int], memory: Memory, wanted: int, avoided: int = 0) -> int:
    pools = [pool for pool, flags in heaps.items() if flags & wanted]
    if not pools:
        raise DeviceUnavailable(f'ROCr offers no pool of "{memory}" memory for this GPU.')
    return min(pools, key=lambda pool: heaps[pool] & avoided)


class Allocator:
    """Any thread may call it."""

    def __init__(self, gpu: Agent) -> None:
        self._gpu = gpu
        cpus = _cpus(gpu)
        self.cpu = cpus[0]
        host = {pool: flags for cpu in cpus for pool, flags in cpu.heaps().items()}
        self.pools: dict[Memory, int] = {
            "device": _choose(gpu.heaps(), "device", _COARSE),
            # The kernarg pool is fine-grained too, but the GPU does not cache it.
            "host": _choose(host, "host", _FINE, avoided=_KERNARG),
            "kernarg": _choose(host, "kernarg", _KERNARG),
        }
        coarse = (pool for pool, flags in host.items() if flags & _COARSE)
        self._cached_pool = next(coarse, self.pools["host"])  # an APU has none
        self.host_link = gpu.link_to(self.pools["host"])

    def allocate(self, size: int, memory: Memory) -> int:
        return self._allocate(size, memory, self.pools[memory])

    def allocate_cached(self, size: int) -> int:
        """Host memory that is coherent only between kernels, but has atomics that PCIe lacks."""
        return self._allocate(size, "host", self._cached_pool)

    def _allocate(self, size: int, memory: Memory, pool: int) -> int:
        rocr = self._gpu.rocr
        refusal = (
            f'no room for {size:,} bytes of "{memory}" memory; drop buffers or use smaller ones'
        )
        if size >= 1 << 63 or (memory == "device" and not self._may_fit(size)):
            raise OutOfMemory(refusal)
        with reported_as(OutOfMemory, refusal):
            address = rocr.get("hsa_amd_memory_pool_allocate", pool, size, 0)
            if memory != "device":
                self._share(address, self._gpu)
        return address

    def _may_fit(self, size: int) -> bool:
        """When ROCr runs out, it empties its cache of freed blocks, and visits every queue that it
        ever made. That can crash once one is destroyed, and from then on the cache is not free.
        """
        gpu = self._gpu
        try:
            available = gpu.number(Hsa.AMD_AGENT_INFO_MEMORY_AVAIL, "uint64_t")
            # A request for less than a block is served from the cache.
            if gpu.rocr.destroyed_a_queue and gpu.rocr.revision and size > _BLOCK_BYTES - _PAGE:
                available = available_memory(gpu.number(Hsa.AMD_AGENT_INFO_DRIVER_UID))
        except (HsaError, OSError):
            return True
        return size + -size % _BLOCK_BYTES <= available

    def has_room(self, size: int, memory: Memory) -> bool:
        try:
            self.free(self.allocate(size, memory))
        except OutOfMemory:
            return False
        return True

    def upload(self, data: bytes) -> int:
        """New device memory that holds this. Blocking."""
        address = self.allocate(len(data), "device")
        try:
            self._gpu.rocr.write(address, data)
        except BaseException:
            self.free(address)
            raise
        return address

    def allocate_mapped(self, size: int) -> int:
        """Device memory that the host can write, which takes a large BAR."""
        address = self.allocate(size, "device")
        self._share(address, self._gpu, self.cpu)
        return address

    def _share(self, address: int, *users: Agent) -> None:
        rocr, handles = self._gpu.rocr, [user.handle for user in users]
        try:
            rocr.call("hsa_amd_agents_allow_access", len(handles), handles, rocr.ffi.NULL, address)
        except HsaError:
            self.free(address)
            raise

    def free(self, address: int) -> None:
        self._gpu.rocr.call("hsa_amd_memory_pool_free", address)


def limits(gpu: Agent, device_pool: int) -> Limits:
    block = gpu.numbers(Hsa.AGENT_INFO_WORKGROUP_MAX_DIM, "uint16_t[3]")
    grid = list(map(min, gpu.numbers(Hsa.AGENT_INFO_GRID_MAX_DIM, "uint32_t[3]"), _MOST_GROUPS))
    caches = gpu.numbers(Hsa.AGENT_INFO_CACHE_SIZE, "uint32_t[4]")
    return Limits(
        block=(block[0], block[1], block[2]),
        groups=(grid[0], grid[1], grid[2]),
        items=(MOST_ITEMS, MOST_ITEMS, MOST_ITEMS),
        shared_bytes=max(map(gpu.pool_size, gpu.pools(Hsa.AMD_SEGMENT_GROUP)), default=0),
        warp_size=gpu.number(Hsa.AGENT_INFO_WAVEFRONT_SIZE),
        compute_units=gpu.number(Hsa.AMD_AGENT_INFO_COMPUTE_UNIT_COUNT),
        memory_bytes=gpu.pool_size(device_pool),
        cache_bytes=next((size for size in reversed(caches) if size), 0),
    )
