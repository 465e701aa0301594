"""The event loops that hsastream runs on: trio and asyncio."""

import signal
from asyncio import AbstractEventLoop, current_task, events
from collections.abc import Callable

from trio.lowlevel import enable_ki_protection, in_trio_task, start_thread_soon

from hsastream.runtime.loops.asyncio import AsyncioLoop
from hsastream.runtime.loops.base import Loop
from hsastream.runtime.loops.trio import TrioLoop

__all__ = [
    "ASYNCIO",
    "TRIO",
    "as_failure",
    "current",
    "home_check",
    "is_cancellation",
    "is_ctrl_c",
    "protected",
    "running_asyncio_loop",
    "start_thread",
]

TRIO, ASYNCIO = TrioLoop(), AsyncioLoop()

# Under trio, Ctrl-C waits until such a function has returned or reached a checkpoint.
protected = enable_ki_protection


# Despite its name it is in `asyncio.__all__`. It gives None where `get_running_loop` raises.
running_asyncio_loop: Callable[[], AbstractEventLoop | None] = events._get_running_loop  # noqa: SLF001


def current() -> Loop:
    """The caller's. trio is asked first, as it may be a guest of an asyncio loop."""
    if in_trio_task():
        return TRIO
    if running_asyncio_loop() is None:
        raise RuntimeError("hsastream runs in trio or asyncio: use trio.run or asyncio.run")
    return ASYNCIO


def home_check(home: Loop) -> Callable[[], bool]:
    """The cheapest test that a caller on this thread is on the very loop that is running now."""
    host = running_asyncio_loop()
    if home is ASYNCIO:
        return lambda: current_task(host) is not None  # a trio guest runs in callbacks, in no task
    return (
        in_trio_task if host is None else lambda: running_asyncio_loop() is host and in_trio_task()
    )


def is_cancellation(error: BaseException) -> bool:
    """Whether a task that raised it would seem to have been cancelled or closed, on either loop."""
    kinds = (TRIO.cancelled, ASYNCIO.cancelled, GeneratorExit)
    return BaseExceptionGroup("", [error]).subgroup(kinds) is not None


def is_ctrl_c(error: BaseException) -> bool:
    """`asyncio.run` makes a cancellation of Ctrl-C, and only its signal handler knows that."""
    runner = getattr(getattr(signal.getsignal(signal.SIGINT), "func", None), "__self__", None)
    return isinstance(error, KeyboardInterrupt) or bool(getattr(runner, "_interrupt_count", 0))


def as_failure(error: BaseException, who: object) -> BaseException:
    """What to raise to those who wait for a user's function, which has raised this."""
    if not is_cancellation(error):
        return error
    failure = RuntimeError(f"{who} was cancelled from elsewhere: {error!r}")
    failure.__cause__ = error
    return failure


def start_thread(function: object, deliver: object) -> None:
    """trio's cache of threads needs no running loop, so it serves both."""
    start_thread_soon(function, deliver, name="hsastream worker")  # type: ignore[arg-type]
