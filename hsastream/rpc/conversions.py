"""One printf conversion, spelled as glibc spells it."""

import math
from typing import NamedTuple

MOST_WIDTH = 1 << 16  # a wider field or precision is cut to this

_BITS = {"hh": 8, "h": 16, "": 32, "hl": 32}  # other lengths have 64
_MANTISSA_DIGITS = 13


class Conversion(NamedTuple):
    text: bytes  # as written
    flags: str
    width: int | None  # None for `*`
    precision: int | None  # negative if there is none
    lanes: int  # of an OpenCL vector, else 0
    length: str
    kind: str

    @property
    def bits(self) -> int:
        return 64 if self.kind == "p" else 32 if self.kind == "c" else _BITS.get(self.length, 64)

    @property
    def is_real(self) -> bool:
        return self.kind in "aAeEfFgG"


def _pad(sign: str, body: str, flags: str, width: int, *, zeros: bool) -> bytes:
    if "-" in flags:
        text = (sign + body).ljust(width)
    elif zeros and "0" in flags:
        text = sign + body.rjust(width - len(sign), "0")
    else:
        text = (sign + body).rjust(width)
    return text.encode("latin-1")


def _sign(negative: bool, flags: str) -> str:
    return "-" if negative else "+" if "+" in flags else " " if " " in flags else ""


def signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def integer(conversion: Conversion, value: int, flags: str, width: int, precision: int) -> bytes:
    kind, prefix = conversion.kind, ""
    value %= 1 << conversion.bits
    if kind == "c" or (kind == "p" and not value):
        return _pad("", chr(value & 255) if kind == "c" else "(nil)", flags, width, zeros=False)
    if kind in "di":
        value = signed(value, conversion.bits)
        prefix = _sign(value < 0, flags)
    elif kind == "p":
        prefix, kind = _sign(False, flags) + "0x", "x"
    elif kind in "xX" and "#" in flags and value:
        prefix = "0" + kind
    digits = format(abs(value), kind if kind in "oxX" else "d") if value or precision else ""
    digits = digits.rjust(precision, "0")
    if kind == "o" and "#" in flags and not digits.startswith("0"):
        digits = "0" + digits
    return _pad(prefix, digits, flags, width, zeros=precision < 0)


def _hexadecimal(value: float, precision: int, point: bool) -> str:
    mantissa, _, exponent = value.hex()[2:].partition("p")
    digits = mantissa.replace(".", "").ljust(1 + _MANTISSA_DIGITS, "0")
    if precision < 0:
        digits = digits[0] + digits[1:].rstrip("0")
    elif precision < _MANTISSA_DIGITS:
        unit = 16 ** (_MANTISSA_DIGITS - precision)
        kept, dropped = divmod(int(digits, 16), unit)
        digits = f"{kept + (2 * dropped + kept % 2 > unit):0{precision + 1}x}"  # half to even
    fraction = digits[1:].ljust(precision, "0")
    return f"{digits[0]}{'.' if fraction or point else ''}{fraction}p{exponent}"


def real(conversion: Conversion, value: float, flags: str, width: int, precision: int) -> bytes:
    kind, sign = conversion.kind.lower(), _sign(math.copysign(1, value) < 0, flags)
    value = abs(value)
    if not math.isfinite(value):
        body = str(value)
    elif kind == "a":
        sign, body = sign + "0x", _hexadecimal(value, precision, "#" in flags)
    else:
        body = f"%{'#' * ('#' in flags)}.{6 if precision < 0 else precision}{kind}" % value
    text = _pad(sign, body, flags, width, zeros=math.isfinite(value))
    return text.upper() if conversion.kind.isupper() else text


def string(value: bytes, flags: str, width: int, precision: int) -> bytes:
    value = value if precision < 0 else value[:precision]
    return value.ljust(width) if "-" in flags else value.rjust(width)
