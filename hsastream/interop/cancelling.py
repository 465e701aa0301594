"""Ends cancelled work on tensors, since their library will not wait for it.

Work that has started gets the device's `grace` to finish, and is then stopped. If it cannot be, the
caller gets an error, because a deadline would swallow the cancellation and go on to use the tensor.
"""

import contextlib
import time
from collections.abc import Callable

from hsastream.engine.blame import describe_running
from hsastream.engine.queues import RECALL_SECONDS
from hsastream.engine.rpc import session_of
from hsastream.engine.task import QUEUED, WAITING, Task
from hsastream.errors import Discarded, StillRunning
from hsastream.log import logger
from hsastream.runtime.loops import is_ctrl_c, protected
from hsastream.runtime.runtime import Runtime

_STOPPING_SECONDS = 1.0  # for which we try to stop a kernel
_RETRY_SECONDS = 0.001


def _parts_until(last: Task, after: int) -> list[Task]:
    """The unfinished Tasks of its stream that follow this serial, up to and with the last."""
    tasks = last.order.engine.unfinished()
    return [
        each for each in tasks if each.order is last.order if after < each.serial <= last.serial
    ]


def started_parts(last: Task, after: int) -> list[Task]:
    """As `_parts_until`, without those that are still in the backlog."""
    return [part for part in _parts_until(last, after) if part.state != WAITING]


@protected
async def outlast(
    runtime: Runtime, last: Task, after: int, followed: Callable[[], bool], cause: BaseException
) -> None:
    """For a caller that is about to raise `cause`. `followed` says if the library can go on."""
    if isinstance(cause, GeneratorExit) or followed():
        return
    brief = min(RECALL_SECONDS, runtime.grace)
    await _wait(runtime, last, brief)
    _refuse_calls(_parts_until(last, after))
    await _wait(runtime, last, runtime.grace - brief)
    if followed():
        return
    order, running = last.order, await _stop(runtime, last, after)
    if is_ctrl_c(cause):
        if order.failure is not None and isinstance(order.failure.error, Discarded):
            order.failure.forget()  # or the closing device would raise it, and hide the Ctrl-C
    elif running:
        raise StillRunning(
            f"{describe_running(running[0])} was cancelled {runtime.grace} s ago, but cannot be "
            "stopped and still uses a tensor: leave that alone until the stream is idle, or give "
            "open_device a longer grace="
        )


async def _stop(runtime: Runtime, last: Task, after: int) -> list[Task]:
    """Returns the parts that may still touch a tensor."""
    for part in _parts_until(last, after):
        if part.state == WAITING:
            part.order.fail(part, part.order.cut_short("a graph"))
    runtime.engine.settle()
    if running := _on_tensors(last, after):
        logger().warning("kernel_stuck", work=describe_running(running[0]), grace=runtime.grace)
    deadline = time.monotonic() + _STOPPING_SECONDS
    while running and _interrupt(running) and time.monotonic() < deadline:
        await _wait(runtime, running[0], _RETRY_SECONDS)
        running = _on_tensors(last, after)
    return running


async def _wait(runtime: Runtime, task: Task, seconds: float) -> None:
    loop = runtime.caller()
    with contextlib.suppress(loop.cancelled):  # again, on asyncio: the caller raises one
        await loop.wait_finished(task, seconds, shield=True)


def _on_tensors(last: Task, after: int) -> list[Task]:
    """A launch that has left its ring may have output yet to deliver, but touches nothing."""
    started = started_parts(last, after)
    return [part for part in started if part.op.borrows if part.state == QUEUED or not part.session]


def _refuse_calls(parts: list[Task]) -> None:
    for part in parts:
        if part.state == QUEUED and part.op.rpc:  # it may wait for a handler, now or later
            session = session_of(part.order.engine, part)
            session.hooks.refuse(session)


def _interrupt(parts: list[Task]) -> bool:
    """Whether it is worth trying again."""
    _refuse_calls(parts)
    return all(
        part.state == QUEUED and part.queue.consumer.interrupt(part.first, part.position)
        for part in parts
    )
