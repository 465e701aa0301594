"""Every call checks for cancellation. Letting other tasks run costs several launches, so is rarer.

These are closures, as each call of a method would cost a twentieth of a launch.
"""

from asyncio import current_task
from collections.abc import Awaitable, Callable

from trio.lowlevel import in_trio_task

from hsastream.runtime import loops

CALLS_PER_YIELD = 64

Pace = Callable[[], Awaitable[None] | None]


def pacer(breathe: Pace) -> tuple[Pace, Callable[[], None]]:
    """Gives `pace`, whose result is to be awaited unless it is None, and `yielded`.

    Only where trio is asyncio's guest, or may become it, can callers be on either loop.
    """
    host, left = loops.running_asyncio_loop(), CALLS_PER_YIELD
    check_trio = loops.TRIO.checkpoint_if_cancelled

    def yielded() -> None:
        nonlocal left
        left = CALLS_PER_YIELD

    def trio_alone() -> Awaitable[None] | None:
        nonlocal left
        left -= 1
        return check_trio() if left > 0 else breathe()

    def either() -> Awaitable[None] | None:
        nonlocal left
        left -= 1
        if left <= 0:
            return breathe()
        if (task := current_task(host)) is not None:
            return loops.ASYNCIO.checkpoint() if task.cancelling() else None
        return check_trio() if in_trio_task() else None

    return trio_alone if host is None else either, yielded
