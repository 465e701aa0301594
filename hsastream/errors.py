"""The errors. Each says what was expected, what was given and what to do."""

from typing import Any

# These two are trio's own, so that trio code can catch them as it does everywhere else.
from trio import ClosedResourceError as ClosedResourceError
from trio import WouldBlock as WouldBlock


class Error(Exception):
    """The base of every hsastream error."""


class ArgumentError(Error):
    """An argument does not fit the kernel's parameter, or the call.

    Nothing was queued, and the stream is still usable.
    """


class GeometryError(Error):
    """The grid, block or shared memory does not fit the kernel or the device.

    Nothing was queued, and the stream is still usable.
    """


class CompileError(Error):
    """The source did not compile.

    The message holds the compiler's log, in which source given as text is ``kernel.hip``.
    """


class LoadError(Error):
    """A binary or a saved report cannot be used, or lacks the name asked for."""


class OutOfMemory(Error, MemoryError):
    """The device has no room for an allocation."""


class DeviceUnavailable(Error):
    """The device is not there, or cannot be used."""


class DeviceLost(Error):
    """The device suffered a fault that it cannot recover from. It stays lost in this process."""


class Discarded(Error):
    """The work did not finish: it, or work that it needed, was dropped or cut short.

    A stream drops its backlog when it closes under cancellation or an exception.
    """


class StillRunning(Error):
    """Work on a tensor was cancelled, but outlasted the device's `grace` and cannot be stopped.

    It takes the cancellation's place, as the tensor's library would not wait for that work. Leave
    the tensor alone until ``await stream.wait_idle()`` has returned.
    """


class KernelFault(Error):
    """A launch failed on the device.

    Attributes:
      kernel: The `Kernel` that failed. It is set when all the candidates agree, and else is None.
      stream: The `Stream` that launched it, likewise set when all the candidates agree.
      candidates: The futures of the launches that may be at fault. There are several where the
        device cannot say which failed, as among launches that ``cuda`` ran as one batch.
    """

    kernel: Any = None
    stream: Any = None
    candidates: tuple[Any, ...] = ()
