"""Structured concurrency for GPU queues: trio streams on AMD, NVIDIA and the CPU."""

import importlib
from typing import TYPE_CHECKING

from hsastream.abi.info import ArgInfo, KernelInfo
from hsastream.api.buffer import Buffer, output, unordered
from hsastream.api.device import Device, DeviceStatistics
from hsastream.api.external import External
from hsastream.api.future import Future
from hsastream.api.graph import Graph
from hsastream.api.inspection import CodeObjectInfo, inspect
from hsastream.api.jit import JitKernel, JitModule, jit
from hsastream.api.kernel import Bound, Kernel
from hsastream.api.message import Message
from hsastream.api.module import Module
from hsastream.api.opening import open_device
from hsastream.api.signal import Signal
from hsastream.api.stream import Stream, StreamStatistics
from hsastream.api.triton import TritonKernel, triton
from hsastream.args.geometry import cover, exactly, teams
from hsastream.args.tensor_maps import TensorMap, tensor_map
from hsastream.backends import devices
from hsastream.backends.base import DeviceInfo, Limits
from hsastream.errors import (
    ArgumentError,
    ClosedResourceError,
    CompileError,
    DeviceLost,
    DeviceUnavailable,
    Discarded,
    Error,
    GeometryError,
    KernelFault,
    LoadError,
    OutOfMemory,
    StillRunning,
    WouldBlock,
)
from hsastream.graphs.placeholders import Placeholder, placeholder
from hsastream.interop.tensors import Strided, strided
from hsastream.runtime.loops.bridge import enter_from_asyncio, from_asyncio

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
    "ClosedResourceError",
    "CodeObjectInfo",
    "CompileError",
    "Device",
    "DeviceInfo",
    "DeviceLost",
    "DeviceStatistics",
    "DeviceUnavailable",
    "Discarded",
    "Error",
    "External",
    "Future",
    "GeometryError",
    "Graph",
    "JitKernel",
    "JitModule",
    "Kernel",
    "KernelFault",
    "KernelInfo",
    "Limits",
    "LoadError",
    "Message",
    "Module",
    "OutOfMemory",
    "Placeholder",
    "Signal",
    "StillRunning",
    "Stream",
    "StreamStatistics",
    "Strided",
    "TensorMap",
    "TritonKernel",
    "WouldBlock",
    "bench",
    "cover",
    "devices",
    "enter_from_asyncio",
    "exactly",
    "from_asyncio",
    "inspect",
    "jit",
    "open_device",
    "output",
    "placeholder",
    "strided",
    "teams",
    "tensor_map",
    "triton",
    "unordered",
]
