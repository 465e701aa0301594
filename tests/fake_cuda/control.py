"""What a test can ask of the fake driver itself."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

from .build import library


@cache
def loaded() -> ctypes.CDLL:
    return ctypes.CDLL(str(library()))


def calls() -> Counter[str]:
    """How often this process has made each driver call, by its name without `_v2`."""
    name, count, found = ctypes.c_char_p(), ctypes.c_uint64(), Counter[str]()
    while loaded().fake_call_count(len(found), ctypes.byref(name), ctypes.byref(count)):
        found[name.value.decode().removesuffix("_v2")] = count.value
    return found


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Once the block has ended, the counter has the calls that were made in it."""
    before, made = calls(), Counter[str]()
    yield made
    made.update(calls() - before)


@contextmanager
def refusing(symbol: str) -> Iterator[None]:
    """Within the block, this call fails with CUDA_ERROR_NOT_SUPPORTED."""
    assert hasattr(loaded(), symbol), f"the fake has no {symbol}"
    loaded().fake_refuse(symbol.encode())
    try:
        yield
    finally:
        loaded().fake_refuse(b"")


class Link(IntEnum):
    """What joins the devices. Copies over one that is `DROPPING` succeed, and write nothing."""

    WORKING, ABSENT, DROPPING, HELD = range(4)


@contextmanager
def link(state: Link) -> Iterator[None]:
    loaded().fake_link(state)
    try:
        yield
    finally:
        loaded().fake_link(Link.WORKING)


def peer_bytes() -> int:
    """How many bytes have set out from one device straight to another."""
    loaded().fake_peer_bytes(ctypes.byref(count := ctypes.c_uint64()))
    return count.value
