"""DLPack capsules. NumPy makes and frees the ones that we hand out, so no C of ours is needed."""

import ctypes
import importlib
import math
import struct
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsastream.errors import ArgumentError

CPU, CUDA, ROCM = 1, 2, 10
VERSION = (1, 0)

HOST_KINDS = (CPU, 3, 11)  # the last two are memory that CUDA or ROCm has pinned
NO_ORDERING = -1  # the stream of a consumer that will see to it

_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex", 6: "bool"}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# By code: the types that NumPy knows only through ml_dtypes.
_ML_DTYPES = {4: "bfloat16"} | {code: f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)}
_ML_CODES = {name: code for code, name in _ML_DTYPES.items()}
_READ_ONLY = 1
_PACKED = struct.Struct("<QiiiBBHQ")  # a tensor up to its shape, and then its flags


def default_stream(device: tuple[int, int]) -> int:
    """DLPack's number for it, which the driver also takes as its handle."""
    return int(device[0] == CUDA)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_SIGNATURE = (ctypes.py_object, ctypes.c_char_p)
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, *_SIGNATURE)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_SIGNATURE)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Tensor:
    address: int
    device: tuple[int, int]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in items
    dtype: np.dtype[Any]
    read_only: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _dense(self.shape), strict=True)
        return not all(self.shape) or all(n == 1 or stride == dense for n, stride, dense in axes)

    def contiguous(self) -> "Tensor":
        """Itself, or `ArgumentError`."""
        if not self.is_contiguous:
            raise ArgumentError(
                f"expected a C-contiguous tensor, but the shape {self.shape} is strided by "
                f"{self.strides}: pass tensor.contiguous() or ascontiguousarray(array); or "
                "hs.strided(tensor), to a kernel that takes strides"
            )
        return self

    def extent(self) -> "Tensor":
        """All from its first item to its last, as one axis."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        if all(self.shape) and min(reaches, default=0) < 0:
            raise ArgumentError(f"a tensor's strides cannot be negative, but are {self.strides}")
        return replace(self, shape=(1 + sum(reaches) if all(self.shape) else 0,), strides=(1,))


def _dense(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _open(capsule: object) -> tuple[_Tensor, int]:
    if _is_valid(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    if _is_valid(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        if managed.version[0] == VERSION[0]:
            return managed.tensor, managed.flags
    raise ArgumentError(f"expected an unused DLPack 1 capsule, but got {capsule!r}")


def needs_import(capsule: object) -> bool:
    """Whether reading it would import the package that teaches NumPy its dtype."""
    return _open(capsule)[0].code in _ML_DTYPES and "ml_dtypes" not in sys.modules


def _dtype(code: int, bits: int, lanes: int) -> np.dtype[Any]:
    name = _ML_DTYPES.get(code) or f"{_KINDS.get(code, f'code {code}, bits ')}{bits}"
    try:
        if code in _ML_DTYPES:
            importlib.import_module("ml_dtypes")  # it teaches NumPy the name
        if lanes == 1 and (dtype := np.dtype(name.replace("bool8", "bool"))).itemsize * 8 == bits:
            return dtype
    except ImportError:
        raise ArgumentError(f"a {name} tensor needs `pip install ml_dtypes`") from None
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ArgumentError(f"NumPy has no dtype for {lanes} x {name}: view it as integers")


def read(capsule: object) -> Tensor:
    """Leaves the capsule unused, so that dropping it lets the producer free the memory."""
    tensor, flags = _open(capsule)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if shape and tensor.strides else _dense(shape)
    device, dtype = (
        (tensor.device_type, tensor.device_id),
        _dtype(tensor.code, tensor.bits, tensor.lanes),
    )
    address = tensor.data + tensor.byte_offset
    return Tensor(address, device, shape, strides, dtype, bool(flags & _READ_ONLY))


def unpack(packed: bytes) -> Tensor:
    """From what `native/launch/exchange.c` got through a type's exchange table."""
    address, kind, number, axes, code, bits, lanes, flags = _PACKED.unpack_from(packed)
    sizes = tuple(memoryview(packed)[_PACKED.size :].cast("q"))
    shape, dtype = sizes[:axes], _dtype(code, bits, lanes)
    strides = sizes[axes:] or _dense(shape)
    return Tensor(address, (kind, number), shape, strides, dtype, bool(flags & _READ_ONLY))


def write(view: NDArray[Any], device: tuple[int, int], max_version: tuple[int, int] | None) -> Any:
    """A capsule for the memory that `view` points at, which NumPy does not read."""
    code = _ML_CODES.get(view.dtype.name)
    capsule = (view.view(f"u{view.itemsize}") if code else view).__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device
    if code:
        tensor.code = code
    return capsule
