"""What a compiler said of which names each function and variable refers to.

Finished binaries do not keep that, so it travels behind the binary, where loaders do not look.
"""

import json
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import count

from hsastream.abi.references import References, Variable

Usage = Mapping[str, Collection[str]]  # has a key for each name that the compiler knew

_MARK, _LISTING_MARK = b"hsastream usage1", b"hsastream source"
_FOOTER = struct.Struct(f"<Q{len(_MARK)}s")
_EVERYTHING, _UNREPORTED = -1, -2


def attach(binary: bytes, usage: Usage) -> bytes:
    text = json.dumps({name: sorted(usage[name]) for name in sorted(usage)}).encode()
    return binary + text + _FOOTER.pack(len(text), _MARK)


def attached(binary: bytes) -> Usage:
    usage: Usage = json.loads(_behind(binary, _MARK) or b"{}")
    return usage


def attach_listing(binary: bytes, listing: bytes) -> bytes:
    """Of another library's binary. The backend that loads it finds the usage in this assembly."""
    return binary + listing + _FOOTER.pack(len(listing), _LISTING_MARK)


def attached_listing(binary: bytes) -> bytes:
    return _behind(binary, _LISTING_MARK)


def _behind(binary: bytes, mark: bytes) -> bytes:
    if not binary.endswith(mark):
        return b""
    end = len(binary) - _FOOTER.size
    return binary[end - _FOOTER.unpack_from(binary, end)[0] : end]


def references(
    binary: bytes, variables: Mapping[int, Variable], kernels: Iterable[str]
) -> References:
    """A kernel with no report uses every variable, and a variable with none is used by all.

    The nodes of `variables` are kept, and must not be negative.
    """
    if not variables:
        return References({}, {}, {})
    usage = attached(binary)
    nodes = defaultdict[str, int](count(_UNREPORTED - 1, -1).__next__)
    uses = {nodes[name]: [nodes[each] for each in used] for name, used in usage.items()}
    uses[_EVERYTHING], uses[_UNREPORTED] = list(variables), []
    for node, variable in variables.items():
        if variable.name in usage:
            uses[nodes[variable.name]].append(node)
            uses[node] = [nodes[variable.name]]
        else:
            uses[_UNREPORTED].append(node)
            uses[node] = [_EVERYTHING] if variable.writable else []  # it may hold their addresses
    entries = {name: nodes[name] if name in usage else _EVERYTHING for name in kernels}
    for node in set(entries.values()):
        uses[node].append(_UNREPORTED)
    return References(uses, variables, entries)
