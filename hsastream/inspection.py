"""Describes an AMD binary, with no device."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hsastream.abi import containers
from hsastream.abi.info import KernelInfo
from hsastream.errors import LoadError


@dataclass(frozen=True, kw_only=True)
class CodeObjectInfo:
    """The code for one target, of one translation unit."""

    target: str  # such as "amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-"
    version: int  # of the code object format, 3 to 6
    kernels: Mapping[str, KernelInfo]  # by the name in the metadata


def inspect(binary: str | os.PathLike[str] | bytes, /) -> list[CodeObjectInfo]:
    """The code objects of a `.hsaco`, an offload bundle, or a HIP library or program.

    Takes a path or bytes. Raises `LoadError` if it, or any code object in it, cannot be read.
    """
    return [
        CodeObjectInfo(target=code.target.full_id, version=code.version, kernels=code.kernels)
        for code in containers.code_objects(_contents(binary))
    ]


def _contents(binary: object) -> bytes:
    if isinstance(binary, bytes | bytearray | memoryview):
        return bytes(binary)
    if not isinstance(binary, str | os.PathLike):
        raise LoadError(f"inspect takes a path or bytes, not {type(binary).__name__}")
    try:
        return Path(binary).read_bytes()
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read the binary: {error}") from None
