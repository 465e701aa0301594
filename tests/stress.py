"""`python -m tests.stress`: launches under random cancellation, and many opens and closes."""

import argparse
import contextlib
import ctypes
import gc
import itertools
import os
import random
import time
from pathlib import Path

import anyio
import numpy as np

import hsastream as hs
from tests import loops
from tests.kit import ONE, open_kit, thread_names

ALLOWED_GROWTH = 10 << 20


def resources():
    """Threads, descriptors and resident bytes. Idle workers and copiers leave by themselves."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # what the allocator keeps in hand is no growth
    threads = sum(
        not name.startswith(("Trio thread", "hsastream work", "hsastream-copy"))
        for name in thread_names()
    )
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return threads, len(list(Path("/proc/self/fd").iterdir())), resident


async def _launcher(kit, counts, accepted, numbers, chance):
    """Cancels single launches, waits, and whole streams with their backlog."""
    tally, device = kit["tally"], kit.device
    while share := list(itertools.islice(numbers, 500)):
        futures = []
        async with loops.cancel_scope() as whole:
            async with device.open_stream() as stream:
                for number in share:
                    async with loops.cancel_scope() as scope:
                        if (roll := chance.random()) < 0.05:
                            scope.deadline = anyio.current_time() + (roll - 0.01) / 100
                        after = [device.signal(1)] if roll > 0.9999 else ()
                        future = await stream.launch(tally, counts, number, **ONE, after=after)
                        futures.append((number, future))
                        if after:
                            whole.cancel()
                        elif roll < 0.02:
                            await future
                if chance.random() < 0.2:
                    whole.cancel()
        for number, future in futures:
            with contextlib.suppress(hs.Discarded):
                if whole.cancel_called:
                    await future
                accepted[number] = 1


async def launches(backend, total, tasks, seed):
    """Each launch that was accepted, and not discarded, runs exactly once; no other runs."""
    accepted = np.zeros(total, np.int32)
    async with open_kit(backend) as kit:
        counts = await kit.ints(total)
        async with loops.task_group() as group:
            for task in range(tasks):
                numbers, chance = (
                    iter(range(task, total, tasks)),
                    random.Random(seed * tasks + task),
                )
                group.start_soon(_launcher, kit, hs.unordered(counts), accepted, numbers, chance)
        async with kit.device.open_stream() as stream:
            await kit.add(stream, hs.output(counts), 0)  # vouches for what the discarded ones left
        wrong = np.flatnonzero(await counts.download() != accepted)
        assert not len(wrong), f"{len(wrong)} launches ran the wrong number of times: {wrong[:9]}"
        # How many a deadline stops depends on the machine's load, so any share may be left.
        assert 0 < accepted.sum() < total
        assert kit.device.statistics().slab_used_bytes == 0
    return f"{accepted.sum():,} of {total:,} launches from {tasks:,} tasks each ran once"


async def reopenings(backend, count):
    """The first few opens are left out: they start the runtime and fill its caches."""

    async def use():
        async with open_kit(backend) as kit, kit.device.open_stream() as stream:
            out = kit.device.zeros(1 << 10, np.int32)
            await kit.add(stream, out, 1)
            assert (await out.download() == 1).all()

    for _ in range(10):
        await use()
    before = resources()
    for _ in range(count):
        await use()
    growth = tuple(now - then for now, then in zip(resources(), before, strict=True))
    assert growth[0] <= 0 and growth[1] <= 0 and growth[2] < ALLOWED_GROWTH, growth
    return f"{count:,} opens grew threads, descriptors and bytes by {growth}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--launches", type=int, default=10_000_000)
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--opens", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--one-core", action="store_true")
    parser.add_argument("--loop", choices=loops.NAMES, default=os.getenv(loops.VARIABLE, "trio"))
    options = parser.parse_args()
    os.environ[loops.VARIABLE] = options.loop
    if options.one_core:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for part, *arguments in [
        (reopenings, options.opens),
        (launches, options.launches, options.tasks, options.seed),
    ]:
        start = time.monotonic()
        summary = loops.run(part, options.device, *arguments)
        print(f"{summary} ({time.monotonic() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
