"""Buffered printf, from OpenCL and from HIP's -mprintf-kind=buffered.

A launch has a buffer to itself, which the host reads once the kernel has ended or trapped. Waves
claim space by raising the count at its start, and drop a record that does not fit without a mark.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from itertools import combinations, islice
from typing import NamedTuple

from hsastream.backends.hsa.protocols import wire
from hsastream.rpc import printf
from hsastream.rpc.requests import Abort, Print

BUFFER_BYTES = 2 << 20

_HEAD = struct.Struct("<II")  # bytes used, capacity
_OPENCL = re.compile(rb"([1-9]\d{0,8}):\d+:((?:\d{1,9}:)*)(.*)", re.DOTALL)
_HIP = re.compile(rb"0:0:([0-9a-f]{1,16}),(.*)", re.DOTALL)
_ESCAPE = re.compile(rb"\\(72|[abfnrv])")
_ESCAPED = {
    b"72": b":",
    b"a": b"\a",
    b"b": b"\b",
    b"f": b"\f",
    b"n": b"\n",
    b"r": b"\r",
    b"v": b"\v",
}
# The buffer is filled with this, so that a word that no wave wrote differs from a zero.
_UNWRITTEN = b"\xf7\xe1\xc3\xa5"
_MOST_GUESSES = 64
_STDERR, _HASHED = 1, 2
_HASHED_HEAD = 12
# HIP copies strings and formats of any length into a record. We allow for a record this long.
_LONG_RECORD = 256 << 10


class _Record(NamedTuple):
    size: int
    text: bytes
    stderr: bool


class _Layout:
    """The arguments of one OpenCL printf.

    LLVM 19 lists room for every string's NUL, but leaves that word out when the string fills its
    last one. Later arguments move up, and the record ends in an unwritten word for each of those.
    """

    def __init__(self, text: bytes, sizes: list[int]) -> None:
        self.text, self._sizes, self.size = text, sizes, sum(sizes)
        kinds = "".join(
            "*" * (part.width, part.precision).count(None) + part.kind
            for part in printf.parse(text).conversions
        )
        self._strings = [i for i, size in enumerate(sizes) if kinds[i : i + 1] == "s" and size > 4]

    def split(self, body: bytes) -> list[bytes]:
        for missing in range(len(self._strings), 0, -1):
            if body.endswith(_UNWRITTEN * missing):
                choices = islice(combinations(self._strings, missing), _MOST_GUESSES)
                guesses = [(self._cut(body, short), short) for short in choices]
                if sound := [values for values, short in guesses if self._fits(values, short)]:
                    return min(sound, key=self._control_characters)
        return self._cut(body, ())

    def _cut(self, body: bytes, short: tuple[int, ...]) -> list[bytes]:
        values, end = [], 0
        for index, size in enumerate(self._sizes):
            start, end = end, end + size - 4 * (index in short)
            values.append(body[start:end])
        return values

    def _fits(self, values: list[bytes], short: tuple[int, ...]) -> bool:
        for index in self._strings:
            text = values[index].rstrip(b"\0")
            padding = len(values[index]) - len(text)
            if 0 in text or padding not in ((0,) if index in short else (1, 2, 3)):
                return False
        return True

    def _control_characters(self, values: list[bytes]) -> int:
        return sum(0 < byte < 32 for index in self._strings for byte in values[index])


class Formats:
    """A code object's `amdhsa.printf` list. An entry that makes no sense is left out."""

    def __init__(self, entries: Iterable[bytes]) -> None:
        self._numbered: dict[int, _Layout] = {}
        self._hashed: dict[int, bytes] = {}
        for entry in entries:
            if found := _HIP.match(entry):
                self._hashed[int(found[1], 16)] = found[2]
            elif found := _OPENCL.match(entry):
                text = _ESCAPE.sub(lambda escape: _ESCAPED[escape[1]], found[3])
                sizes = list(map(int, found[2].split(b":")[:-1]))
                self._numbered[int(found[1])] = _Layout(text, sizes)
        lengths = (4 + layout.size for layout in self._numbered.values())
        self.longest_record = max(lengths, default=_LONG_RECORD)

    def record(self, data: bytes, at: int) -> _Record | None:
        """None if it is damaged."""
        word = int.from_bytes(data[at : at + 4], "little")
        return self._opencl(word, data, at) if self._numbered else self._hip(word, data, at)

    def _opencl(self, number: int, data: bytes, at: int) -> _Record | None:
        layout = self._numbered.get(number)
        if layout is None or at + 4 + layout.size > len(data):
            return None
        values = layout.split(data[at + 4 : at + 4 + layout.size])
        return _Record(4 + layout.size, printf.render(layout.text, printf.Sized(values)), False)

    def _hip(self, control: int, data: bytes, at: int) -> _Record | None:
        size = control >> 2
        if size < _HASHED_HEAD or size % 4 or at + size > len(data):
            return None
        body = data[at + 4 : at + size]
        if not control & _HASHED:
            return _Record(size, printf.render_message(body), bool(control & _STDERR))
        text = self._hashed.get(int.from_bytes(body[:8], "little"))
        if text is None:
            return None
        return _Record(size, printf.render_words(text, body, 8), bool(control & _STDERR))


class PrintBuffer:
    """Borrows `size` bytes of host memory."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self._memory = wire.view(address, size)
        self._capacity = size - _HEAD.size
        self._clear(self._capacity)

    def _used(self) -> int:
        return int(_HEAD.unpack_from(self._memory)[0])

    def _clear(self, size: int) -> None:
        self._memory[_HEAD.size : _HEAD.size + size] = (_UNWRITTEN * (size // 4 + 1))[:size]
        _HEAD.pack_into(self._memory, 0, 0, self._capacity)

    def reset(self) -> None:
        self._clear(min(self._used(), self._capacity))

    def read(self, formats: Formats, position: int) -> Iterator[Print | Abort]:
        used, at = self._used(), 0
        data = bytes(self._memory[_HEAD.size : _HEAD.size + used])
        while at < len(data):
            if data.startswith(_UNWRITTEN, at):  # claimed by a wave that then trapped
                at += 4
            elif record := formats.record(data, at):
                yield Print(position, record.text, record.stderr)
                at += record.size
            else:
                yield Abort(position, f"its printf buffer is damaged from byte {at:,} on")
                return
        # The device's test for room counts the head a second time.
        if _HEAD.size + used + formats.longest_record > self._capacity:
            yield Abort(
                position,
                f"its printf buffer overflowed: {used:,} of {self._capacity:,} bytes are used, so "
                "later output may be lost. Print less in one launch.",
            )
