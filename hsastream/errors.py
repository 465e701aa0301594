"""The errors. Each says what was expected, what was given and what to do."""

from typing import Any


class Error(Exception):
    """The base of every hsastream error."""


class ArgumentError(Error):
    """An argument does not fit the kernel's parameter, or the call."""


class GeometryError(Error):
    """The grid, block or shared memory does not fit the kernel or the device."""


class CompileError(Error):
    """The source did not compile. The message holds the compiler's log."""


class LoadError(Error):
    """A binary is damaged, is for another device, or lacks the name asked for."""


class OutOfMemory(Error, MemoryError):
    """The device has no room for an allocation."""


class DeviceUnavailable(Error):
    """The device is not there, or cannot be used."""


class DeviceLost(Error):
    """The device suffered a fault that it cannot recover from."""


class Discarded(Error):
    """The work never ran, because its stream closed under cancellation or an exception."""


class KernelFault(Error):
    """A launch failed on the device.

    `kernel` and `stream` name it. Where several launches were running and the device does not say
    which failed, they are None, and `candidates` has the futures of those launches.
    """

    kernel: Any = None
    stream: Any = None
    candidates: tuple[Any, ...] = ()
