"""Shows that work is held, with no sleep."""

from tests.kit import ONE


async def round_trips(kit):
    """After these, the backend's thread has looked at every stream more than once."""
    async with kit.device.open_stream() as other:
        for _ in range(3):
            await other.run(kit["nothing"], **ONE)


async def still_waiting(kit, *futures):
    await round_trips(kit)
    return not any(future.done() for future in futures)
