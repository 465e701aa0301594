"""Keeps ROCr from writing the GPU's memory to a file when a kernel traps or faults.

ROCr does that before it tells us, since it expects the process to end. Here a trap is an exception.
"""

import os
import resource
import threading
from contextlib import suppress

VARIABLE = "HSA_DISABLE_COREDUMP_ON_EXCEPTION"
FIRST_WITH_VARIABLE = 16  # a `Runtime.revision`: the first after that of ROCm 7.2


def wanted() -> bool:
    return os.environ.get(VARIABLE) == "0"


class _CoreLimit:
    """Every ROCr obeys the soft limit on core files, which is 0 while anyone is inside this."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = self._before = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._before, hard = resource.getrlimit(resource.RLIMIT_CORE)
                resource.setrlimit(resource.RLIMIT_CORE, (0, hard))
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            soft, hard = resource.getrlimit(resource.RLIMIT_CORE)
            if not self._holders and not soft:
                with suppress(ValueError):  # the program has lowered the hard limit since
                    resource.setrlimit(resource.RLIMIT_CORE, (self._before, hard))


disabled_by_limit = _CoreLimit()
