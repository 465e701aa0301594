"""Clang's offload bundles, plain and compressed. Call this inside `elf.reading`."""

import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import zstandard

from hsastream.abi.elf import damaged
from hsastream.errors import LoadError

PLAIN = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED = b"CCOB"

# Each limit is for all the bundles of a file together.
MAX_INFLATED_SIZE = 1 << 30
MAX_ENTRIES = 1 << 17

_MAX_ID_SIZE = 1024
_COUNT = struct.Struct(f"<{len(PLAIN)}xQ")
_ENTRY = struct.Struct("<QQQ")
_VERSION = struct.Struct("<4xHH")
# By version: the total size (not in version 1) and the inflated size. LLVM ignores the hash too.
_SIZES = {1: struct.Struct("<8xI8x"), 2: struct.Struct("<8xII8x"), 3: struct.Struct("<8xQQ8x")}
_METHODS = {0: "zlib", 1: "zstd"}
_FEED = 512  # zstd makes at most 128 KiB of 4 bytes, so one step yields at most 16 MiB
_KEPT_ON_TRUST = 16 << 20  # a larger bundle is measured before any of it is kept
_NOT_PADDING = re.compile(rb"[^\0]")
_UNCOMPRESSED = "Rebuild it without --offload-compress, or for fewer targets."


class Entry(NamedTuple):
    id: str  # such as "hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-"
    offset: int  # in its bundle, once inflated
    data: memoryview


class Compression(NamedTuple):
    version: int
    method: str
    header_size: int
    inflated_size: int


@dataclass(frozen=True)
class Bundle:
    offset: int  # in its section or file
    compression: Compression | None
    entries: list[Entry]


def read(regions: Sequence[memoryview]) -> Iterator[Bundle]:
    """The bundles that follow one another in each region, inflated one at a time."""
    reader = _Reader()
    # Finding them all first lets a file that declares too much be refused before the work is done.
    found = [each for region in regions for each in reader.find(region)]
    for bundle, stream in found:
        if bundle.compression is None:
            yield bundle
        else:
            entries, _ = reader.entries(_inflate(stream, bundle.compression))
            yield Bundle(bundle.offset, bundle.compression, entries)


class _Reader:
    """Holds one file to the limits."""

    def __init__(self) -> None:
        self._inflated = 0
        self._entries = 0

    def find(self, region: memoryview) -> Iterator[tuple[Bundle, memoryview]]:
        """Each bundle and what follows its header. A compressed one has no entries yet."""
        end = 0
        while match := _NOT_PADDING.search(region, end):
            start = match.start()
            rest = region[start:]
            if rest[: len(COMPRESSED)] == COMPRESSED:
                compression, size = self._compression(rest)
                yield Bundle(start, compression, []), rest[compression.header_size : size]
            else:
                entries, size = self.entries(rest)
                yield Bundle(start, None, entries), rest[:0]
            end = start + size

    def _count(self, entries: int) -> None:
        self._entries += entries
        if self._entries > MAX_ENTRIES:
            raise damaged(f"its bundles list more than the limit of {MAX_ENTRIES} entries")

    def _compression(self, data: memoryview) -> tuple[Compression, int]:
        self._count(1)
        version, method = _unpack(_VERSION, data, 0)
        if version not in _SIZES or method not in _METHODS:
            raise LoadError(
                "expected a compressed bundle of version 1 to 3, in zlib (method 0) or zstd (1), "
                f"but got version {version}, method {method}. {_UNCOMPRESSED}"
            )
        *total, inflated = _unpack(_SIZES[version], data, 0)
        self._inflated += inflated
        if self._inflated > MAX_INFLATED_SIZE:
            raise LoadError(
                f"the file's compressed bundles would inflate to {self._inflated} bytes or more, "
                f"past the limit of {MAX_INFLATED_SIZE >> 20} MiB. {_UNCOMPRESSED}"
            )
        header = _SIZES[version].size
        compression = Compression(version, _METHODS[method], header, inflated)
        size = total[0] if total else header + _decompress(data[header:], compression, None)
        if not header <= size <= len(data):
            raise damaged(f"expected a compressed bundle of {size} bytes, but got {len(data)}")
        return compression, size

    def entries(self, data: memoryview) -> tuple[list[Entry], int]:
        """The entries of the plain bundle that `data` begins with, and its size."""
        if data[: len(PLAIN)] != PLAIN:
            raise damaged(f"expected an offload bundle, but got {bytes(data[: len(PLAIN)])!r}")
        (count,) = _unpack(_COUNT, data, 0)
        self._count(max(count, 1))
        entries, at = [], _COUNT.size
        for _ in range(count):
            offset, size, id_size = _unpack(_ENTRY, data, at)
            at += _ENTRY.size + id_size
            if id_size > _MAX_ID_SIZE:
                raise damaged(f"a bundle entry has an ID of {id_size} bytes")
            name = str(data[at - id_size : at], errors="replace")
            if (end := max(at, offset + size if size else 0)) > len(data):
                raise damaged(f"expected {end} bytes for the entry {name!r}, but got {len(data)}")
            entries.append(Entry(name, offset, data[offset : offset + size]))
        used = sorted((each.offset, each.offset + len(each.data)) for each in entries if each.data)
        spans = [(0, at), *used]
        if any(end > start for (_, end), (start, _) in pairwise(spans)):
            raise damaged("the entries of a bundle overlap")
        return entries, spans[-1][1]


def _unpack(layout: struct.Struct, data: memoryview, offset: int) -> tuple[int, ...]:
    if offset + layout.size > len(data):
        raise damaged(f"a bundle ends inside its header, after {len(data)} bytes")
    return layout.unpack_from(data, offset)


def _inflate(stream: memoryview, compression: Compression) -> memoryview:
    if compression.inflated_size > _KEPT_ON_TRUST:
        _decompress(stream, compression, None)
    output = bytearray()
    _decompress(stream, compression, output)
    return memoryview(output)


def _decompress(stream: memoryview, compression: Compression, output: bytearray | None) -> int:
    """Returns the stream's length. Stops as soon as it yields more than its header declares."""
    decoder: Any = (
        zlib if compression.method == "zlib" else zstandard.ZstdDecompressor()
    ).decompressobj()
    declared, size, at = compression.inflated_size, 0, 0
    while not decoder.eof and at < len(stream):
        piece = stream[at : at + _FEED]
        chunk = decoder.decompress(piece)
        at += len(piece)
        size += len(chunk)
        if size > declared:
            raise damaged(f"a bundle inflates past the {declared} bytes that it declares")
        if output is not None:
            output += chunk
    if size != declared or not decoder.eof:
        raise damaged(f"a bundle declares {declared} bytes, but its data ends after {size}")
    return at - len(decoder.unused_data)
