"""Describes an AMD binary, with no device."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import final

from hsastream.abi.info import KernelInfo
from hsastream.errors import LoadError


@final
@dataclass(frozen=True, kw_only=True)
class CodeObjectInfo:
    """The code for one target, of one translation unit, as `inspect` describes it.

    Attributes:
      target: Such as ``"amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-"``.
      version: Of the code object format, from 3 to 6.
      kernels: Each kernel's `KernelInfo`, by the name in the metadata.
    """

    target: str
    version: int
    kernels: Mapping[str, KernelInfo]


def inspect(binary: str | os.PathLike[str] | bytes, /) -> list[CodeObjectInfo]:
    """A `CodeObjectInfo` for each code object in an AMD binary. It needs no device.

    Args:
      binary: The path or bytes of a ``.hsaco``, an offload bundle, or a HIP library or program.

    Raises:
      LoadError: if it, or any code object in it, cannot be read.
    """
    from hsastream.amdgpu import containers  # with the ELF reader and the decompressor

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
