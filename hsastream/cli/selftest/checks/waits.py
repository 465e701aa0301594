"""A wait ends when its work does, and not before, whether it polls or sleeps."""

import statistics
import threading
import time

import numpy as np
import trio

import hsastream as hs
from hsastream.cli.selftest.trial import Failed, Trial, expect

_SHORT_WAITS = 200
# Each is so much longer than the last that the waiter has given up polling, and sleeps.
_HOLDS = [milliseconds / 1e3 for milliseconds in range(5, 36, 3)]
# A lost wake-up is made up for by the timer that reaps, but 65 ms or more after such a hold.
_SLOWEST_WAKE = 0.05


class _Gate:
    """A kernel that runs until the host lets it go."""

    def __init__(self, module: hs.Module) -> None:
        flags = module.device.zeros(2, np.uint32, "host")
        self.kernel = module["gate"].bind(flags, grid=1, block=1)
        self.flags = np.asarray(flags)
        self.opened = 0.0

    def open(self) -> None:
        self.opened = time.monotonic()
        self.flags[0] = 1

    def expect_passed(self) -> None:
        if not self.flags[1]:
            raise Failed("a wait ended before its kernel had")


async def _expect_held(future: hs.Future) -> None:
    with trio.move_on_after(0.02):
        await future
        raise Failed("a wait ended while its kernel was held")


async def _wake_delay(module: hs.Module, stream: hs.Stream, hold: float) -> float:
    gate = _Gate(module)
    future = await stream.launch(gate.kernel)
    threading.Timer(hold, gate.open).start()  # a timer of the event loop's would wake it
    await future
    gate.expect_passed()
    return time.monotonic() - gate.opened


async def check(trial: Trial) -> str:
    async with trial.open() as device, device.open_stream() as stream:
        module = await trial.compile(device)
        word = device.zeros(1, np.uint32, "host")
        seen = np.asarray(word)

        trial.step("waiting for short kernels")
        for number in range(_SHORT_WAITS):
            seen[0] = number
            await stream.run(module["advance"], word, 1, 1, grid=1, block=1)
            expect(f"wait {number}", seen, 3 * number + 1)

        trial.step("holding a launch with a signal")
        start, done = device.signal(), device.signal()
        future = await stream.launch(
            module["advance"], word, 1, 1, grid=1, block=1, after=[start], signal=done
        )
        await _expect_held(future)
        start.set(0)
        await done.wait()
        expect("a signalled launch", seen, 3 * (3 * number + 1) + 1)

        trial.step("waiting for a kernel with another behind it")
        first, second = _Gate(module), _Gate(module)
        future = await stream.launch(first.kernel)
        await stream.launch(second.kernel)
        await _expect_held(future)
        threading.Timer(_HOLDS[0], first.open).start()
        await future
        second.open()
        first.expect_passed()
        await stream.wait_idle()

        trial.step("sleeping until a kernel ends")
        delay = statistics.median([await _wake_delay(module, stream, hold) for hold in _HOLDS])
        if delay > _SLOWEST_WAKE:
            raise Failed(f"wake-ups are lost or late: the median took {delay * 1e3:.0f} ms")
    return f"polled, cancelled and asleep; the median wake-up took {delay * 1e3:.2f} ms"
