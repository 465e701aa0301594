"""Looks for stale data. Each round sends new values through buffers that caches have just held."""

import itertools

import numpy as np
import trio

import hsastream as hs
from hsastream.cli.selftest.trial import Trial, Words, expect, mirror, mirrored, noise

# In words. Copies of the first two are kernels, and those of the last use a copy engine.
_SIZES = (64, 4 << 10, 40 << 10, 257 << 10)
_LEAST_ROUNDS = 2  # the first only fills the caches


class _Relay:
    """Passes values between kernels, copies and the host, on two streams by turns."""

    def __init__(self, module: hs.Module, streams: list[hs.Stream], size: int) -> None:
        self.module, self.streams = module, itertools.cycle(streams)
        self.x, self.y = (module.device.empty(size, np.uint32) for _ in range(2))
        self.inbox, self.outbox = (module.device.empty(size, np.uint32, "host") for _ in range(2))

    async def _kernel(self, out: hs.Buffer, source: hs.Buffer, held: Words, salt: int) -> Words:
        await mirror(self.module, next(self.streams), out, source, salt)
        return mirrored(held, salt)

    async def round(self, number: int) -> None:
        x, y, inbox, outbox = self.x, self.y, self.inbox, self.outbox
        values, where = noise(x.size, number), f"round {number} of {x.nbytes:,} bytes"

        await next(self.streams).copy(x, values)
        values = await self._kernel(y, x, values, number)
        values = await self._kernel(x, y, values, number)
        expect(f"upload > kernel > kernel > download, {where}", await x.download(), values)

        np.asarray(inbox)[:] = values
        values = await self._kernel(x, inbox, values, number)
        await next(self.streams).copy(y, x)
        values = await self._kernel(outbox, y, values, number)
        await outbox.wait_idle()
        expect(f"host > kernel > copy > kernel > host, {where}", np.asarray(outbox), values)

        half = x.size // 2
        await next(self.streams).copy(y, outbox)
        await next(self.streams).fill(y[:half], number)
        values[:half] = number
        values = await self._kernel(x, y, values, number)
        await (await next(self.streams).copy(inbox, x))
        expect(f"host > copy and fill > kernel > copy > host, {where}", np.asarray(inbox), values)


async def check(trial: Trial) -> str:
    rounds = 0

    async def keep_relaying(module: hs.Module, size: int, until: float) -> None:
        nonlocal rounds
        async with module.device.open_stream() as one, module.device.open_stream() as other:
            relay, number = _Relay(module, [one, other], size), 0
            while number < _LEAST_ROUNDS or trio.current_time() < until:
                await relay.round(number := number + 1)
        rounds += number

    async with trial.open() as device:
        module = await trial.compile(device)
        trial.step("passing data between streams")
        async with trio.open_nursery() as nursery:
            for size in _SIZES:
                until = trio.current_time() + trial.load_seconds
                nursery.start_soon(keep_relaying, module, size, until)
    return f"nothing stale in {rounds:,} rounds on {2 * len(_SIZES)} streams"
