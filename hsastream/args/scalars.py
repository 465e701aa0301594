"""Converts numbers. Rounding is the only change that a value may undergo."""

import ctypes
import importlib
import math
import numbers
import struct
from decimal import Decimal
from typing import Any

import numpy as np

from hsastream.args.refusals import Mismatch, describe

FORMATS = {
    **dict(zip(["int8", "int16", "int32", "int64"], "bhiq", strict=True)),
    **dict(zip(["uint8", "uint16", "uint32", "uint64"], "BHIQ", strict=True)),
    **dict(zip(["float16", "float32", "float64", "bool"], "efd?", strict=True)),
}
_CTYPES_NUMBERS = "?bBhHiIlLqQfdgFDGP"  # by the codes that NumPy also has for them
_BFLOAT16_INFINITY, _BFLOAT16_NAN = 0x7F80, 0x7FC0


def needs_ml_dtypes(dtype: str) -> bool:
    return dtype.startswith(("bfloat16", "float8_"))


def from_ml_dtypes(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "ml_dtypes"


def from_ctypes(value: Any) -> Any:
    """The NumPy scalar of a ctypes number's type and present value. Anything else is unchanged."""
    if not isinstance(value, ctypes._SimpleCData):  # noqa: SLF001 (their documented base)
        return value
    code = getattr(value, "_type_", "")
    if code == "c":
        return np.frombuffer(value.value, np.int8)[0]
    if code not in _CTYPES_NUMBERS:
        return value
    return np.dtype(code).type(0 if value.value is None else value.value)


def as_number(value: Any) -> int | float | complex | None:
    """None if it is no number. Raises `OverflowError` if it is too large for a Python float."""
    value = from_ctypes(value)
    if isinstance(value, np.timedelta64):  # NumPy counts it as an integer
        return None
    if isinstance(value, np.generic) and from_ml_dtypes(type(value)):
        value = value.item()
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    if not isinstance(value, numbers.Complex | Decimal):
        return None
    if not isinstance(value, numbers.Real | Decimal):
        return complex(_as_float(value.real), _as_float(value.imag))
    return _as_float(value)


def _as_float(value: Any) -> float:
    if isinstance(value, Decimal) and value.is_nan():
        return math.nan
    if math.isinf(number := float(value)) and number != value:
        raise OverflowError
    return number


def convert(number: int | float | complex, dtype: np.dtype[Any]) -> np.generic:
    """As a scalar of any numeric dtype. Raises `OverflowError` if that cannot hold it."""
    if dtype.kind == "c":
        part = np.finfo(dtype).dtype
        parts = [convert(number.real, part), convert(number.imag, part)]
        pair: np.generic = np.array(parts, part).view(dtype)[0]
        return pair
    if number.imag:
        raise OverflowError
    real, foreign = number.real, from_ml_dtypes(dtype.type)
    whole = not dtype.name.startswith(("float", "bfloat"))
    if whole and not math.isfinite(real):
        raise OverflowError
    with np.errstate(all="ignore"):
        scalar: np.generic = dtype.type(int(real) if whole else float(real) if foreign else real)
    result: Any = scalar.item()
    if whole or math.isinf(real):
        fits = result == real
    elif math.isnan(real):
        fits = math.isnan(result)
    else:
        fits = math.isfinite(result) and not (foreign and _saturates(real, dtype))
    if not fits:
        raise OverflowError
    return scalar


def _saturates(real: float, dtype: np.dtype[Any]) -> bool:
    """A type with neither infinity nor NaN turns anything too large into its largest value."""
    limits = importlib.import_module("ml_dtypes").finfo(dtype)
    largest = float(limits.max)
    return abs(real) > largest + math.ldexp(float(limits.eps), math.frexp(largest)[1] - 2)


def _bfloat16(real: float) -> bytes:
    """Done here, so that it needs no ml_dtypes."""
    (bits,) = struct.unpack("<I", struct.pack("<f", real))
    if math.isnan(real):
        return struct.pack("<H", _BFLOAT16_NAN)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if nearest_even & 0x7FFF == _BFLOAT16_INFINITY and math.isfinite(real):
        raise OverflowError
    return struct.pack("<H", nearest_even)


def _pack(number: Any, dtype: str) -> bytes:
    if dtype == "bool" and number not in (0, 1):
        raise OverflowError
    if dtype in FORMATS:
        return struct.pack("<" + FORMATS[dtype], number)
    if dtype == "bfloat16":
        return _bfloat16(number)
    if dtype.startswith("complex"):
        return struct.pack("<2f" if dtype == "complex64" else "<2d", number.real, number.imag)
    try:
        kind = getattr(importlib.import_module("ml_dtypes"), dtype)
    except ImportError:
        raise Mismatch(f"a {dtype} value needs `pip install ml_dtypes`") from None
    return convert(number, np.dtype(kind)).tobytes()


def pack(value: Any, dtype: str) -> bytes:
    """The bytes of a number as an argument of this type, or `Mismatch`."""
    wanted: Any
    if dtype.startswith("complex"):
        wanted, noun = (int, float, complex), "a number"
    elif "float" in dtype:
        wanted, noun = (int, float), "a real number"
    else:
        wanted, noun = int, "an integer"
    try:
        number = value if type(value) is float or type(value) is int else as_number(value)
        if not isinstance(number, wanted):
            raise Mismatch(f"expected {noun} ({dtype}), but got {describe(value)}")
        return _pack(number, dtype)
    except (struct.error, OverflowError):
        limits = f" ({np.iinfo(dtype).min} to {np.iinfo(dtype).max})" if "int" in dtype else ""
        raise Mismatch(f"{describe(value)} is out of range for {dtype}{limits}") from None
