"""The one formatter behind every protocol. It never raises, and follows no pointer.

A conversion that it does not know, or that has no argument left, is printed as written.
"""

import functools
import math
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from hsastream.rpc import conversions
from hsastream.rpc.conversions import MOST_WIDTH, Conversion

_CONVERSION = re.compile(
    rb"%([-+ #0']*+)(\*|\d*+)(?:\.(\*|\d*+))?(?:v(2|3|4|8|16))?(hh|hl|ll|[hljztLq]?)"
    rb"([%aAcdeEfFgGinopsuxX])"
)
_REALS = {2: "<e", 4: "<f", 8: "<d"}
_WORD_CODES = {8: "b7x", 16: "h6x", 32: "i4x", 64: "q"}
_LONGEST_CACHED = 1024


class Format(NamedTuple):
    parts: tuple[bytes | Conversion, ...]
    # Where Python's own `%` agrees with C: its template, and how to unpack its `Words`: the
    # runs of numbers, with a string between each and the next.
    template: bytes
    runs: tuple[struct.Struct, ...]

    @property
    def conversions(self) -> list[Conversion]:
        """Those that take an argument, after one int for each `*`."""
        return [part for part in self.parts if isinstance(part, Conversion)]


def _count(text: bytes | None) -> int | None:
    if text is None or text == b"*":
        return -1 if text is None else None
    return min(int(text.lstrip(b"0")[:9] or 0), MOST_WIDTH)


def _word_code(conversion: Conversion) -> str | None:
    kind, precision = conversion.kind, conversion.precision
    if conversion.lanes or conversion.width is None or precision is None:
        return None
    if kind in "sc" and set(conversion.flags) <= {"-"}:
        return "|" if kind == "s" else None if conversion.width else "B7x"
    if kind in "efg" and "'" not in conversion.flags:
        return "d"
    if kind in "diuxX" and precision < 0 and set(conversion.flags) <= {"-", "0"}:
        code = _WORD_CODES[conversion.bits]
        return code if kind in "di" else code[0].upper() + code[1:]
    return None


def _parse(text: bytes) -> Format:
    parts: list[bytes | Conversion] = []
    template, codes, end = [], [], 0
    for found in _CONVERSION.finditer(text):
        flags, width, precision, lanes, length, kind = found.groups()
        parts.append(literal := text[end : found.start()] + b"%" * (kind == b"%"))
        template.append(literal.replace(b"%", b"%%"))
        end = found.end()
        if kind != b"%":
            counts = _count(width), _count(precision), int(lanes or 0)
            part = Conversion(found[0], flags.decode(), *counts, length.decode(), kind.decode())
            digits = f".{part.precision}" if precision is not None else ""
            template.append(f"%{part.flags}{part.width or ''}{digits}{part.kind}".encode())
            parts.append(part)
            codes.append(_word_code(part))
    parts.append(text[end:])
    template.append(text[end:].replace(b"%", b"%%"))
    layout = [] if None in codes else "".join(map(str, codes)).split("|")
    runs = tuple(struct.Struct("<" + run) for run in layout)
    return Format(tuple(parts), b"".join(template), runs)


_parse_cached = functools.lru_cache(maxsize=512)(_parse)


def parse(text: bytes) -> Format:
    return _parse_cached(text) if len(text) <= _LONGEST_CACHED else _parse(text)


class Arguments(Protocol):
    """Each method takes the next argument, or returns None when there is none."""

    def number(self, size: int = 8) -> bytes | None:
        """Little-endian bytes. `size` is what a vector needs, where the wire does not say."""

    def string(self) -> bytes | None: ...


def _inline_string(data: bytes, start: int) -> tuple[bytes, int]:
    """The string, and where the next argument starts."""
    end = data.find(0, start)
    end = len(data) if end < 0 else end
    # With a format that is not a constant, HIP sends the string's address in its place.
    if end - start <= 6 and data[start + 5 : start + 8] == b"\x7f\0\0":
        address = int.from_bytes(data[start : start + 8], "little")
        return b"(string at %#x)" % address, start + 8
    return data[start:end], start + (end - start + 8 & ~7)


