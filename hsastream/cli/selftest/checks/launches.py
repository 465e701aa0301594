"""Geometry, arguments, shared memory, and more launches than a queue holds."""

import numpy as np

import hsastream as hs
from hsastream.cli.selftest.trial import Trial, expect, noise

_CHAIN = 3000
_GRAPH = 8


async def check(trial: Trial) -> str:
    async with trial.open() as device, device.open_stream() as stream:
        module = await trial.compile(device)

        trial.step("launching a grid of three dimensions")
        z, y, x = np.indices((2 * 2, 3 * 4, 5 * 8))
        places = device.zeros(x.shape, np.uint32)
        await stream.launch(module["coordinates"], places, grid=(5, 3, 2), block=(8, 4, 2))
        expect("coordinates", await places.download(), x | y << 8 | z << 16)

        trial.step("passing arguments of each size")
        out, scalars, pair = device.zeros(6, np.float64), (-5, 0.1, -300, 1 << 40), (7, 2.5)
        await stream.launch(module["arguments"], out, *scalars, pair, grid=1, block=1)
        expect("arguments", await out.download(), [*scalars, *pair])

        trial.step("using shared memory, a barrier and atomics")
        rows = noise(8 * 256).reshape(8, 256)
        values, total = await device.upload(rows), device.zeros(1, np.uint32)
        kernel = module["reverse_groups"]
        await stream.launch(kernel, values, total, grid=8, block=256, shared=rows[0].nbytes)
        expect("shared memory", await values.download(), rows[:, ::-1])
        expect("atomic sum", await total.download(), rows.sum(dtype=np.uint32))

        trial.step("running a chain of launches, and a graph")
        wanted = noise(50)
        values, advance, grid = await device.upload(wanted), module["advance"], hs.cover(50)
        for salt in range(_CHAIN):
            await stream.launch(advance, values, salt, 50, grid=grid, block=64)
        graph = device.graph([advance.bind(values, salt, 50, grid=grid) for salt in range(_GRAPH)])
        for _ in range(2):
            await stream.launch(graph)
        for salt in [*range(_CHAIN), *range(_GRAPH), *range(_GRAPH)]:
            wanted = wanted * np.uint32(3) + np.uint32(salt)
        expect("chain", await values.download(), wanted)
    return f"grids, arguments, shared memory, a chain of {_CHAIN:,}, a graph"
