"""What a protocol hands to the stream, whatever the backend. `position` names the launch."""

from collections.abc import Callable
from typing import NamedTuple

CALL_WORDS = 6
CALL_FAILED = -1  # what `hs_call` returns when no handler gave a result


class Print(NamedTuple):
    """One printf call of one work-item, formatted. The kernel needs no answer."""

    position: int
    text: bytes
    stderr: bool


class Call(NamedTuple):
    """One work-item's `hs_call`. It waits until `answer` is called, once, on the event loop.

    The answer is an unsigned 64-bit word. One that comes after a fault or a close is ignored.
    """

    position: int
    opcode: int
    words: tuple[int, ...]  # as many as the kernel passed, each as a signed 64-bit integer
    answer: Callable[[int], None]


class Abort(NamedTuple):
    """The launch fails with a `KernelFault` when it ends, though its ring did not halt."""

    position: int
    reason: str


Request = Print | Call | Abort
