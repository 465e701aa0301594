"""Finds the device that a direct call's arguments are on."""

import sys
from typing import Any

import numpy as np

from hsastream.abi import dlpack
from hsastream.args.structs import leaves
from hsastream.errors import ArgumentError
from hsastream.interop.libraries import Place, device_of
from hsastream.interop.tensors import Strided, is_tensor
from hsastream.native._launch import Span, unwrap

HOST: Place = (dlpack.CPU, 0)


def _describe(place: Place) -> str:
    return "the host" if place == HOST else f"GPU {place[1]}"


def _place_of(value: Any, kernel: str) -> Place | None:
    if type(value) is Strided:
        value = unwrap(value)
    if isinstance(value, np.ndarray):
        return HOST
    if type(unwrap(value)) is Span:
        raise ArgumentError(
            f"{kernel}: a direct call takes tensors and NumPy arrays, but got an hs.Buffer: "
            "launch on a stream, or lend it to a library, as with torch.from_dlpack(buffer)"
        )
    if not is_tensor(value):
        return None
    try:
        kind, number = device_of(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{kernel}: a tensor cannot be shared: {error}") from None
    return HOST if kind in dlpack.HOST_KINDS else (kind, number)


def place_of(args: tuple[Any, ...], kernel: str) -> Place:
    """With no tensor among them, it is the host."""
    found = None
    for index, argument in enumerate(args):
        if type(argument) is int or type(argument) is float:
            continue
        nested = isinstance(argument, tuple | list)
        for value in leaves(argument) if nested else (argument,):
            if nested and isinstance(value, np.ndarray):
                continue  # it may be the values of a field, whatever the device
            place = _place_of(value, kernel)
            if found is None:
                found = place
            elif place is not None and place != found:
                raise ArgumentError(
                    f"{kernel}: expected tensors on one device, but parameter {index + 1} is on "
                    f"{_describe(place)}, and an earlier one is on {_describe(found)}"
                )
    return found or HOST


def current_gpu() -> Place:
    """PyTorch's, or the host if that has none."""
    torch = sys.modules.get("torch")
    return torch_place(torch.cuda.current_device() if torch and torch.cuda.is_available() else None)


def torch_place(index: int | None) -> Place:
    """Of a device of PyTorch's. Only its GPUs have an index."""
    if index is None:
        return HOST
    return dlpack.ROCM if sys.modules["torch"].version.hip else dlpack.CUDA, index
