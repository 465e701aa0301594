"""The event loops that hsastream runs on: trio and asyncio."""

from asyncio import get_running_loop
from collections.abc import Awaitable

from trio.lowlevel import enable_ki_protection, in_trio_task, start_thread_soon

from hsastream.loops.asyncio import AsyncioLoop
from hsastream.loops.base import Loop
from hsastream.loops.trio import TrioLoop

__all__ = [
    "ASYNCIO",
    "TRIO",
    "check_either",
    "current",
    "protected",
    "running_asyncio_loop",
    "start_thread",
]

TRIO, ASYNCIO = TrioLoop(), AsyncioLoop()

# Under trio, Ctrl-C waits until such a function has returned or reached a checkpoint.
protected = enable_ki_protection


def running_asyncio_loop() -> object:
    try:
        return get_running_loop()
    except RuntimeError:
        return None


def current() -> Loop:
    """The caller's. trio is asked first, as it may be a guest of an asyncio loop."""
    if in_trio_task():
        return TRIO
    if running_asyncio_loop() is None:
        raise RuntimeError("hsastream runs in trio or asyncio: use trio.run or asyncio.run")
    return ASYNCIO


def check_either() -> Awaitable[None]:
    """Checks for cancellation, where an asyncio loop is known to run."""
    return (TRIO if in_trio_task() else ASYNCIO).checkpoint_if_cancelled()


def start_thread(function: object, deliver: object) -> None:
    """trio's cache of threads needs no running loop, so it serves both."""
    start_thread_soon(function, deliver, name="hsastream worker")  # type: ignore[arg-type]
