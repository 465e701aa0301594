"""What placeholders add to a replay of 100 launches."""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks.common import command_line

SOURCE = 'extern "C" __global__ void add(int* total, int n) { *total += n; }'
LAUNCHES, REPLAYS, ROUNDS = 100, 200, 9

Contender = Callable[[int], hs.Graph]


async def microseconds(stream: hs.Stream, contender: Contender, *, wait: bool) -> float:
    start = time.perf_counter()
    for i in range(REPLAYS):
        future = await stream.launch(contender(i))
        if wait:
            await future
    await stream.wait_idle()
    return (time.perf_counter() - start) / REPLAYS * 1e6


def contenders(device: hs.Device, add: hs.Kernel) -> dict[str, Contender]:
    total, *others = (device.zeros(1, np.int32) for _ in range(3))
    plain = add.bind(total, 1, grid=1, block=1)

    def graph(users: int, *args: object) -> hs.Graph:
        return device.graph(
            [add.bind(*args, grid=1, block=1)] * users + [plain] * (LAUNCHES - users)
        )

    def number(users: int) -> Contender:
        made = graph(users, total, hs.placeholder("n"))
        return lambda i: made.bind(n=i)

    fixed, buffer = graph(0, total, 1), graph(1, hs.placeholder("out"), 1)
    return {
        "fixed": lambda _: fixed,
        **{f"a number in {users}": number(users) for users in (1, 10, LAUNCHES)},
        "a buffer in 1": lambda i: buffer.bind(out=others[i % 2]),
    }


async def main() -> None:
    options = command_line(__doc__, ROUNDS, run_kernels=True)
    async with hs.open_device(options.device) as device, device.open_stream() as stream:
        racing = contenders(device, (await device.compile(SOURCE))["add"])
        for wait in (False, True):
            print(f"{device.name}, {'waiting for each' if wait else 'back to back'}")
            times: dict[str, list[float]] = {name: [] for name in racing}
            for _ in range(options.rounds):
                for name, contender in racing.items():
                    times[name].append(await microseconds(stream, contender, wait=wait))
            medians = {name: statistics.median(each) for name, each in times.items()}
            for name, median in medians.items():
                print(f"  {name:16} {median:7.1f} µs  {median / medians['fixed']:.2f}x")


if __name__ == "__main__":
    trio.run(main)
