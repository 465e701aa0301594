"""What a descriptor of NVIDIA's tensor memory accelerator (TMA) says, but for its address."""

from typing import NamedTuple

from hsastream.errors import ArgumentError

DESCRIPTOR_BYTES = 128
ONLY_ON_NVIDIA = "a tensor map is for TMA, which only NVIDIA's GPUs have, from sm_90 on"
SWIZZLES = (0, 32, 64, 128)  # in bytes
# CUtensorMapDataType. Any other type is moved as an unsigned integer of its size.
_FLOATS = {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_SIGNED = {"int32": 3, "int64": 5}
_BY_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_MOST_AXES, _MOST_BOX, _ALIGNMENT = 5, 256, 16


class Tiling(NamedTuple):
    """The axes are in NumPy's order, so the last one is contiguous."""

    dtype: str
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in items
    box: tuple[int, ...]
    swizzle: int
    fills_nan: bool

    @property
    def data_type(self) -> int:
        return {**_FLOATS, **_SIGNED}.get(self.dtype, _BY_SIZE[self.item_size])

    def check(self, address: int, nbytes: int) -> None:
        """The driver would only say that some value is invalid, and knows no buffer's size."""
        shape, strides, box, size = self.shape, self.strides, self.box, self.item_size
        if not 1 <= len(shape) <= _MOST_AXES or not len(shape) == len(strides) == len(box):
            raise _refusal(f"1 to 5 axes alike, not shape {shape}, strides {strides} and box {box}")
        if size not in _BY_SIZE:
            raise _refusal(f"items of 1, 2, 4 or 8 bytes, not {self.dtype}")
        if min(shape) < 1 or max(shape) > 2**32:
            raise _refusal(f"from 1 to 2**32 items on each axis, not {shape}")
        if min(box) < 1 or max(box) > _MOST_BOX:
            raise _refusal(f"a box of 1 to {_MOST_BOX} items on each axis, not {box}")
        if (row := box[-1] * size) % _ALIGNMENT or row > (self.swizzle or row):
            raise _refusal(f"a box whose rows are a multiple of 16 bytes, up to any swizzle: {row}")
        if strides[-1] != 1 or any(each < 0 or each * size % _ALIGNMENT for each in strides[:-1]):
            raise _refusal(f"contiguous rows that are a multiple of 16 bytes apart, not {strides}")
        if address % _ALIGNMENT:
            raise _refusal("a buffer that starts at a multiple of 16 bytes")
        if self.fills_nan and self.dtype not in _FLOATS:
            raise _refusal(f"floating-point items to fill with NaN, not {self.dtype}")
        last = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
        if (last + 1) * size > nbytes:
            raise _refusal(f"{(last + 1) * size} bytes for its shape, but the buffer has {nbytes}")


def _refusal(what: str) -> ArgumentError:
    return ArgumentError(f"a tensor map needs {what}")
