"""The producer's side of a ring, for tests that drive a backend without the engine."""

import ctypes
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hsastream.abi.packet import PACKET_BYTES, VENDOR_HEADER, Geometry, fill_image
from hsastream.backends.base import Entry, Link
from hsastream.native._core import ffi, lib
from tests.kit import ROOT

ONE_ITEM = Geometry((1, 1, 1), (1, 1, 1), 1)
_ALIGNMENT = 64

Place = np.ndarray | int


def address(place: Place) -> int:
    return place.ctypes.data if isinstance(place, np.ndarray) else place


def launch_image(
    entry: Entry, values: Sequence[Place], geometry: Geometry = ONE_ITEM, link: Link = ()
) -> bytes:
    image = entry.template().with_geometry(geometry)
    words = [(a.offset, a.size, address(v)) for a, v in zip(entry.info.args, values, strict=False)]
    for offset, size, value in words + [(offset, 8, word) for offset, word in link]:
        start = PACKET_BYTES + offset
        image[start : start + size] = value.to_bytes(size, "little")
    return bytes(image)


def probe(source: str, folder: Path) -> ctypes.CDLL:
    """Compiles C that reaches into the native structures through their own headers."""
    library, include = folder / "probe.so", ROOT / "hsastream" / "native"
    command = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-I{include}", f"-o{library}"]
    subprocess.run([*command, "-xc", "-"], input=source, text=True, check=True)
    return ctypes.CDLL(str(library))


def copy_image(target, source, size):
    return struct.pack("<HH20x3Q16x", VENDOR_HEADER, 0x80, target, source, size)


class BareRing:
    """Whatever submits work returns its position, or 0 if the ring is full."""

    def __init__(self, capacity: int, slab: int, slab_bytes: int, wake_fd: int) -> None:
        self.native = lib.hs_ring_create(capacity, slab, slab_bytes, wake_fd)
        self.address = int(ffi.cast("uintptr_t", self.native))

    def publish(self, position: int) -> int:
        if position:
            lib.hs_publish(self.native)
        return position

    def write(self, image: bytes, timed: bool = False) -> int:
        """The backend sees it only after `publish`."""
        return lib.hs_write(self.native, image, len(image), _ALIGNMENT, timed)

    def submit(self, image: bytes, timed: bool = False) -> int:
        return self.publish(self.write(image, timed))

    def observe(self, position: int, observed: bool) -> None:
        lib.hs_observe(self.native, position, observed)

    def copy(self, target: Place, source: Place, size: int, timed: bool = False) -> int:
        return self.submit(copy_image(address(target), address(source), size), timed)

    def fill(self, target: Place, size: int, pattern: bytes, timed: bool = False) -> int:
        return self.submit(fill_image(address(target), size, pattern), timed)

    def follow(self, other: "BareRing", position: int) -> int:
        """Holds this ring until the other has completed the position."""
        return self.publish(lib.hs_write_wait(self.native, other.native, position))

    def completed(self) -> int:
        """Also frees the slots up to there."""
        position = lib.hs_completed(self.native)
        lib.hs_release(self.native, position)
        return position

    def halted(self) -> bool:
        return lib.hs_halted(self.native)

    def cancel(self, position: int) -> None:
        lib.hs_cancel(self.native, position)

    def wake_at(self, position: int) -> None:
        lib.hs_wake_at(self.native, position)

    def destroy(self) -> None:
        lib.hs_ring_destroy(self.native)
