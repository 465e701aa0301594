"""The other launchers, each used as well as we know how. They are imported only when they race."""

import ctypes
import importlib
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hsastream as hs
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
    return str(of(device).versions())


def launchers(device: hs.Device, batch: int) -> Entries:
    entries: Entries = of(device).launchers(device, batch)
    return entries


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
