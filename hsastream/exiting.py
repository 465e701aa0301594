"""Keeps the process from ending under a compile.

A cancelled compile goes on in a daemon thread. Python does not wait for those, and the compiler's
library would free its own tables beneath it.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from hsastream.errors import CompileError


class _Compiles:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed, self._count, self._ending = threading.Condition(), 0, False

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        with self._changed:
            if self._ending and threading.current_thread().daemon:
                raise CompileError("the process is ending")
            self._count += 1
        try:
            yield
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def end(self) -> None:
        with self._changed:
            self._ending = True
            self._changed.wait_for(lambda: not self._count)


_compiles = _Compiles()
delaying_exit = _compiles.one
atexit.register(_compiles.end)
os.register_at_fork(after_in_child=_compiles.reset)
