"""A code object that HIP has loaded, for the direct call."""

import copy
import struct
from ctypes import byref, c_size_t, c_void_p

from hsastream.abi.info import KernelInfo
from hsastream.abi.packet import DispatchTemplate, Quantity, Triple, dispatch_template
from hsastream.amdgpu import code_object, grids, hidden
from hsastream.amdgpu.code_object import CodeObject
from hsastream.backends.base import Entry, Program, Rpc
from hsastream.backends.hsa.entry import NO_CLUSTERS
from hsastream.backends.hsa.hip_runtime import Attribute, Hip, HipError
from hsastream.errors import GeometryError, LoadError

_loaded: list[bytes] = []  # HIP goes on reading the caller's copy


def _find_rpc(code: CodeObject, info: KernelInfo) -> Rpc:
    """From what `notices.h` leaves. Code before version 5 has its hidden arguments elsewhere."""

    def lists(kind: str) -> bool:
        return hidden.slot(info, kind) is not None

    def noticed(variable: str, kind: str) -> bool:
        listed = lists(hidden.HOSTCALL) and (code.version < 5 or lists(kind))
        return listed and variable in code.symbols

    rpc = Rpc.NONE
    buffered = code.printf_formats and lists(hidden.PRINTF)
    if buffered or noticed("hs_notice_print", hidden.DEFAULT_QUEUE):
        rpc |= Rpc.PRINTS
    if noticed("hs_notice_call", hidden.COMPLETION_ACTION):
        rpc |= Rpc.CALLS
    return rpc


class HipEntry(Entry):
    def __init__(self, hip: Hip, code: CodeObject, info: KernelInfo, function: int) -> None:
        self._hip, self.info, self._function = hip, info, function
        self._processor = code.target.processor
        self.rpc = _find_rpc(code, info)
        self.cooperative = grids.uses_barrier(code, info)

    def launched(self, *, cooperative: bool, cluster: Triple | None) -> "HipEntry":
        if cluster:
            raise LoadError(NO_CLUSTERS)
        other = copy.copy(self)
        other.cooperative = cooperative
        return other

    def resident_groups(self, block: int, shared: int) -> int:
        hip, asked = self._hip, (c_void_p(self._function), block, c_size_t(shared))
        try:
            with hip.current():
                if not hip.attribute(Attribute.COOPERATIVE_LAUNCH):
                    raise GeometryError(
                        f"HIP has no cooperative launches on this {self._processor}, whose driver "
                        "offers no global wave sync (GWS)"
                    )
                each = hip.number("hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", *asked)
                return each * hip.attribute(Attribute.COMPUTE_UNITS)
        except HipError as error:
            raise GeometryError(f"HIP cannot say how many groups run at once: {error}") from None

    def template(self) -> DispatchTemplate:
        """HIP adds the static shared memory, the stack and the hidden arguments."""
        block, listed = bytes(self.info.kernarg_segment_size), 0
        if self.cooperative:  # as native/hsa/launcher.c reads it
            offsets = [arg.offset for arg in self.info.explicit_args]
            block += struct.pack(f"<{len(offsets)}I", *offsets)
            listed = len(offsets) + 1
        return dispatch_template(self._function, block, signal=listed, grid=Quantity.GROUPS)


class HipProgram(Program):
    def __init__(self, hip: Hip, binary: bytes) -> None:
        self._hip, self._code = hip, code_object.parse(binary)
        try:
            with hip.current():
                self._module = hip.create("hipModuleLoadData", binary)
                _loaded.append(binary)
                self.entries = [
                    HipEntry(hip, self._code, info, self._function(name))
                    for name, info in self._code.kernels.items()
                    if info.kind not in ("init", "fini")
                ]
        except HipError as error:
            raise LoadError(
                f"HIP refused this version {self._code.version} code object for "
                f"{self._code.target}: {error}"
            ) from None

    def _function(self, name: str) -> int:
        return self._hip.create("hipModuleGetFunction", self._module, name.encode()).value or 0

    def variable(self, name: str) -> tuple[int, int] | None:
        if name not in self._code.variables:
            return None
        address, size = c_void_p(), c_size_t()
        try:
            with self._hip.current():
                asked = byref(address), byref(size), self._module, name.encode()
                self._hip.call("hipModuleGetGlobal", *asked)
        except HipError as error:
            raise LoadError(f"HIP cannot find the variable {name!r}: {error}") from None
        return address.value or 0, size.value

    def unload(self) -> None:
        """It stays, as a captured graph may use it."""
