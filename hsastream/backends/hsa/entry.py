"""A loaded kernel: its packet, its hidden arguments, and what it may ask of the host."""

from dataclasses import dataclass

from hsastream.abi import hidden, openmp
from hsastream.abi.code_object import CodeObject
from hsastream.abi.info import KernelInfo
from hsastream.abi.packet import Quantity, Template, dispatch_template
from hsastream.abi.references import References
from hsastream.backends.base import Entry, Global, Rpc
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
    references: References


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
        self._references = services.references
        self._base = kernel_object - code.symbols[info.symbol].address  # where the file was loaded
        self._kernarg_size = descriptor.kernarg_size
        self._static_lds = max(info.group_segment_fixed_size, descriptor.group_segment_fixed_size)
        self._is_hip = code.marked_as_hip
        self._stack = hidden.stack_size(code, info)
        self._patches = hidden.queue_patches(info)
        self.hostcall_slot = hidden.slot(info, hidden.HOSTCALL)
        self.printf_slot = hidden.slot(info, "hidden_printf_buffer")
        silent = hidden.known_silent(code, info)
        self.needs_host_atomics = self._is_hip and not silent and self.hostcall_slot is not None
        self.formats = None if silent or self.printf_slot is None else services.formats
        self.ports = None if silent else services.ports
        self.rpc = self._find_rpc(may_call=not silent and _CALL_MARKER in code.symbols)
        self.links_each_launch = bool(self.ports or self.formats or self.reduction)
        if self.reduction:
            self.rpc |= Rpc.EXCLUSIVE
        self.hidden_state = bool(self._references.variables or self.rpc or region or self._heap)

    def _find_rpc(self, *, may_call: bool) -> Rpc:
        if self.ports:
            return Rpc.PRINTS | Rpc.CALLS | Rpc.EXCLUSIVE
        # A printf buffer can overflow, which fails the launch.
        if self.formats or (may_call and self.hostcall_slot is not None):
            return Rpc.PRINTS | Rpc.CALLS
        listed = self.hostcall_slot is not None or self.printf_slot is not None
        return Rpc.PRINTS if listed else Rpc.NONE

    def globals(self) -> list[Global]:
        variables = self._references.variables
        return [
            Global(self._base + address, variables[address].size, variables[address].writable)
            for address in self._references.reached(self.info.name)
        ]

    def template(self) -> Template:
        template = dispatch_template(
            self._kernel_object,
            hidden.kernarg_block(self.info, self._heap).ljust(self._kernarg_size, b"\0"),
            group_segment=self._static_lds,
            private_segment=self._stack,
            signal=self._patches,  # `publish` reads these, and supplies the real signal
            hidden=hidden.geometry_fields(self.info),
        )
        # HIP's runtime always says three.
        return template.fixing(Quantity.DIMENSIONS, 3) if self._is_hip else template
