"""The other launchers, each used as well as we know how. They are imported only when they race."""

import ctypes
import functools
import importlib
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hsastream as hs
from hsastream.bench.heats import Peer
from hsastream.bench.racing import Contender

_MODULES = {"cpu": "opencl", "cuda": "nvidia", "hsa": "hip"}


@dataclass
class Entries:
    sustained: dict[str, Contender] = field(default_factory=dict)
    round_trip: dict[str, Contender] = field(default_factory=dict)
    host_cost: dict[str, Contender] = field(default_factory=dict)


def of(device: hs.Device) -> Any:
    return importlib.import_module(f"benchmarks.peers.{_MODULES[device.backend]}")


def versions(device: hs.Device) -> str:
    peer = of(device)
    return str(peer.versions(device) if device.backend == "hsa" else peer.versions())


def launchers(device: hs.Device, batch: int) -> Entries:
    entries: Entries = of(device).launchers(device, batch)
    return entries


def on_one_stream(device: hs.Device) -> Peer | None:
    """The peer for chains, waits and copies."""
    if device.backend == "cuda":
        from benchmarks.peers.cupy_stream import CuPy

        return CuPy(device)
    if device.backend == "hsa":
        from hsastream.bench.hip import Hip

        return Hip(device)
    return None


def sustained(
    launch: Callable[..., object],
    arguments: Callable[[float], tuple[Any, ...]],
    wait: Callable[[], object],
) -> Contender:
    """Launches with a new factor each time. The arguments are made in the round that warms up."""

    @functools.cache
    def calls(count: int) -> list[tuple[Any, ...]]:
        return [arguments(float(factor)) for factor in range(count)]

    async def contender(count: int) -> None:
        for call in calls(count):
            launch(*call)
        wait()

    return contender


def c_loops() -> Any:
    """`loops.c`, which calls the function pointers that it is given."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("loops.c"), Path(folder, "loops.so")
        flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"a peer's driver call failed with status {status}")
