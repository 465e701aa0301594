"""What a GPU's backend supplies for the direct call, which opens no device and has no ring.

Its package exports `open_driver(index) -> VendorDriver`, which raises `DeviceUnavailable`. The
index is the vendor's own, as in a tensor's DLPack device. Any thread may call any method. None
spoils a graph that is being captured, and each leaves the thread's current device as it was.
"""

from abc import ABC, abstractmethod

from hsastream.backends.base import Limits, Program
from hsastream.compiler.base import Compiler, Image
from hsastream.errors import Error


class VendorDriver(ABC):
    """One GPU, as the other libraries of the process reach it. It lasts as long as the process."""

    limits: Limits
    compiler: Compiler  # whose printf and assert are the vendor's own
    checking_options: tuple[str, ...] = ()
    launcher: int  # the address of an `hs_launcher`, of `native/core/launcher.h`

    @abstractmethod
    def load(self, image: Image) -> Program:
        """It is never unloaded, as a captured graph may use it. Raises `LoadError`.

        An entry's template is for the launcher. Its `rpc` has PRINTS if it calls printf, but not
        for an assert alone, and CALLS if it calls `hs_call`.
        """

    @abstractmethod
    def error(self, status: int, kernel: str) -> Error:
        """What to raise for a status of the launcher's."""

    @abstractmethod
    def capturing(self, stream: int) -> bool:
        """Whether the stream is being captured into a graph."""

    @abstractmethod
    def follow(self, stream: int, other: int) -> None:
        """Makes the stream wait for what the other has now."""

    @abstractmethod
    def finish(self, stream: int, kernel: str) -> None:
        """Waits for the stream and writes out what it printed. Raises `KernelFault`."""
