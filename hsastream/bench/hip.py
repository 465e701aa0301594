"""AMD's HIP runtime as a peer. It is called through ctypes, so it needs no C compiler."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsastream import Device, Error
from hsastream.backends.hip import open_hip
from hsastream.bench.heats import Action
from hsastream.bench.workload import BLOCK, GAIN, GROUPS, ITEMS, OFFSET, SOURCE, links
from hsastream.native._launch import unwrap

_NON_BLOCKING, _CAPTURE_RELAXED = 1, 2
_TO_DEVICE, _TO_HOST = 1, 2


class Hip:
    """A `Peer`. Raises `OSError` or `Error` if HIP is missing, or cannot use the device."""

    name = "HIP"
    upload_ways: tuple[str, ...] = ("into memory that it has",)

    def __init__(self, device: Device) -> None:
        self.library = open_hip(device.backend)
        self.library.hipGetErrorString.restype = ctypes.c_char_p
        self._compiler = unwrap(device).engine.backend.compiler
        self._codes: list[bytes] = []  # HIP may read a module's bytes as late as its first launch
        self.call("hipSetDevice", device.index)
        self.stream = self.create("hipStreamCreateWithFlags", _NON_BLOCKING)
        self._module = self.load(SOURCE)
        self._weights, *self.buffers = (
            self._holding(np.zeros(ITEMS, np.float32)) for _ in range(3)
        )
        self._area, self._area_bytes = c_void_p(), 0
        version, place = c_int(), ctypes.create_string_buffer(32)
        self.call("hipRuntimeGetVersion", byref(version))
        self.call("hipDeviceGetPCIBusId", place, len(place), device.index)
        self.version = f"HIP {version.value // 10**7}.{version.value // 10**5 % 100}"
        self.method = (
            f"{self.version} on {place.value.decode()}, through ctypes, on a non-blocking stream.\n"
            "Launches: hipModuleLaunchKernel with prepared arguments, or hipGraphLaunch.\n"
            "Waits: hipStreamSynchronize. Copies: hipMemcpyWithStream, with no hipMalloc.\n"
            "Each call includes the cost of ctypes, which a C program would not pay."
        )

    def _check(self, name: str, status: int) -> None:
        if status:
            raise Error(f"{name} failed with {self.library.hipGetErrorString(status).decode()}")

    def call(self, name: str, *args: object) -> None:
        if status := getattr(self.library, name)(*args):
            self._check(name, status)

    def create(self, name: str, *args: object) -> c_void_p:
        """Calls a function whose first parameter receives a handle."""
        handle = c_void_p()
        self.call(name, byref(handle), *args)
        return handle

    def load(self, source: str) -> c_void_p:
        self._codes.append(self._compiler.compile(source, ()).code)
        return self.create("hipModuleLoadData", self._codes[-1])

    def _copy(self, target: object, source: object, size: int, kind: int) -> None:
        self.call("hipMemcpyWithStream", target, source, c_size_t(size), kind, self.stream)

    def _holding(self, array: NDArray[Any]) -> c_void_p:
        memory = self.create("hipMalloc", c_size_t(array.nbytes))
        self._copy(memory, array.ctypes, array.nbytes, _TO_DEVICE)
        return memory

    def _room(self, size: int) -> c_void_p:
        """The memory that copies share. Growing it ends the use of those prepared before."""
        if size > self._area_bytes:
            self.call("hipFree", self._area)
            self._area, self._area_bytes = c_void_p(), 0
            self._area, self._area_bytes = self.create("hipMalloc", c_size_t(size)), size
        return self._area

    def _launch(self, name: str, groups: int, block: int, *values: Any) -> Callable[[], int]:
        """HIP reads the values at each launch, so a change to one is seen."""
        function = self.create("hipModuleGetFunction", self._module, name.encode())
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        vars(pointers)["values"] = values  # keeps them alive
        geometry = groups, 1, 1, block, 1, 1, 0
        launch = self.library.hipModuleLaunchKernel
        return partial(launch, function, *geometry, self.stream, pointers, None)

    def wait(self) -> None:
        self.call("hipStreamSynchronize", self.stream)

    def spin(self, ticks: int) -> Action:
        launch = self._launch("spin", 1, 1, c_longlong(ticks))
        return lambda: self._check("hipModuleLaunchKernel", launch())

    def chain(self, length: int, ticks: int) -> Callable[[int], None]:
        current, w, duration = c_int(), self._weights, c_longlong(ticks)
        shared = c_float(GAIN), c_float(OFFSET), c_int(ITEMS), current
        launches = [
            self._launch(name, GROUPS, BLOCK, x, w, y, *shared, c_int(place), duration)
            for name, x, y, place in links(length, *self.buffers)
        ]

        def issue(step: int) -> None:
            current.value = step
            for launch in launches:
                if status := launch():
                    self._check("hipModuleLaunchKernel", status)

        return issue

    def graph(self, length: int, ticks: int) -> Action:
        issue, graph = self.chain(length, ticks), c_void_p()
        self.call("hipStreamBeginCapture", self.stream, _CAPTURE_RELAXED)
        try:
            issue(0)
        finally:
            self.call("hipStreamEndCapture", self.stream, byref(graph))
        executable = self.create("hipGraphInstantiate", graph, None, None, c_size_t(0))
        return partial(self.call, "hipGraphLaunch", executable, self.stream)

    def upload(self, array: NDArray[Any], way: str) -> Action:
        source = array.ctypes.data_as(c_void_p)
        return partial(self._copy, self._room(array.nbytes), source, array.nbytes, _TO_DEVICE)

    def download(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        self.upload(array, self.upload_ways[0])()
        memory = self._room(array.nbytes)

        def download() -> NDArray[Any]:
            result = np.empty_like(array)
            self._copy(c_void_p(result.ctypes.data), memory, result.nbytes, _TO_HOST)
            return result

        return download
