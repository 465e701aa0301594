"""Every line reaches its own stream's hook, by the time that its launch has finished."""

from collections import Counter

import trio

import hsastream as hs
from hsastream.cli.selftest.trial import Failed, Trial

_STREAMS, _TURNS, _GROUPS, _BLOCK = 2, 2, 3, 100


async def _listen(module: hs.Module, number: int) -> None:
    heard: list[hs.Message] = []
    async with module.device.open_stream(on_print=heard.append) as stream:
        for turn in range(_TURNS):
            heard.clear()
            await stream.run(module["speak"], number, turn, grid=_GROUPS, block=_BLOCK)
            found = Counter(message.text for message in heard)
            wanted = Counter(
                f"turn {number}.{turn}: {i} {i / 4:.2f} {(1 << 40) + i:x}\n"
                for i in range(_GROUPS * _BLOCK)
            )
            if found != wanted:
                missing, extra = (list(c.elements()) for c in (wanted - found, found - wanted))
                raise Failed(
                    f"of {wanted.total()} lines, {len(missing)} are missing {missing[:1]}, "
                    f"and there are {len(extra)} others {extra[:1]}"
                )


async def check(trial: Trial) -> str:
    async with trial.open() as device:
        module = await trial.compile(device, "printf")
        trial.step("printing")
        async with trio.open_nursery() as nursery:
            for number in range(_STREAMS):
                nursery.start_soon(_listen, module, number)
    return f"{_STREAMS * _TURNS * _GROUPS * _BLOCK:,} lines on {_STREAMS} streams"
