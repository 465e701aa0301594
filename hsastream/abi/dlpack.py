"""DLPack capsules. NumPy makes and frees the ones that we hand out, so no C of ours is needed."""

import ctypes
import importlib
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsastream.errors import ArgumentError

CPU, CUDA, ROCM = 1, 2, 10
VERSION = (1, 0)

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_BFLOAT = 4
_READ_ONLY = 1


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
    dtype: np.dtype[Any]
    read_only: bool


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
    return _open(capsule)[0].code == _BFLOAT and "ml_dtypes" not in sys.modules


def _dtype(tensor: _Tensor) -> np.dtype[Any]:
    name = f"{_KINDS.get(tensor.code, f'code {tensor.code}, bits ')}{tensor.bits}"
    try:
        if tensor.code == _BFLOAT:
            importlib.import_module("ml_dtypes")  # it teaches NumPy the name
        if tensor.lanes == 1:
            return np.dtype(name.replace("bool8", "bool"))
    except ImportError:
        raise ArgumentError("a bfloat16 tensor needs `pip install ml_dtypes`") from None
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ArgumentError(f"NumPy has no dtype for {tensor.lanes} x {name}: view it as integers")


def read(capsule: object) -> Tensor:
    """Leaves the capsule unused, so that dropping it lets the producer free the memory."""
    tensor, flags = _open(capsule)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    if tensor.ndim and tensor.strides and all(shape):
        strides = tensor.strides[: tensor.ndim]
        if any(n > 1 and strides[i] != math.prod(shape[i + 1 :]) for i, n in enumerate(shape)):
            raise ArgumentError(
                f"expected a C-contiguous tensor, but the shape {shape} is strided by "
                f"{tuple(strides)}: pass tensor.contiguous(), or ascontiguousarray(array)"
            )
    device = (tensor.device_type, tensor.device_id)
    address = tensor.data + tensor.byte_offset
    return Tensor(address, device, shape, _dtype(tensor), bool(flags & _READ_ONLY))


def write(view: NDArray[Any], device: tuple[int, int], max_version: tuple[int, int] | None) -> Any:
    """A capsule for the memory that `view` points at, which NumPy does not read."""
    bfloat = view.dtype.name == "bfloat16"
    capsule = (view.view(np.uint16) if bfloat else view).__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device
    if bfloat:
        tensor.code = _BFLOAT
    return capsule
