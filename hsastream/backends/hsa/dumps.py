"""Keeps ROCr from writing the GPU's memory to a file when a kernel traps or faults.

ROCr does that before it tells us, since it expects the process to end. Here a trap is an exception.
"""

import os
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hsastream.backends.hsa.libraries import hip_loaded

VARIABLE = "HSA_DISABLE_COREDUMP_ON_EXCEPTION"
FIRST_WITH_VARIABLE = 16  # a `Runtime.revision`: the first after that of ROCm 7.2

# HIP 7 aborts on a GPU error unless the limit is 0, and Linux gives 1 a meaning of its own.
_TOO_FEW_BYTES = 2


def wanted() -> bool:
    return os.environ.get(VARIABLE) == "0"


@contextmanager
def variable_set() -> Iterator[None]:
    """For the start of ROCr, which reads it only then. The user's own setting stands."""
    if VARIABLE in os.environ:
        yield
        return
    os.environ[VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[VARIABLE]


class _CoreLimit:
    """Every ROCr obeys the soft limit on core files. It admits none while anyone is inside this."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = self._before = self._lowered = 0
        os.register_at_fork(after_in_child=self._restore_in_child)

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._before, hard = resource.getrlimit(resource.RLIMIT_CORE)
                has_room = not 0 <= self._before < _TOO_FEW_BYTES  # no limit is negative
                self._lowered = _TOO_FEW_BYTES if has_room and hip_loaded() else 0
                resource.setrlimit(resource.RLIMIT_CORE, (self._lowered, hard))
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._holders == 1:
                self._restore()
            self._holders = max(0, self._holders - 1)

    def _restore(self) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_CORE)
        if soft == self._lowered:
            with suppress(ValueError):  # the program has lowered the hard limit since
                resource.setrlimit(resource.RLIMIT_CORE, (self._before, hard))

    def _restore_in_child(self) -> None:
        if self._holders:
            self._restore()
        self._lock, self._holders = threading.Lock(), 0


disabled_by_limit = _CoreLimit()
