"""Loads the kernels that carry out small copies and fills. `native/hsa/blits.c` sends them."""

import threading
from contextlib import ExitStack

from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.caches import Caches
from hsastream.backends.hsa.compiler import PlainCompiler
from hsastream.backends.hsa.executable import Executable
from hsastream.backends.hsa.watcher import Watcher
from hsastream.compiler.cache import compile_cached
from hsastream.compiler.rtc import read_source
from hsastream.errors import Error
from hsastream.log import logger
from hsastream.native._hsa import lib

_KERNELS = ("copy", "fill", "repeat")
_OPTIONS = ("-mcode-object-version=4",)  # hiprtc may be newer than ROCr, and every ROCr loads this


class Blits:
    """Any thread may call it. Until the kernels are loaded, the copy engines take everything."""

    def __init__(self, gpu: Agent, watcher: Watcher, caches: Caches) -> None:
        self._gpu, self._watcher, self._caches = gpu, watcher, caches
        self._trying = threading.Lock()
        self._loading = threading.Lock()  # never held while compiling, which `release` would await
        self._tried = self._released = False
        self._unload = ExitStack()

    def prepare(self) -> None:
        """Blocking. Only the first call tries, and a failure costs nothing but speed."""
        with self._trying:
            if self._tried:
                return
            self._tried = True
            try:
                source = read_source("backends/hsa/blits.hip")
                self._load(compile_cached(PlainCompiler(self._gpu.target()), source, _OPTIONS).code)
            except Error as error:
                logger().info("no_copy_kernels", reason=str(error))

    def _load(self, code: bytes) -> None:
        with self._loading, ExitStack() as undo:
            if self._released:
                return
            executable = Executable(self._gpu, code, undo)
            kernels = [executable.kernel_object(f"hs_blit_{name}.kd") for name in _KERNELS]
            self._caches.invalidate()
            lib.hs_hsa_device_use_blits(self._watcher.native, *kernels)
            self._unload = undo.pop_all()

    def release(self) -> None:
        """Once the hardware queues are gone, and before the watcher is released."""
        with self._loading:
            self._released = True
            self._unload.close()
