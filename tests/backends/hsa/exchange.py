"""A HIP tensor whose type has DLPack's exchange table, and so shows its current stream."""

import ctypes
from ctypes import POINTER, PYFUNCTYPE, c_int, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import ClassVar

from tests.backends.hsa.hip_tensor import COUNT, ROCM, Tensor

_NAME = b"dlpack_exchange_api"
_INT32 = 0 | 32 << 8 | 1 << 16  # the kind, the bits and the lanes


class _Managed(ctypes.Structure):
    """A DLManagedTensorVersioned."""

    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


@PYFUNCTYPE(c_int, ctypes.py_object, POINTER(c_void_p))
def _export(tensor, managed):
    managed[0] = ctypes.addressof(tensor.managed)
    return 0


@PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))
def _current_stream(kind, number, stream):
    stream[0] = ExchangeTensor.current[kind, number].value
    return 0


class _Table(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("older", c_void_p),
        ("allocate", c_void_p),
        ("export", type(_export)),
        ("adopt", c_void_p),
        ("show", c_void_p),
        ("current_stream", type(_current_stream)),
    )


_TABLE = _Table(version=(1, 2), export=_export, current_stream=_current_stream)
_new_capsule = PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class ExchangeTensor(Tensor):
    """The stream of the newest one is current."""

    __dlpack_c_exchange_api__ = _new_capsule(ctypes.addressof(_TABLE), _NAME, None)
    current: ClassVar[dict[tuple[int, int], c_void_p]] = {}

    def __init__(self, code: bytes, device: int = 0) -> None:
        super().__init__(code, device)
        self.current[ROCM, self.device] = self.stream
        self.managed = _Managed(
            version=(1, 2),
            data=self.pointer,
            device=(ROCM, self.device),
            ndim=1,
            dtype=_INT32,
            shape=(c_int64 * 1)(COUNT),
            strides=(c_int64 * 1)(1),
        )

    def __dlpack__(self, stream=None):
        assert stream == -1, "only the table may tell of the stream"
        return super().__dlpack__(stream)
