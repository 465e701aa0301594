"""Keeps a GPU's L2 in step with what happens outside its queues.

The fences of an ordinary kernel do not reach beyond L2. `native/hsa/fences.h` chooses them.
"""

import os
import re
import threading

from hsastream.backends.hsa.agent import Agent, Allocator
from hsastream.backends.hsa.runtime import HsaError
from hsastream.backends.hsa.watcher import Watcher
from hsastream.log import logger
from hsastream.native._hsa import lib

_PAGE = 4096
# HIP acquires at system scope on gfx1200 and gfx1201. A gfx1310 has read stale data without that,
# so only the generations before them are trusted.
_AGENT_ACQUIRE = re.compile(r"gfx([6-9]|1[01])[0-9a-f]{2}")


def least_scope(processor: str) -> int:
    """The fences that HIP gives every kernel. Ours are never weaker."""
    text = os.environ.get("AMD_OPT_FLUSH")
    if text is not None and not re.match(r"\s*[-+]?\d*[13579](?!\d)", text):  # HIP keeps one bit
        return int(lib.HS_HSA_SYSTEM)
    trusted = _AGENT_ACQUIRE.fullmatch(processor)
    return int(lib.HS_HSA_AGENT if trusted else lib.HS_HSA_SYSTEM_ACQUIRE)


class Caches:
    """Any thread may call it. Once it is closed, it does nothing."""

    def __init__(self, gpu: Agent, allocator: Allocator, watcher: Watcher, least: int) -> None:
        self._gpu, self._allocator, self._watcher = gpu, allocator, watcher
        self._lock = threading.Lock()  # never held while waiting for the GPU
        self._open = True
        self._word = 0  # for ROCr to fill; 0 until there is code that could write anything
        lib.hs_hsa_device_set_scope(watcher.native, least)

    def expect_kernels(self) -> None:
        with self._lock:
            if self._open and not self._word:
                self._word = self._allocator.allocate(_PAGE, "device")

    def invalidate(self) -> None:
        """Device memory was written from outside, so each queue's next kernel must acquire it."""
        with self._lock:
            if self._open:
                lib.hs_hsa_device_acquire(self._watcher.native)

    def share(self) -> None:
        """Another library can now reach device memory whenever it likes."""
        with self._lock:
            if self._open:
                lib.hs_hsa_device_set_scope(self._watcher.native, lib.HS_HSA_SYSTEM)

    def write_back(self) -> None:
        """Blocking. Releases all that finished kernels wrote.

        Our queues may all be held up. ROCr fills on one of its own, with fences of system scope.
        """
        if self._open and self._word and not self._watcher.loss():
            self._gpu.rocr.call("hsa_amd_memory_fill", self._word, 0, 1)

    def before_freeing(self) -> None:
        """Blocking. A later write-back could land on the data of the memory's next owner."""
        try:
            self.write_back()
        except HsaError as error:  # no caller is left to raise it to
            logger().warning("write_back_failed", reason=str(error))

    def close(self) -> None:
        """Frees nothing, so it also serves a device that is lost."""
        with self._lock:
            self._open = False

    def release(self) -> None:
        """After `close`, once no kernel is running."""
        if self._word:
            self._allocator.free(self._word)
