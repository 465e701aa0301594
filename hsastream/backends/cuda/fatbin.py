"""Takes out of a fatbin the code that the driver would choose for a GPU."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import lz4.block
import zstandard

from hsastream.backends.cuda.binary import FATBIN_HEADER
from hsastream.errors import LoadError

_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX, _CUBIN = 1, 2
_LZ4, _ZSTD = 0x2000, 0x8000
_MOST_BYTES = 1 << 30


class _Entry(NamedTuple):
    kind: int
    header_size: int
    size: int
    compressed_size: int
    capability: int
    flags: int
    inflated_size: int


def code_for(fatbin: bytes, capability: int) -> list[bytes]:
    """The cubins that this GPU can run, or else the newest PTX that it can."""
    usable = [each for each in _entries(fatbin) if each[0].capability <= capability]
    cubins = [
        _inflate(entry, payload)
        for entry, payload in usable
        if entry.kind == _CUBIN and entry.capability // 10 == capability // 10
    ]
    texts = sorted((each for each in usable if each[0].kind == _PTX), key=lambda e: e[0].capability)
    return cubins or [_inflate(*each) for each in texts[-1:]]


def _entries(fatbin: bytes) -> Iterator[tuple[_Entry, memoryview]]:
    _, at, size = FATBIN_HEADER.unpack_from(fatbin)
    end = at + size
    while at + _ENTRY.size <= end:
        entry = _Entry(*_ENTRY.unpack_from(fatbin, at))
        yield entry, memoryview(fatbin)[at + entry.header_size :][: entry.size]
        at += max(entry.header_size + entry.size, _ENTRY.size)


def _inflate(entry: _Entry, payload: memoryview) -> bytes:
    if not entry.flags & (_LZ4 | _ZSTD):
        return bytes(payload)
    if entry.inflated_size > _MOST_BYTES:
        raise LoadError(f"a fatbin's code inflates to {entry.inflated_size} bytes, over 1 GiB")
    stream = payload[: entry.compressed_size]
    if entry.flags & _LZ4:
        return bytes(lz4.block.decompress(stream, uncompressed_size=entry.inflated_size))
    return zstandard.ZstdDecompressor().stream_reader(bytes(stream)).read(entry.inflated_size)
