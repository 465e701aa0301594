"""Copies and fills in each direction, at sizes that take each route."""

import numpy as np

from hsastream.cli.selftest.trial import Trial, expect, noise

_SIZES = (1, 255, 16 << 10, (16 << 10) + 1, (128 << 10) + 3, (1 << 20) + 5, (20 << 20) + 7)
_MARGIN, _BLANK, _FILL = 3, 0xEE, 0x5A


async def check(trial: Trial) -> str:
    async with trial.open() as device, device.open_stream() as stream:
        await trial.compile(device)  # small copies may be kernels only once a module is loaded
        for size in _SIZES:
            data = noise(size // 4 + 1, size).view(np.uint8)[:size]
            inner = slice(_MARGIN, _MARGIN + size)
            wanted = np.pad(data, _MARGIN, constant_values=_BLANK)
            first, second = (device.empty(wanted.size, np.uint8) for _ in range(2))
            pinned, back = (device.empty(wanted.size, np.uint8, "host") for _ in range(2))
            source = None
            for route, target in {
                "from an array": first,
                "within the device": second,
                "to pinned memory": pinned,
                "within pinned memory": back,
                "from pinned memory": first,
            }.items():
                trial.step(f"copying {size:,} bytes {route}")
                await stream.fill(target, _BLANK)
                await stream.copy(target[inner], data if source is None else source[inner])
                expect("copy", await target.download(), wanted)
                source = target

            trial.step(f"filling {size:,} bytes")
            await stream.fill(first[inner], _FILL)
            wanted[inner] = _FILL
            expect("fill", await first.download(), wanted)
            doubles = device.empty(size // 8 + 1, np.float64)
            await stream.fill(doubles, 0.1)
            expect("fill of doubles", await doubles.download(), 0.1)
    return f"each direction and fills, from 1 byte to {_SIZES[-1] >> 20} MiB"
