"""What a stream's print hook gets."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, final

from hsastream.api.future import Future
from hsastream.api.kernel import Kernel
from hsastream.errors import ArgumentError
from hsastream.runtime.hooks import Printer

if TYPE_CHECKING:
    from hsastream.api.stream import Stream


@final
class Message(NamedTuple):
    """One printf call of one work-item, as a stream's ``on_print`` gets it.

    Attributes:
      text: What was printed, decoded as UTF-8.
      stream: The `Stream` that launched the kernel.
      kernel: The kernel that printed it.
      stderr: Whether it was meant for standard error, as a failed ``assert`` is.
    """

    text: str
    stream: Stream
    kernel: Kernel
    stderr: bool


PrintHook = Callable[[Message], object]


def printer(on_print: PrintHook) -> Printer:
    if not callable(on_print):
        raise ArgumentError(f"on_print must be a function of one message, not {on_print!r}")

    def call(text: str, stream: Stream, kernel: Kernel, stderr: bool) -> object:
        result = on_print(Message(text, stream, kernel, stderr))
        return None if type(result) is Future else result  # a hook cannot wait for its device

    return call
