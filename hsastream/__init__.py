"""Structured concurrency for GPU queues: trio streams on AMD, NVIDIA and the CPU."""

import importlib
from typing import TYPE_CHECKING

from hsastream.abi.info import ArgInfo, KernelInfo
from hsastream.backends import devices
from hsastream.backends.base import DeviceInfo
from hsastream.buffer import Buffer, unordered
from hsastream.device import Device, DeviceStatistics
from hsastream.errors import (
    ArgumentError,
    CompileError,
    DeviceLost,
    DeviceUnavailable,
    Discarded,
    Error,
    GeometryError,
    KernelFault,
    LoadError,
    OutOfMemory,
)
from hsastream.future import Future
from hsastream.geometry import cover, exactly, teams
from hsastream.graph import Graph
from hsastream.guest import enter_from_asyncio, from_asyncio
from hsastream.hooks import Message
from hsastream.inspection import CodeObjectInfo, inspect
from hsastream.kernel import Bound, Kernel
from hsastream.lifetime import open_device
from hsastream.module import Module
from hsastream.signal import Signal
from hsastream.stream import Stream, StreamStatistics

if TYPE_CHECKING:
    from hsastream import bench
else:

    def __getattr__(name: str) -> object:
        if name == "bench":  # its tables take longer to import than all the rest
            return importlib.import_module("hsastream.bench")
        raise AttributeError(f"module 'hsastream' has no attribute {name!r}")


__all__ = [
    "ArgInfo",
    "ArgumentError",
    "Bound",
    "Buffer",
    "CodeObjectInfo",
    "CompileError",
    "Device",
    "DeviceInfo",
    "DeviceLost",
    "DeviceStatistics",
    "DeviceUnavailable",
    "Discarded",
    "Error",
    "Future",
    "GeometryError",
    "Graph",
    "Kernel",
    "KernelFault",
    "KernelInfo",
    "LoadError",
    "Message",
    "Module",
    "OutOfMemory",
    "Signal",
    "Stream",
    "StreamStatistics",
    "bench",
    "cover",
    "devices",
    "enter_from_asyncio",
    "exactly",
    "from_asyncio",
    "inspect",
    "open_device",
    "teams",
    "unordered",
]
