"""Shuffles and votes: on 32 lanes in CUDA, and on the device's own wave in HIP."""

import numpy as np
from numpy.typing import ArrayLike

from hsastream.cli.selftest.trial import Trial, Words, expect, noise

_GROUPS, _BLOCK = 2, 128


def _answers(values: Words, lanes: int) -> dict[str, ArrayLike]:
    """In the order of the kernel's rows."""
    warps, lane = values.reshape(-1, lanes), np.arange(lanes)
    votes = (warps & 1).astype(np.uint64) << lane.astype(np.uint64)
    return {
        "warpSize": lanes,
        "shfl_xor": warps.sum(1, np.uint32, keepdims=True),
        "shfl": warps[:, -1:],
        "shfl of width 16": warps[:, lane // 16 * 16 + 3],
        "shfl_up": warps[:, np.maximum(lane - 1, 0)],
        "shfl_down": warps[:, np.minimum(lane + 1, lanes - 1)],
        "ballot": votes.sum(1, keepdims=True),
        "any": (warps == 0).any(1, keepdims=True),
        "all": (warps != 0).all(1, keepdims=True),
    }


async def check(trial: Trial) -> str:
    values = noise(_GROUPS * _BLOCK)
    values[[5, 104]] = 0  # in the low half of one wave of 64, and the high half of the next
    async with trial.open() as device, device.open_stream() as stream:
        widths = {"CUDA": 32, "HIP": device.limits.warp_size}
        for language, lanes in widths.items():
            module = await trial.compile(device, "warps", language=language.lower())
            trial.step(f"running {language} on warps of {lanes}")
            answers = _answers(values, lanes)
            out = device.zeros((len(answers), values.size // lanes, lanes), np.uint64)
            source = await device.upload(values)
            await stream.launch(module["warps"], out, source, grid=_GROUPS, block=_BLOCK)
            for (name, wanted), found in zip(answers.items(), await out.download(), strict=True):
                expect(name, found, wanted)
    return ", ".join(f"{language} on {lanes} lanes" for language, lanes in widths.items())
