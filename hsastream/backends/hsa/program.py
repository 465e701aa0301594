"""Code objects, loaded as ROCr executables."""

from contextlib import ExitStack

from hsastream.abi import code_object, hidden
from hsastream.abi.code_object import CodeObject
from hsastream.abi.info import KernelInfo
from hsastream.abi.packet import Geometry, dispatch_packet
from hsastream.backends.base import Entry, Program, Talk
from hsastream.backends.hsa.agent import Agent, Allocator
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.ports import ProgramPorts, find_client
from hsastream.backends.hsa.runtime import HsaError, reported_as
from hsastream.errors import LoadError
from hsastream.rpc.buffered import Formats

_CALL_MARKER = "hs_call_marker"  # from call.h


class HsaEntry(Entry):
    def __init__(
        self,
        code: CodeObject,
        info: KernelInfo,
        kernel_object: int,
        formats: Formats | None,
        ports: ProgramPorts | None,
    ) -> None:
        descriptor = code.descriptors[info.name]
        self.info = info
        self.partial_groups = hidden.allows_partial_groups(code, info)
        self._kernel_object = kernel_object
        self._kernarg_size = descriptor.kernarg_size
        self._static_lds = max(info.group_segment_fixed_size, descriptor.group_segment_fixed_size)
        self._stack = hidden.stack_size(code, info)
        self._patches = hidden.queue_patches(info).to_bytes(8, "little")
        self._uses_heap = hidden.uses_heap(code, info)
        self.hostcall_slot = hidden.slot(info, "hidden_hostcall_buffer")
        self.printf_slot = hidden.slot(info, "hidden_printf_buffer")
        silent = hidden.known_silent(code, info)
        self.formats = None if silent or self.printf_slot is None else formats
        self.ports = None if silent else ports
        self.talk = self._talk(may_call=not silent and _CALL_MARKER in code.symbols)

    def _talk(self, *, may_call: bool) -> Talk:
        if self.ports:
            return Talk.PRINTS | Talk.CALLS | Talk.ALONE
        # A printf buffer can overflow, which fails the launch.
        if self.formats or (may_call and self.hostcall_slot is not None):
            return Talk.PRINTS | Talk.CALLS
        listed = self.hostcall_slot is not None or self.printf_slot is not None
        return Talk.PRINTS if listed else Talk.NEVER

    def plan(self, geometry: Geometry) -> tuple[bytes, bytes]:
        if self._uses_heap:
            raise LoadError(
                f"{self.info.name} uses HIP's malloc or new, but the hsa backend has no device "
                "heap. Pass the kernel a buffer."
            )
        lds = self._static_lds + geometry.shared
        packet = dispatch_packet(geometry, geometry.items, self._kernel_object, lds, self._stack)
        kernarg = hidden.kernarg_block(self.info, geometry).ljust(self._kernarg_size, b"\0")
        # The patches ride in place of the completion signal, which `publish` supplies.
        return packet[: -len(self._patches)] + self._patches, kernarg


def _check_loadable(code: CodeObject, gpu: Agent) -> None:
    target = gpu.target()
    if not code.target.runs_on(target):
        raise LoadError(
            f"the code object is for {code.target}, but the device is {target}. "
            f"Rebuild it with --offload-arch={target}."
        )
    if any(kernel.kind in ("init", "fini") for kernel in code.kernels.values()):
        raise LoadError(
            "the code object has global constructors or destructors, which the hsa backend does "
            "not run. Initialise its globals with constants, or from a kernel."
        )


class HsaProgram(Program):
    def __init__(self, gpu: Agent, allocator: Allocator, binary: bytes) -> None:
        code = code_object.parse(binary)
        self._gpu = gpu
        self._binary = binary  # ROCr and debuggers keep pointing into it
        refusal = f"ROCr refused this version {code.version} code object for {code.target}"
        with ExitStack() as undo, reported_as(LoadError, refusal):
            _check_loadable(code, gpu)
            self._executable = self._load(undo)
            ports = self._open_ports(code, allocator, undo)
            formats = Formats(code.printf_formats) if code.printf_formats else None
            self.entries = [
                HsaEntry(code, info, self._kernel_object(info), formats, ports)
                for info in code.kernels.values()
            ]
            self._release = undo.pop_all()

    def _load(self, undo: ExitStack) -> int:
        rocr, null = self._gpu.rocr, self._gpu.rocr.ffi.NULL
        code = rocr.ffi.from_buffer(self._binary)
        reader = rocr.get("hsa_code_object_reader_create_from_memory", code, len(code))
        undo.callback(rocr.call, "hsa_code_object_reader_destroy", reader)
        profile = self._gpu.number(Hsa.AGENT_INFO_PROFILE)
        rounding = Hsa.DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT
        executable = rocr.get("hsa_executable_create_alt", profile, rounding, null)
        undo.callback(rocr.call, "hsa_executable_destroy", executable)
        agent = self._gpu.handle
        rocr.call("hsa_executable_load_agent_code_object", executable, agent, reader, null, null)
        rocr.call("hsa_executable_freeze", executable, null)
        return executable

    def _symbol(self, name: str) -> int:
        query = (self._executable, name.encode(), [self._gpu.handle])
        return self._gpu.rocr.get("hsa_executable_get_symbol_by_name", *query)

    def _symbol_info(self, symbol: int, attribute: Hsa, ctype: str) -> int:
        return self._gpu.rocr.get("hsa_executable_symbol_get_info", symbol, attribute, ctype=ctype)

    def _kernel_object(self, info: KernelInfo) -> int:
        symbol = self._symbol(info.symbol)
        return self._symbol_info(symbol, Hsa.EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT, "uint64_t")

    def _open_ports(
        self, code: CodeObject, allocator: Allocator, undo: ExitStack
    ) -> ProgramPorts | None:
        if (client := find_client(code)) is None:
            return None
        if (variable := self.variable(client.symbol)) is None:
            raise LoadError(
                f"the code object uses LLVM libc's RPC but does not export {client.symbol}. "
                "Link it so that the symbol stays visible."
            )
        ports = ProgramPorts(self._gpu, allocator, code, client, variable[0])
        undo.callback(ports.close)
        return ports

    def variable(self, name: str) -> tuple[int, int] | None:
        try:
            symbol = self._symbol(name)
        except HsaError as error:
            if error.status == Hsa.STATUS_ERROR_INVALID_SYMBOL_NAME:
                return None
            raise
        kind = self._symbol_info(symbol, Hsa.EXECUTABLE_SYMBOL_INFO_TYPE, "int")
        if kind != Hsa.SYMBOL_KIND_VARIABLE:
            return None
        return (
            self._symbol_info(symbol, Hsa.EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS, "uint64_t"),
            self._symbol_info(symbol, Hsa.EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE, "uint32_t"),
        )

    def unload(self) -> None:
        self._release.close()
