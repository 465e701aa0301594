"""Drives the backend through bare rings, each test in its own process on a virtual GPU."""

import ctypes
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hsastream.abi.packet import HOST_MEMORY, Geometry, fill_image
from hsastream.amdgpu.target import Target
from hsastream.backends import hsa
from hsastream.backends.base import Priority
from hsastream.backends.hsa.compiler import HiprtcCompiler
from hsastream.compiler.base import Image
from hsastream.compiler.cache import compile_cached
from tests import vgpu
from tests.rings import ONE_ITEM, BareRing, Place, address, copy_image, launch_image

ROOT = Path(__file__).parents[3]
BLOCK = 64 << 10
PATIENCE = 60  # only a hang may take this long, however busy the machine
FLAGS_OFFSET = 48
# What ROCr 1.21, and Debian's build of 6.4.3, print when a kernel traps.
TRAP_NOTES = re.compile(r"(Warning: Queue error: HSA_STATUS_ERROR_EXCEPTION|[Cc]ore file size).*\n")


def python(program: str, *arguments: object, env: dict[str, str]) -> None:
    command = [sys.executable, "-X", "faulthandler", "-c", program, *map(str, arguments)]
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert (result.returncode, TRAP_NOTES.sub("", result.stderr)) == (0, ""), result.stderr


def isolated(*variants: dict[str, object], **settings: object) -> Callable:
    """Runs a test's body in a new process, since faults and ROCr's start last as long as one.

    It runs once more for each of `variants`, which are further settings of the rig.
    """

    def decorate(body: Callable[[], None]) -> Callable:
        def test(kernels: Path) -> None:
            program = f"import {body.__module__} as tests; tests.{body.__name__}.body()"
            for variant in ({}, *variants):
                python(program, kernels, env=vgpu.environment(**settings, **variant))

        test.body = body
        return test

    return decorate


def build_kernels() -> None:
    source = Path(__file__).with_name("kernels.hip").read_text()
    for version in (4, 5):
        options = [f"-mcode-object-version={version}"]
        image = compile_cached(HiprtcCompiler(Target("gfx942")), source, options)
        Path(sys.argv[1], f"v{version}.co").write_bytes(image.code)


def code(version: int = 5) -> bytes:
    return Path(sys.argv[1], f"v{version}.co").read_bytes()


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Gpu:
    """Stands in for the core. As a context manager, it closes normally.

    Without `blits` it has no kernels for copies and fills, so the copy engines take the smallest.
    """

    def __init__(
        self, index: int = 0, *, rings: int = 4, version: int = 5, blits: bool = False
    ) -> None:
        self.wake_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self.backend = hsa.open_backend(hsa.discover()[index], self.wake_fd, rings)
        if not blits:
            self.backend._blits.prepare = lambda: None
        self.program = self.backend.load(Image(code(version)))
        self.entries = {entry.info.name: entry for entry in self.program.entries}
        self._blocks = []
        self._rings = []

    def __enter__(self) -> "Gpu":
        return self

    def __exit__(self, error_type, *_) -> None:
        self.backend.close(stuck=error_type is not None)
        if error_type is None:
            self.program.unload()
            for block in self._blocks:
                self.backend.free(*block)
            for ring in self._rings:
                ring.destroy()
            os.close(self.wake_fd)

    def allocate(self, size: int, memory: str) -> int:
        size = -(-size // BLOCK) * BLOCK
        self._blocks.append((self.backend.allocate(size, memory), size, memory))
        return self._blocks[-1][0]

    def host(self, count: int, dtype: type = np.int32) -> np.ndarray:
        size = count * np.dtype(dtype).itemsize
        memory = (ctypes.c_char * size).from_address(self.allocate(size, "host"))
        array = np.frombuffer(memory, dtype)
        array[:] = 0
        return array

    def ring(
        self, capacity: int = 32, slab_bytes: int = 16 * BLOCK, priority: Priority = Priority.NORMAL
    ) -> "Ring":
        self._rings.append(Ring(self, capacity, slab_bytes, priority))
        return self._rings[-1]

    def sleep_until(self, condition: Callable[[], object]) -> None:
        """Looks at the condition only when the backend asks for it."""
        while True:
            assert select.select([self.wake_fd], [], [], PATIENCE)[0], "never woken"
            os.eventfd_read(self.wake_fd)
            if condition():
                return


def _flagged(image: bytes, *places: Place) -> bytes:
    flagged = bytearray(image)
    if any(isinstance(place, np.ndarray) for place in places):
        flagged[FLAGS_OFFSET] |= HOST_MEMORY
    return bytes(flagged)


class Ring(BareRing):
    def __init__(self, gpu: Gpu, capacity: int, slab_bytes: int, priority: Priority) -> None:
        super().__init__(capacity, gpu.allocate(slab_bytes, "kernarg"), slab_bytes, gpu.wake_fd)
        self.gpu = gpu
        self.consumer = gpu.backend.consume(self.address, priority)

    def launch(self, name: str, *values, geometry: Geometry = ONE_ITEM, timed: bool = False) -> int:
        image = launch_image(self.gpu.entries[name], values, geometry)
        return self.submit(_flagged(image, *values), timed)

    def copy(self, target: Place, source: Place, size: int, timed: bool = False) -> int:
        image = copy_image(address(target), address(source), size)
        return self.submit(_flagged(image, target, source), timed)

    def fill(self, target: Place, size: int, pattern: bytes, timed: bool = False) -> int:
        return self.submit(_flagged(fill_image(address(target), size, pattern), target), timed)

    def hold(self) -> np.ndarray:
        """Runs a kernel until item 0 of the result is set."""
        gate = self.gpu.host(2)
        self.launch("hold", gate)
        eventually(lambda: gate[1])
        return gate

    def wait(self, position: int) -> None:
        assert position, "the ring was full"
        self.wake_at(position)
        self.gpu.sleep_until(lambda: self.completed() >= position or self.halted())
        assert not self.halted(), self.consumer.fault()
