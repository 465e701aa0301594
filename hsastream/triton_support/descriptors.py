"""The parameters that Triton makes of a `TensorDescriptor` from the host."""

import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hsastream.abi.tiling import DESCRIPTOR_BYTES, SWIZZLES
from hsastream.args.tensor_maps import tensor_map
from hsastream.compiler.ctype import CType, parse_type
from hsastream.errors import ArgumentError, LoadError

_ROUNDING = "round_f32_to_tf32"  # which older releases lack


@dataclass(frozen=True)
class Lowering:
    """A tensor map where the GPU has TMA, or else a pointer. Its shape and strides follow."""

    dtype: str
    rank: int
    tma: Mapping[str, Any] | None

    @classmethod
    def of(cls, spelling: str, tma: Mapping[str, Any] | None) -> "Lowering":
        found = re.match(r"tensordesc<(\w+)\[([^]]*)]", spelling)
        if not found or (tma and tma.get("fp4_padded")):
            raise LoadError(f"{spelling} needs an im2col or a padded tensor map, which we lack")
        return cls(found[1], found[2].count(",") + 1, tma)

    def types(self) -> list[CType]:
        last = [parse_type("i32")] * self.rank + [parse_type("i64")] * self.rank
        if self.tma:
            return [CType("CUtensorMap", size=DESCRIPTOR_BYTES), *last]
        kind = importlib.import_module("triton.tools.tensor_descriptor").TensorDescriptor
        flags = ["u1"] * (1 + hasattr(kind, _ROUNDING))
        return [*map(parse_type, [f"*{self.dtype}", *["i64"] * 2 * self.rank, *flags]), *last]

    def arguments(self, descriptor: Any, memory: Any, written: bool) -> list[Any]:
        """`memory` stands for its base."""
        layout = [*descriptor.shape, *descriptor.strides]
        rounding = [getattr(descriptor, _ROUNDING)] if hasattr(descriptor, _ROUNDING) else []
        if not self.tma:
            return [memory, *layout, descriptor.padding == "nan", *rounding, *layout]
        if any(rounding):
            raise ArgumentError(f"a tensor map cannot {_ROUNDING}: round in the kernel")
        mapped = tensor_map(
            memory,
            self.tma["block_size"],
            shape=descriptor.shape,
            strides=descriptor.strides,
            swizzle=SWIZZLES[self.tma["swizzle"]],
            fill=descriptor.padding,
            read_only=not written,
        )
        return [mapped, *layout]