class Words:
    """Arguments in 64-bit words, with each string inline, NUL-terminated and padded to a word."""

    def __init__(self, data: bytes, start: int = 0) -> None:
        self._data, self._at = data, start

    def number(self, size: int = 8) -> bytes | None:
        start, self._at = self._at, self._at + (size + 7 & ~7)
        return self._data[start : start + size] if start + size <= len(self._data) else None

    def string(self) -> bytes | None:
        if self._at >= len(self._data):
            return None
        text, self._at = _inline_string(self._data, self._at)
        return text


class Sized:
    """Arguments that the protocol has already told apart."""

    def __init__(self, values: Iterable[bytes]) -> None:
        self._values = iter(values)

    def number(self, size: int = 8) -> bytes | None:
        return next(self._values, None)

    def string(self) -> bytes | None:
        value = next(self._values, None)
        return None if value is None else value.partition(b"\0")[0]


def _number(conversion: Conversion, data: bytes, flags: str, width: int, precision: int) -> bytes:
    if not conversion.is_real:
        value = int.from_bytes(data[:8], "little", signed=conversion.kind in "di")
        return conversions.integer(conversion, value, flags, width, precision)
    if len(data) not in _REALS:
        return conversion.text
    (number,) = struct.unpack(_REALS[len(data)], data)
    return conversions.real(conversion, number, flags, width, precision)


def _star(arguments: Arguments) -> int | None:
    data = arguments.number()
    return None if data is None else int.from_bytes(data[:4], "little", signed=True)


def _convert(conversion: Conversion, arguments: Arguments) -> bytes | None:
    flags = conversion.flags
    width = _star(arguments) if conversion.width is None else conversion.width
    precision = _star(arguments) if conversion.precision is None else conversion.precision
    if width is None or precision is None:
        return None
    if width < 0:
        flags, width = flags + "-", -width
    style = flags, min(width, MOST_WIDTH), min(precision, MOST_WIDTH)
    if conversion.kind == "s":
        text = arguments.string()
        return None if text is None else conversions.string(text, *style)
    slots = 4 if conversion.lanes == 3 else conversion.lanes
    data = arguments.number(slots * conversion.bits // 8 or 8)
    if data is None or conversion.kind == "n":
        return None if data is None else b""
    if not slots:
        return _number(conversion, data, *style)
    size = len(data) // slots
    lanes = (data[lane * size : (lane + 1) * size] for lane in range(conversion.lanes))
    return b",".join(_number(conversion, lane, *style) for lane in lanes)


def render(text: bytes, arguments: Arguments) -> bytes:
    output = []
    for part in parse(text).parts:
        converted = part if isinstance(part, bytes) else _convert(part, arguments)
        output.append(converted if converted is not None else part.text)  # type: ignore[union-attr]
    return b"".join(output)


def render_words(text: bytes, data: bytes, start: int = 0) -> bytes:
    """`render` with `Words`, but quick for the usual conversions."""
    _, template, runs = parse(text)
    values: tuple[object, ...] = ()
    at = start
    for run in runs:
        if at + run.size > len(data) or not math.isfinite(
            sum(numbers := run.unpack_from(data, at))
        ):
            break
        values, at = values + numbers, at + run.size
        if run is runs[-1]:
            return template % values
        if at == len(data):
            break
        string, at = _inline_string(data, at)
        values += (string,)
    return render(text, Words(data, start))


def render_message(data: bytes, start: int = 0) -> bytes:
    """A format, NUL-terminated and padded to a word, and then its arguments as `Words`."""
    end = data.find(0, start)
    if end < 0:
        return render_words(data[start:], b"")
    return render_words(data[start:end], data, start + (end - start + 8 & ~7))
