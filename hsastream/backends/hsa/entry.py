"""A loaded kernel: its packet, its hidden arguments, and what it may ask of the host."""

from dataclasses import dataclass, replace

from hsastream.abi import hidden, openmp
from hsastream.abi.code_object import CodeObject
from hsastream.abi.info import KernelInfo
from hsastream.abi.packet import Geometry, dispatch_packet
from hsastream.backends.base import Entry, Talk
from hsastream.backends.hsa.offload import Region
from hsastream.backends.hsa.ports import ProgramPorts
from hsastream.rpc.buffered import Formats

_CALL_MARKER = "hs_call_marker"  # from call.h


@dataclass(frozen=True)
class Services:
    """What the kernels of one code object share."""

    formats: Formats | None
    ports: ProgramPorts | None
    heap: int  # the address of the device heap's control block, or 0 if no kernel lists it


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
        self._kernel_object, self._heap = kernel_object, services.heap
        self._kernarg_size = descriptor.kernarg_size
        self._static_lds = max(info.group_segment_fixed_size, descriptor.group_segment_fixed_size)
        self._is_hip = code.marked_as_hip
        self._stack = hidden.stack_size(code, info)
        self._patches = hidden.queue_patches(info).to_bytes(8, "little")
        self.hostcall_slot = hidden.slot(info, hidden.HOSTCALL)
        self.printf_slot = hidden.slot(info, "hidden_printf_buffer")
        silent = hidden.known_silent(code, info)
        self.needs_host_atomics = self._is_hip and not silent and self.hostcall_slot is not None
        self.formats = None if silent or self.printf_slot is None else services.formats
        self.ports = None if silent else services.ports
        self.talk = self._talk(may_call=not silent and _CALL_MARKER in code.symbols)
        if self.reduction:
            self.talk |= Talk.ALONE

    def _talk(self, *, may_call: bool) -> Talk:
        if self.ports:
            return Talk.PRINTS | Talk.CALLS | Talk.ALONE
        # A printf buffer can overflow, which fails the launch.
        if self.formats or (may_call and self.hostcall_slot is not None):
            return Talk.PRINTS | Talk.CALLS
        listed = self.hostcall_slot is not None or self.printf_slot is not None
        return Talk.PRINTS if listed else Talk.NEVER

    def plan(self, geometry: Geometry) -> tuple[bytes, bytes]:
        if self._is_hip:  # its runtime always says three
            geometry = replace(geometry, dimensions=3)
        lds = self._static_lds + geometry.shared
        packet = dispatch_packet(geometry, geometry.items, self._kernel_object, lds, self._stack)
        kernarg = hidden.kernarg_block(self.info, geometry, self._heap)
        # The patches ride in place of the completion signal, which `publish` supplies.
        packet = packet[: -len(self._patches)] + self._patches
        return packet, kernarg.ljust(self._kernarg_size, b"\0")
