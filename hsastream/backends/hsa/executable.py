"""One code object in ROCr's loader."""

from contextlib import ExitStack

from hsastream.amdgpu import code_object
from hsastream.amdgpu.target import Target
from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.runtime import HsaError
from hsastream.errors import LoadError


def _check_generic(gpu: Agent, binary: bytes) -> None:
    """A ROCr that loads a family's code lists that family among the GPU's targets."""
    version, flags = code_object.identify(binary)
    if not (target := Target.from_flags(flags, version)).generic:
        return
    own, *families = gpu.targets()
    if all(family.processor != target.processor for family in families):
        raise LoadError(
            f"{own.processor} runs code for {target.processor}, but this ROCr is too old to load "
            f"it. Use a newer ROCr (generic targets came with ROCm 6.4), or rebuild it with "
            f"--offload-arch={own.processor}."
        )


class Executable:
    """`undo` unloads it."""

    def __init__(self, gpu: Agent, binary: bytes, undo: ExitStack) -> None:
        self._gpu = gpu
        rocr, null = gpu.rocr, gpu.rocr.ffi.NULL
        self._code = code = rocr.ffi.from_buffer(binary)  # ROCr and debuggers keep pointing into it
        reader = rocr.get("hsa_code_object_reader_create_from_memory", code, len(code))
        undo.callback(rocr.call, "hsa_code_object_reader_destroy", reader)
        profile = gpu.number(Hsa.AGENT_INFO_PROFILE)
        rounding = Hsa.DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT
        self._handle = handle = rocr.get("hsa_executable_create_alt", profile, rounding, null)
        undo.callback(self._destroy)
        try:
            rocr.call(
                "hsa_executable_load_agent_code_object", handle, gpu.handle, reader, null, null
            )
        except HsaError:
            _check_generic(gpu, binary)
            raise
        rocr.call("hsa_executable_freeze", handle, null)

    def _destroy(self) -> None:
        self._gpu.rocr.call("hsa_executable_destroy", self._handle)

    def _symbol(self, name: str) -> int:
        query = (self._handle, name.encode(), [self._gpu.handle])
        return self._gpu.rocr.get("hsa_executable_get_symbol_by_name", *query)

    def _info(self, symbol: int, attribute: Hsa, ctype: str) -> int:
        return self._gpu.rocr.get("hsa_executable_symbol_get_info", symbol, attribute, ctype=ctype)

    def kernel_object(self, name: str) -> int:
        return self._info(self._symbol(name), Hsa.EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT, "uint64_t")

    def variable(self, name: str) -> tuple[int, int] | None:
        """Its address and size."""
        try:
            symbol = self._symbol(name)
        except HsaError as error:
            if error.status == Hsa.STATUS_ERROR_INVALID_SYMBOL_NAME:
                return None
            raise
        if self._info(symbol, Hsa.EXECUTABLE_SYMBOL_INFO_TYPE, "int") != Hsa.SYMBOL_KIND_VARIABLE:
            return None
        return (
            self._info(symbol, Hsa.EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS, "uint64_t"),
            self._info(symbol, Hsa.EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE, "uint32_t"),
        )
