"""Opening a device, the nursery of its service tasks, and closing it safely."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator
from functools import partial
from threading import get_ident
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from hsastream import backends
from hsastream.backends.base import DEFAULT_QUEUES, Backend
from hsastream.device import Device
from hsastream.errors import ArgumentError, DeviceLost, Discarded
from hsastream.log import logger
from hsastream.loop import require_trio
from hsastream.scheduler import faults
from hsastream.scheduler.pool import QueuePool
from hsastream.scheduler.scheduler import Scheduler
from hsastream.scheduler.work import Failure

MOST_QUEUES = 64

_leaked: list[Device] = []  # a kernel that never ended may use all that these hold


def _open(name: str | None, queues: int | None, thread: int) -> tuple[Backend, QueuePool, int]:
    with contextlib.ExitStack() as undo:
        wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        undo.callback(os.close, wake_fd)
        backend = backends.open_backend(name, wake_fd, (queues or DEFAULT_QUEUES) + 1)
        pool = QueuePool(backend, wake_fd, queues or backend.default_queues, thread)
        undo.pop_all()
    return backend, pool, wake_fd


async def _serve(device: Device, scope: trio.CancelScope) -> None:
    with scope:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(device._scheduler.serve)
            nursery.start_soon(device._resources.tidy)
            device._scheduler.nursery = nursery


@contextlib.asynccontextmanager
@enable_ki_protection
async def open_device(
    name: str | None = None, *, queues: int | None = None, grace: float = 2
) -> AsyncIterator[Device]:
    """Opens `name` ("hsa", "cuda", "cpu", "hsa:1"), else `$HSASTREAM_DEVICE`, else the best.

    Streams share up to `queues` queues: by default 8, or fewer if the GPU runs fewer at once. On
    closing, work that its stream left behind gets `grace` seconds to finish; after that it is
    logged, and its memory is leaked rather than freed.
    """
    require_trio()
    if queues is not None and not (isinstance(queues, int) and 1 <= queues <= MOST_QUEUES):
        raise ArgumentError(f"queues must be from 1 to {MOST_QUEUES}, not {queues!r}")
    if not isinstance(grace, int | float) or not grace >= 0:
        raise ArgumentError(f"grace must be a number of seconds, not {grace!r}")
    device = Device(Scheduler(*await trio.to_thread.run_sync(_open, name, queues, get_ident())))
    scheduler, errors = device._scheduler, []
    services = trio.CancelScope(shield=True)  # kernels are answered while the program is cancelled
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_serve, device, services)
        logger().debug("device_opened", device=repr(device))
        try:
            while scheduler.nursery is None:
                await trio.lowlevel.checkpoint()
            yield device
            await _wait_for_open_streams(scheduler)
        except BaseException as error:
            errors.append(error)  # raised outside the nursery, which would wrap it
        nursery.cancel_scope.shield = True
        try:
            with trio.CancelScope(shield=True):
                await _close(device, grace, services)
        except KeyboardInterrupt as error:
            errors.append(error)
    _raise_all(errors, scheduler.unraised())


async def _wait_for_open_streams(scheduler: Scheduler) -> None:
    """Streams that were used without `async with` close as if normally."""
    scheduler.check_caller()
    for work in scheduler.unfinished():
        lane = work._lane
        if lane is not None and not lane.closed:
            await work._wait_finished()


async def _close(device: Device, grace: float, services: trio.CancelScope) -> None:
    scheduler = device._scheduler
    scheduler.closed = True
    if scheduler.forked:
        services.cancel()
        return
    try:
        users = [queue.user for queue in scheduler.queues.all]
        for lane in {*users, *(work._lane for work in scheduler.unfinished())}:
            if lane is not None:
                lane.close(discard=True)
        with trio.move_on_after(grace):
            for work in scheduler.unfinished():
                await work._wait_finished()
            while scheduler.offloaded:
                await next(iter(scheduler.offloaded))._wait_finished()
    finally:
        services.cancel()
        await trio.to_thread.run_sync(partial(_release, device, stuck=_give_up(scheduler, grace)))
        logger().debug("device_closed", device=repr(device))


def _give_up(scheduler: Scheduler, grace: float) -> bool:
    """Fails all that is left. Returns whether the device may still be using its memory."""
    scheduler.queues.reap()
    stuck = faults.running(scheduler)
    for work in stuck:
        logger().warning("kernel_stuck", work=faults.describe(work), grace=grace, memory="leaked")
    busy = any(queue.works for queue in scheduler.queues.all) or bool(scheduler.offloaded)
    kind = DeviceLost if busy else Discarded
    faults.fail_everything(scheduler, Failure.known(kind("the device closed before this finished")))
    trio.lowlevel.notify_closing(scheduler.wake_fd)
    return busy or scheduler.lost is not None


def _release(device: Device, *, stuck: bool) -> None:
    scheduler = device._scheduler
    if stuck:
        _leaked.append(device)
    else:
        device._resources.close()
    scheduler.queues.close(stuck=stuck)
    wake_fd, scheduler.wake_fd = scheduler.wake_fd, -1
    os.close(wake_fd)


def _raise_all(errors: list[Any], unraised: list[BaseException]) -> None:
    """A failure outranks a cancellation, which will come again at the next checkpoint."""
    if unraised := [error for error in unraised if not any(error is known for known in errors)]:
        errors[:] = [error for error in errors if not isinstance(error, trio.Cancelled)] + unraised
    try:
        if len(errors) > 1:
            raise BaseExceptionGroup("several errors while the device was open", errors[:])
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # the traceback refers to this list
