"""The backends, and the choice between them."""

import importlib
import os
import re
from dataclasses import dataclass
from typing import Any

from hsastream.abi import dlpack
from hsastream.backends.base import Backend, DeviceInfo, queues_wanted
from hsastream.backends.direct import VendorDriver
from hsastream.errors import DeviceUnavailable
from hsastream.log import logger

NAMES = ("hsa", "cuda", "cpu")  # in order of preference
HOST = "cpu"

_BY_DLPACK_KIND = {dlpack.ROCM: "hsa", dlpack.CUDA: "cuda"}
_started_in: dict[str, int] = {}  # by backend, the process that started its vendor's runtime


@dataclass(frozen=True)
class Availability:
    backend: str
    devices: tuple[DeviceInfo, ...]
    reason: str | None  # why there are none


def _package(backend: str) -> Any:
    return importlib.import_module(f"hsastream.backends.{backend}")


def _check_not_forked(backend: str) -> None:
    if _started_in.get(backend, os.getpid()) != os.getpid():
        raise DeviceUnavailable(
            "the GPU's runtime was started before this process was forked, and does not survive "
            'that: start processes with the "spawn" method'
        )


def _discover(backend: str) -> list[DeviceInfo]:
    _check_not_forked(backend)
    found: list[DeviceInfo] = _package(backend).discover()
    if backend != "cpu":
        _started_in[backend] = os.getpid()
    return found


def availability(backend: str) -> Availability:
    try:
        return Availability(backend, tuple(_discover(backend)), None)
    except DeviceUnavailable as error:
        return Availability(backend, (), str(error))


def devices() -> list[DeviceInfo]:
    """The usable devices, best first. `hsastream devices` also tells why others are not."""
    return [device for backend in NAMES for device in availability(backend).devices]


def _named(name: str) -> DeviceInfo:
    parts = re.fullmatch(rf"({'|'.join(NAMES)})(?::(\d+))?", str(name).strip().lower())
    if parts is None:
        raise DeviceUnavailable(f'no device is named {name!r}: try "hsa", "cuda", "cpu" or "hsa:1"')
    found, index = availability(parts[1]), int(parts[2] or 0)
    if found.reason is not None:
        raise DeviceUnavailable(f"{parts[1]} is unavailable: {found.reason}")
    if index >= len(found.devices):
        raise DeviceUnavailable(
            f"there is no {name}: {parts[1]} has {len(found.devices)} device(s)"
        )
    return found.devices[index]


def _best() -> DeviceInfo:
    for backend in NAMES[:-1]:
        if _package(backend).hardware_present():
            found = availability(backend)
            if found.devices:
                return found.devices[0]
            logger().warning("gpu_unusable", backend=backend, reason=found.reason)
    return _named("cpu")


def open_backend(name: str | None, wake_fd: int, queues: int) -> Backend:
    name = name or os.environ.get("HSASTREAM_DEVICE")
    before = queues_wanted.set(queues)
    try:
        info = _named(name) if name else _best()
    finally:
        queues_wanted.reset(before)
    backend: Backend = _package(info.backend).open_backend(info, wake_fd, queues)
    return backend


def open_driver(place: tuple[int, int]) -> VendorDriver:
    """For the direct call on a DLPack device."""
    kind, index = place
    if (backend := _BY_DLPACK_KIND.get(kind)) is None:
        raise DeviceUnavailable(
            f"expected a tensor on the host or on a CUDA or ROCm GPU, not on DLPack device {place}"
        )
    _check_not_forked(backend)
    driver: VendorDriver = _package(backend).open_driver(index)
    _started_in[backend] = os.getpid()
    return driver


def info_of(place: tuple[int, int]) -> DeviceInfo:
    """Of a DLPack device that `open_driver` has taken."""
    return _named(f"{_BY_DLPACK_KIND[place[0]]}:{place[1]}")
