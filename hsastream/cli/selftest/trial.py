"""What a check has to work with, in its own process."""

import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

import hsastream as hs

Words = NDArray[np.uint32]


class Failed(Exception):
    """The device did not do what it should."""


@dataclass
class Trial:
    device_name: str | None
    load_seconds: float
    journal: TextIO

    def tell(self, **entry: object) -> None:
        """Writes a line for the parent at once, as this process may never get to end."""
        print(json.dumps(entry), file=self.journal, flush=True)

    def step(self, doing: str) -> None:
        """Names what a hang or a crash from now on is put down to."""
        self.tell(step=doing)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[hs.Device]:
        self.step("opening the device")
        async with hs.open_device(self.device_name, check=False) as device:
            try:
                yield device
            except Exception as error:
                self.tell(failure=describe(error))  # before closing, which may hang in its turn
                raise
            self.step("closing the device")

    async def compile(self, device: hs.Device, name: str = "kernels", **options: Any) -> hs.Module:
        self.step(f"compiling {name}.hip")
        return await device.compile(Path(__file__).with_name(f"{name}.hip"), **options)


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"


def expect(what: str, found: ArrayLike, wanted: ArrayLike) -> None:
    got, right = (array.ravel() for array in np.broadcast_arrays(found, wanted))
    if (wrong := np.flatnonzero(got != right)).size:
        first = wrong[0]
        raise Failed(
            f"{what}: {wrong.size:,} of {got.size:,} values are wrong; "
            f"item {first} is {got[first]}, and should be {right[first]}"
        )


def noise(count: int, seed: int = 0) -> Words:
    return np.random.default_rng(seed).integers(1 << 32, size=count, dtype=np.uint32)


async def mirror(
    module: hs.Module, stream: hs.Stream, out: hs.Buffer, source: hs.Buffer, salt: int
) -> hs.Future:
    n = out.size
    return await stream.launch(module["mirror"], out, source, salt, n, grid=hs.cover(n))


def mirrored(values: Words, salt: int) -> Words:
    """What `mirror` should give."""
    return values[::-1] * np.uint32(3) + np.uint32(salt)
