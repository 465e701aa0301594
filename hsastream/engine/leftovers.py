"""Releases a device that was closed while its work still ran, once that work has ended."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hsastream.backends.base import DeviceInfo
from hsastream.errors import Error
from hsastream.exiting import delaying_exit
from hsastream.log import logger

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine

_FIRST_PAUSE, _LAST_PAUSE = 0.05, 1.0  # seconds between two looks

active: list[DeviceInfo] = []  # once for each engine that may be running kernels
_kept: set[Engine] = set()


def keep(engine: Engine) -> None:
    """Nothing that it holds is freed for now, and if it is lost, nothing ever is."""
    _kept.add(engine)
    if engine.lost is None:
        thread = threading.Thread(None, _release, "hsastream worker", (engine,), daemon=True)
        with contextlib.suppress(RuntimeError, MemoryError):  # there is no thread to be had
            thread.start()


def _release(engine: Engine) -> None:
    backend, workers = engine.backend, (engine.driver_threads, engine.foreign_threads)
    try:
        _poll(lambda: not any(each.running for each in workers) and backend.has_stopped())
        active.remove(backend.info)
        with delaying_exit():
            engine.in_use.clear()
        # For the rest, such a driver would lock everyone out until another device's kernels ended.
        if backend.releases_when_idle:
            with delaying_exit():
                engine.resources.pool.close(["device"])
            _poll(lambda: backend.info not in active)
        with delaying_exit():
            engine.free_all()
    except Error as error:  # no caller is left to raise it to
        logger().debug("device_not_released", device=repr(engine), reason=str(error))
    else:
        _kept.remove(engine)
        logger().debug("device_released", device=repr(engine))


def _poll(condition: Callable[[], bool]) -> None:
    """It sleeps first, so that a fault of a kernel that was just cut short is seen."""
    pause = _FIRST_PAUSE
    while True:
        time.sleep(pause)
        with delaying_exit():
            if condition():
                return
        pause = min(2 * pause, _LAST_PAUSE)
