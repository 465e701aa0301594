"""Opening a device, serving it, and closing it."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial
from threading import get_ident
from typing import Any

from hsastream.api.device import Device, DeviceState
from hsastream.api.future import future_of
from hsastream.engine.engine import Engine
from hsastream.errors import ArgumentError
from hsastream.log import logger
from hsastream.native._launch import wrap
from hsastream.runtime import loops
from hsastream.runtime.loops import protected
from hsastream.runtime.runtime import Runtime
from hsastream.switches import switched_on

MOST_QUEUES = 64


@contextlib.asynccontextmanager
@protected
async def open_device(
    name: str | None = None,
    *,
    queues: int | None = None,
    grace: float = 2,
    check: bool | None = None,
) -> AsyncIterator[Device]:
    """Opens a device, for ``async with``, under trio or asyncio.

    Leaving the block normally waits for streams that are still open. Any failure that nothing has
    raised is raised here. A lone exception leaves the block unwrapped.

    Args:
      name: ``"hsa"``, ``"cuda"`` or ``"cpu"``, perhaps with an index, as in ``"hsa:1"``. The
        default is ``$HSASTREAM_DEVICE``, else an AMD GPU, else an NVIDIA one, else the CPU.
      queues: How many queues its streams share, from 1 to 64. The default is 8, or fewer if the GPU
        runs fewer at once.
      grace: On closing, the seconds that work gets to finish if its stream left it behind. After
        that it is logged as ``kernel_stuck``, and its memory is leaked rather than freed.
      check: Whether to look for bugs in kernels, such as overruns and races, and raise them as
        `KernelFault`. It is slow. The default is False, unless ``HSASTREAM_CHECK=1`` is set.

    Raises:
      DeviceUnavailable: if there is no such device, or it cannot be used.

    Example::

        async with hs.open_device() as device, device.open_stream() as stream:
            module = await device.compile(source)
            await stream.launch(module["step"], grid=1, block=64)
    """
    loop = loops.current()
    if queues is not None and not (isinstance(queues, int) and 1 <= queues <= MOST_QUEUES):
        raise ArgumentError(f"queues must be from 1 to {MOST_QUEUES}, not {queues!r}")
    if not isinstance(grace, int | float) or not grace >= 0:
        raise ArgumentError(f"grace must be a number of seconds, not {grace!r}")
    if check is None:
        check = switched_on("HSASTREAM_CHECK")
    elif not isinstance(check, bool):
        raise ArgumentError(f"check must be True or False, not {check!r}")
    await loop.checkpoint_if_cancelled()
    start = partial(Engine, name, queues, check, get_ident(), loops.start_thread, future_of)
    engine = await loop.run_in_thread(start, shield=True)
    runtime = Runtime(engine, loop)
    device = wrap(Device, state := DeviceState(runtime, check=check), None)
    state.tensors.device = device
    errors: list[BaseException] = []  # raised at the end, where no nursery can wrap them
    stuck = True
    with _Collecting(errors):
        async with loop.serve(engine.wake_fd, runtime.step) as runtime.spawn:
            with _Collecting(errors):
                logger().debug("device_opened", device=repr(device))
                await loop.checkpoint_if_cancelled()
                yield device
                await _wait_for_open_streams(runtime)
            with _Collecting(errors):
                if not engine.scheduler.forked:
                    await loop.wait_finished(engine.begin_closing(), grace, shield=True)
            if not engine.scheduler.forked:
                while engine.copy_threads.jobs:  # these always end, and their callers insist on it
                    with _Collecting(errors):
                        job = next(iter(engine.copy_threads.jobs))
                        await loop.wait_finished(job, 1, shield=True)
                        engine.step()
                stuck = engine.give_up(grace)
    engine.scheduler.closed = True
    with _Collecting(errors):
        if not engine.scheduler.forked:
            await _release(runtime, stuck, errors)
            logger().debug("device_closed", device=repr(device))
        if loop is loops.ASYNCIO:  # a cancellation that came meanwhile has been kept for now
            await loop.checkpoint_if_cancelled()
    _raise_all(errors, engine.scheduler.unraised(), loop.cancelled)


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
    runtime.scheduler.check_caller()
    for task in runtime.engine.unfinished():
        if not task.order.closed:
            await runtime.wait_finished(task)


async def _release(runtime: Runtime, stuck: bool, errors: list[BaseException]) -> None:
    """Ctrl-C can arrive before the thread starts, and the device must be released all the same."""
    started = []

    def release() -> None:
        started.append(True)
        runtime.engine.release(stuck=stuck)

    runtime.engine.mute()
    while not started:
        try:
            await runtime.loop.run_in_thread(release, shield=True)
        except KeyboardInterrupt as error:
            errors.append(error)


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
