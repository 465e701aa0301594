"""Destroys hardware queues that have unfinished kernels, without waiting for a profiler.

rocprofiler's `hsa_queue_destroy` first waits for the queue's kernels, and one that has trapped
never ends.
"""

import threading
import time

from hsastream.backends.hsa.runtime import HsaError, Runtime
from hsastream.log import logger

_PATIENCE_SECONDS = 1.0


class RetiredQueues:
    def __init__(self, rocr: Runtime) -> None:
        self._rocr = rocr
        self._threads: list[threading.Thread] = []

    def add(self, queue: int) -> None:
        """On return the queue is off the GPU, and the driver has its place back."""
        self._rocr.call("hsa_queue_inactivate", queue)
        thread = threading.Thread(None, self._destroy, "hs-hsa-retire", (queue,), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the process is ending, or has no more threads
            self._destroy(queue)
        else:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _destroy(self, queue: int) -> None:
        try:
            self._rocr.call("hsa_queue_destroy", queue)
        except HsaError as error:  # no caller is left to raise it to
            logger().warning("queue_not_destroyed", reason=str(error))

    def wait(self) -> None:
        """Blocking. A queue that a profiler holds for longer is left to it."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
