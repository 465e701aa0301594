"""One case at a time on a device: two would spoil each other's times, checks and data."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

from hsastream import ClosedResourceError, Device, DeviceLost, Signal
from hsastream.native._launch import unwrap
from hsastream.runtime.runtime import Runtime

_held: ContextVar[tuple[Signal, ...]] = ContextVar("turns", default=())


class _Line:
    """The first may run. Each signal goes to 0 as its turn ends, or is given up."""

    def __init__(self, _: Runtime) -> None:
        self.turns: list[Signal] = []


@asynccontextmanager
async def turn(device: Device) -> AsyncIterator[None]:
    """What a user's check starts within a turn goes just ahead of it, as the check is waiting."""
    line, mine, held = unwrap(device).part(_Line).turns, device.signal(), _held.get()
    line.insert(next((at for at, each in enumerate(line) if each in held), len(line)), mine)
    token = _held.set((*held, mine))
    try:
        while place := line.index(mine):
            await line[place - 1].wait()
        yield
    finally:
        line.remove(mine)
        with suppress(ClosedResourceError, DeviceLost):  # which wake the others too
            mine.set(0)
        _held.reset(token)
