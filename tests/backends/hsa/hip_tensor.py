"""A DLPack producer and consumer over the real HIP runtime, which behave as PyTorch's do."""

import ctypes
from ctypes import byref, c_void_p

import numpy as np

from tests.vgpu.selftest import hip

ROCM = 10
COUNT = 64
_NON_BLOCKING = 1
_NAME = b"dltensor"

SOURCE = """
extern "C" __global__ void slow_fill(int* out, volatile int* gate) {
    while (!*gate) __builtin_amdgcn_s_sleep(8);
    out[threadIdx.x] = 100 + threadIdx.x;
}
extern "C" __global__ void twice(int* out, int* in) { out[threadIdx.x] = 2 * in[threadIdx.x]; }
"""


class Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (("data", c_void_p), ("device", ctypes.c_int32 * 2))


def _header(capsule) -> Header:
    signature = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    return Header.from_address(
        signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _NAME)
    )


class Tensor:
    """`COUNT` integers from hipMalloc, worked on in a stream that the null stream ignores."""

    def __init__(self, code: bytes, device: int = 0, step: int = 1) -> None:
        hip.call("hipSetDevice", device)
        self.device, self.step, self.module = device, step, hip.Module(code)
        self.pointer = hip.upload(np.zeros(COUNT, np.int32))
        self.stream = hip.create("hipStreamCreateWithFlags", _NON_BLOCKING)

    def launch(self, name: str, other: c_void_p) -> None:
        self.module.launch(name, 1, COUNT, self.pointer, other, stream=self.stream)

    def fill_behind_gate(self) -> np.ndarray:
        gate = hip.shared_words(1)
        self.launch("slow_fill", hip.address(gate))
        return gate

    def double_from(self, producer) -> int:
        """Consumes another library's tensor, and returns the address that it was given."""
        capsule = producer.__dlpack__(stream=self.stream.value)
        header = _header(capsule)
        assert tuple(header.device) == producer.__dlpack_device__() == (ROCM, self.device)
        self.launch("twice", c_void_p(header.data))
        hip.call("hipStreamSynchronize", self.stream)
        return header.data

    def tolist(self) -> list[int]:
        values = np.empty(COUNT, np.int32)
        hip.download(self.pointer, values)
        return values.tolist()

    def __dlpack_device__(self) -> tuple[int, int]:
        return ROCM, self.device

    def __dlpack__(self, stream=None):
        assert stream not in (1, 2), "DLPack forbids these on ROCm"
        if stream not in (None, -1):
            hip.call("hipSetDevice", self.device)
            event = hip.create("hipEventCreate")
            hip.call("hipEventRecord", event, self.stream)
            hip.call("hipStreamWaitEvent", c_void_p(stream), event, 0)
        capsule = np.empty(COUNT, np.int32)[:: self.step].__dlpack__()
        header = _header(capsule)
        header.data, header.device = self.pointer, self.__dlpack_device__()
        return capsule


def hip_domains() -> list[int]:
    """The PCI domain of each of HIP's devices, which is what tells virtual GPUs apart."""
    count, place, domains = ctypes.c_int(), ctypes.create_string_buffer(32), []
    try:
        hip.call("hipGetDeviceCount", byref(count))
    except RuntimeError as error:
        assert str(error).endswith(" 100"), error  # hipErrorNoDevice
    for index in range(count.value):
        hip.call("hipDeviceGetPCIBusId", place, len(place), index)
        domains.append(int(place.value.split(b":")[0], 16))
    return domains
