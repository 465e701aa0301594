"""A place in a HIP stream, for which a thread can wait without calling HIP.

An event would not do. Waiting for one looks at the stream that recorded it, which by then may be
destroyed, or be capturing: HIP 6 then spoils that capture, in any mode.
"""

import ctypes
import time
from ctypes import c_long, c_uint64

from hsastream.backends.hsa.hip_runtime import Hip, handle

_libc = ctypes.CDLL(None)
_unreached: set["Mark"] = set()  # HIP will write to these


class Mark:
    def __init__(self, hip: Hip, stream: int) -> None:
        """The device is current."""
        self._semaphore = (c_uint64 * 16)()  # larger than any C library's sem_t
        _libc.sem_init(self._semaphore, 0, 0)
        with hip.recorded(stream):  # for its fence
            _unreached.add(self)
            # A function in Python would hold up the stream for as long as anyone held the GIL.
            hip.call("hipLaunchHostFunc", handle(stream), _libc.sem_post, self._semaphore)

    def wait(self, seconds: int) -> bool:
        """Blocking. True, once, when the stream has got there. A signal may end it early."""
        deadline = (c_long * 2)(*divmod(time.time_ns() + seconds * 10**9, 10**9))
        if _libc.sem_timedwait(self._semaphore, deadline):
            return False
        _unreached.discard(self)
        return True
