"""Keeps the process from ending under a daemon thread that is in a vendor's library.

Python does not wait for those, and the library would free its own tables beneath it. A cancelled
compile goes on in one, and so does the release of a device that was closed while stuck.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from hsastream.errors import Error


class _Calls:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed, self._count, self._ending = threading.Condition(), 0, False

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        with self._changed:
            if self._ending and threading.current_thread().daemon:
                raise Error("the process is ending")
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


_calls = _Calls()
delaying_exit = _calls.one
atexit.register(_calls.end)
os.register_at_fork(after_in_child=_calls.reset)
