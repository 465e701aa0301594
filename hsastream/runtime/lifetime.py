"""Opening a device, serving it, and closing it."""

import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from threading import get_ident
from typing import Any

from hsastream.engine.engine import Engine
from hsastream.engine.task import Task
from hsastream.log import logger
from hsastream.runtime import loops
from hsastream.runtime.loops import protected
from hsastream.runtime.loops.base import Loop
from hsastream.runtime.runtime import Runtime


@contextlib.asynccontextmanager
@protected
async def running(
    name: str | None,
    queues: int | None,
    grace: float,
    check: bool,
    future_of: Callable[[Task], object],
) -> AsyncIterator[Runtime]:
    """Any failure that nothing has raised is raised on leaving. A lone one is not wrapped."""
    loop = loops.current()
    await loop.checkpoint_if_cancelled()
    start = partial(Engine, name, queues, check, get_ident(), loops.start_thread)
    engine = await _open(loop, start)
    runtime = Runtime(engine, loop, future_of, grace)
    errors: list[BaseException] = []  # raised at the end, where no nursery can wrap them
    stuck = True
    with _Collecting(errors):
        async with loop.serve(engine.wake_fd, runtime.step) as runtime.spawn:
            with _Collecting(errors):
                logger().debug("device_opened", device=repr(engine))
                await loop.checkpoint_if_cancelled()
                yield runtime
                await _wait_for_open_streams(runtime)
            with _Collecting(errors):
                if not engine.forked:
                    await loop.wait_finished(engine.begin_closing(), grace, shield=True)
            if not engine.forked:
                stuck = engine.give_up(grace)
    engine.closed = True
    with _Collecting(errors):
        if not engine.forked:
            await _release(loop, engine, stuck, errors)
            logger().debug("device_closed", device=repr(engine))
    _raise_all(errors, engine.unraised(), loop.cancelled)


async def _open(loop: Loop, start: Callable[[], Engine]) -> Engine:
    """A device that opens for a caller who has been cancelled is released again."""
    opened: list[Engine] = []
    errors: list[BaseException] = []
    with _Collecting(errors):
        await loop.run_in_thread(lambda: opened.append(start()), shield=True)
    if errors and opened:
        opened[0].closed = True
        await _release(loop, opened[0], False, errors)
    _raise_all(errors, [], loop.cancelled)
    return opened[0]


class _Collecting:
    """Catches any exception. A generator would keep it, and so the caller's frames, in a cycle."""

    def __init__(self, errors: list[BaseException]) -> None:
        self._errors = errors

    def __enter__(self) -> None:
        pass

    @protected
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is not None:
            self._errors.append(error)
        return True


async def _wait_for_open_streams(runtime: Runtime) -> None:
    """Streams that were used without `async with` close as if normally."""
    runtime.engine.check_caller()
    runtime.engine.queues.reap()
    for task in runtime.engine.unfinished():
        if not task.order.closed:
            await runtime.wait_finished(task)


async def _release(loop: Loop, engine: Engine, stuck: bool, errors: list[BaseException]) -> None:
    """Ctrl-C can arrive before the thread starts, and the device must be released all the same."""
    started = []

    def release() -> None:
        started.append(True)
        engine.release(stuck=stuck)

    engine.mute()
    while not started:
        try:
            await loop.run_in_thread(release, shield=True)
        except (KeyboardInterrupt, loop.cancelled) as error:
            errors.append(error)
        except (RuntimeError, MemoryError):
            if started:
                raise
            release()  # there is no thread to be had


def _raise_all(
    errors: list[Any], unraised: list[BaseException], cancelled: type[BaseException]
) -> None:
    """Any other error outranks a cancellation."""
    errors += [error for error in unraised if not any(error is known for known in errors)]
    errors[:] = [error for error in errors if not isinstance(error, cancelled)] or errors[:1]
    try:
        if len(errors) > 1:
            raise BaseExceptionGroup("several errors while the device was open", errors[:])
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # the traceback refers to this list
