"""A loaded kernel: its packet, its hidden arguments, and what it may ask of the host."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hsastream.abi.info import KernelInfo
from hsastream.abi.packet import DispatchTemplate, Quantity, Triple, dispatch_template
from hsastream.abi.references import References
from hsastream.amdgpu import grids, hidden, openmp
from hsastream.amdgpu.code_object import CodeObject
from hsastream.backends.base import Entry, Global, Link, Rpc
from hsastream.backends.hsa.barriers import NO_BARRIER, GridBarriers
from hsastream.backends.hsa.offload import Region
from hsastream.backends.hsa.ports import ProgramPorts
from hsastream.backends.hsa.protocols.buffered import Formats
from hsastream.errors import LoadError

NO_CLUSTERS = "only NVIDIA GPUs have clusters"

_CALL_MARKER = "hs_call_marker"  # from call.h
_PARENT = 1 << 63  # marks a template for native/hsa/children.c
_COOPERATIVE = 1 << 62  # and for native/hsa/packets.h
_POINTERS = (
    *(hidden.HOSTCALL, hidden.PRINTF, hidden.HEAP, hidden.MULTIGRID),
    *(hidden.DEFAULT_QUEUE, hidden.COMPLETION_ACTION),
)


@dataclass(frozen=True)
class Services:
    """What the kernels of one code object share."""

    formats: Formats | None
    ports: ProgramPorts | None
    heap: int  # the address of the device heap's control block, or 0 if no kernel lists it
    references: References
    handles: set[str]  # the variables that only name a block, for enqueue_kernel
    barriers: GridBarriers


class HsaEntry(Entry):
    def __init__(
        self,
        code: CodeObject,
        info: KernelInfo,
        kernel_object: int,
        services: Services,
        region: Region | None,
    ) -> None:
        descriptor = code.descriptors[info.name]
        self.info = info
        self.partial_groups = hidden.allows_partial_groups(code, info)
        self.global_offsets = region is None and hidden.takes_offsets(code, info)
        self.reduction = region.reduction if region else None
        if region:
            self.environment, self.wide_slots = region.environment, True
            launch = self.reduction.address if self.reduction else openmp.NO_LAUNCH_ENVIRONMENT
            self.supplied = (launch,)
        self.kernel_object, self.heap = kernel_object, services.heap
        self._references, self._handles = services.references, services.handles
        self._base = kernel_object - code.symbols[info.symbol].address  # where the file was loaded
        self._kernarg_size = descriptor.kernarg_size
        self.static_lds = max(info.group_segment_fixed_size, descriptor.group_segment_fixed_size)
        self._is_hip = code.marked_as_hip
        self.stack = hidden.stack_size(code, info)
        self.patches = hidden.queue_patches(info)
        self._slots = {k: at for k in _POINTERS if (at := hidden.slot(info, k)) is not None}
        self.listed = set(self._slots)  # the kinds of hidden pointer that it or its blocks take
        self.blocks: dict[int, HsaEntry] | None = None  # by kernel object, if it uses a queue
        silent = hidden.known_silent(code, info)
        self.needs_host_atomics = self._is_hip and not silent and hidden.HOSTCALL in self.listed
        self.formats = None if silent or hidden.PRINTF not in self.listed else services.formats
        self.ports = None if silent else services.ports
        self.rpc = self._find_rpc(may_call=not silent and _CALL_MARKER in code.symbols)
        self.links_each_launch = bool(self.ports or self.formats or self.reduction)
        if self.reduction:
            self.rpc |= Rpc.EXCLUSIVE
        has_variables = len(self._references.variables) > len(self._handles)
        self.hidden_state = bool(has_variables or self.rpc or region or self.heap)
        self._barriers = services.barriers
        self.cooperative = self.takes_turns = grids.uses_barrier(code, info)
        unchecked = not silent and not grids.checks_its_barrier(code)
        self._no_barrier = NO_BARRIER if unchecked else 0

    def launched(self, *, cooperative: bool, cluster: Triple | None) -> "HsaEntry":
        if cluster:
            raise LoadError(NO_CLUSTERS)
        if cooperative and (reason := self._barriers.refusal()):
            raise LoadError(reason)
        other = copy.copy(self)
        other.cooperative = other.takes_turns = cooperative
        return other

    def resident_groups(self, block: int, shared: int) -> int:
        return self._barriers.resident_groups(self.info, block, self.static_lds + shared)

    def adopt(self, blocks: Collection["HsaEntry"]) -> None:
        """It uses the device queue. What these blocks do counts as its own doing."""
        self.blocks = {block.kernel_object: block for block in blocks}
        for block in blocks:
            self.listed |= block.listed
            self.formats = self.formats or block.formats
            self.rpc |= block.rpc
        self.rpc |= Rpc.PRINTS | Rpc.CALLS
        self.patches |= _PARENT
        self.links_each_launch = self.hidden_state = True

    def link(self, pointers: Mapping[str, int]) -> Link:
        """Places those of these hidden pointers that it takes."""
        return tuple((at, pointers[kind]) for kind, at in self._slots.items() if kind in pointers)

    def _find_rpc(self, *, may_call: bool) -> Rpc:
        if self.ports:
            return Rpc.PRINTS | Rpc.CALLS | Rpc.EXCLUSIVE
        # A printf buffer can overflow, which fails the launch.
        if self.formats or (may_call and hidden.HOSTCALL in self.listed):
            return Rpc.PRINTS | Rpc.CALLS
        return Rpc.PRINTS if self.listed & {hidden.HOSTCALL, hidden.PRINTF} else Rpc.NONE

    def globals(self) -> list[Global]:
        variables = self._references.variables
        family = self, *(self.blocks or {}).values()
        reached = {node for each in family for node in self._references.reached(each.info.name)}
        return [
            Global(self._base + address, variables[address].size, variables[address].writable)
            for address in sorted(reached)
            if variables[address].name not in self._handles
        ]

    def template(self) -> DispatchTemplate:
        kernarg = hidden.kernarg_block(self.info, self.heap, self._no_barrier)
        kernarg, patches = kernarg.ljust(self._kernarg_size, b"\0"), self.patches
        if self.cooperative and hidden.MULTIGRID in self._slots:
            kernarg = self._barriers.appended_to(kernarg, self._slots[hidden.MULTIGRID])
            patches |= _COOPERATIVE
        template = dispatch_template(
            self.kernel_object,
            kernarg,
            group_segment=self.static_lds,
            private_segment=self.stack,
            signal=patches,  # `publish` reads these, and supplies the real signal
            hidden=hidden.geometry_fields(self.info),
        )
        # HIP's runtime always says three.
        return template.fixing(Quantity.DIMENSIONS, 3) if self._is_hip else template
