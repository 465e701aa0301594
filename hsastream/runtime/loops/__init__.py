"""The event loops that hsastream runs on: trio and asyncio."""

from asyncio import AbstractEventLoop, current_task, get_running_loop, sleep
from collections.abc import Awaitable, Callable

from trio.lowlevel import enable_ki_protection, in_trio_task, start_thread_soon

from hsastream.runtime.loops.asyncio import AsyncioLoop
from hsastream.runtime.loops.base import Loop
from hsastream.runtime.loops.trio import TrioLoop

__all__ = [
    "ASYNCIO",
    "TRIO",
    "cancellation_check",
    "current",
    "protected",
    "running_asyncio_loop",
    "start_thread",
]

TRIO, ASYNCIO = TrioLoop(), AsyncioLoop()

# Under trio, Ctrl-C waits until such a function has returned or reached a checkpoint.
protected = enable_ki_protection


def running_asyncio_loop() -> AbstractEventLoop | None:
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


def cancellation_check(home: Loop) -> Callable[[], Awaitable[None]]:
    """The cheapest `checkpoint_if_cancelled` that suits every caller of a device opened here.

    Only where trio is asyncio's guest, or may become it, can callers be on either loop.
    """
    if (host := running_asyncio_loop()) is None:
        return home.checkpoint_if_cancelled

    async def asyncio_first() -> None:
        if (task := current_task(host)) is None:  # a guest runs in callbacks, not in a task
            if in_trio_task():
                await TRIO.checkpoint_if_cancelled()
        elif task.cancelling():
            await sleep(0)

    return asyncio_first if home is ASYNCIO else lambda: current().checkpoint_if_cancelled()


def start_thread(function: object, deliver: object) -> None:
    """trio's cache of threads needs no running loop, so it serves both."""
    start_thread_soon(function, deliver, name="hsastream worker")  # type: ignore[arg-type]
