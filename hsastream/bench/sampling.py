"""Times a launch with the device's own clock."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from hsastream import ArgumentError, Bound, Buffer, Device, External, Graph, Kernel, Stream
from hsastream.abi.info import KernelInfo
from hsastream.bench.origin import Origin
from hsastream.bench.result import Result
from hsastream.bench.turns import turn
from hsastream.engine.ops import parts_of
from hsastream.native._launch import Op, unwrap
from hsastream.runtime import loops

Target = Bound | External | Graph

LEAST_ROUNDS = 10
_ROUND_SECONDS, _MOST_IN_A_ROUND = 0.005, 32
_MOST_TO_FLUSH = 256 << 20
# It gives up after about half a second, as a library call may block until the stream is idle.
_GATE = """extern "C" __global__ void gate(volatile int* open) {
    for (int turn = 0; turn < 200000 && !*open; turn++) __nanosleep(2000);
}"""


@dataclass(frozen=True, kw_only=True)
class Settings:
    cache: Literal["hot", "cold"] = "hot"  # cold: the last-level cache is flushed for each sample
    warmup: float = 0.05  # seconds
    noise: float = 0.01  # sampling stops once `Result.noise` is down to this
    max_time: float = 2.0  # or after this many seconds

    def __post_init__(self) -> None:
        if self.cache not in ("hot", "cold"):
            raise ArgumentError(f'cache must be "hot" or "cold", not {self.cache!r}')
        for name in ("warmup", "noise", "max_time"):
            if (
                not isinstance(value := getattr(self, name), int | float)
                or not 0 <= value < math.inf
            ):
                raise ArgumentError(f"{name} must be a number of at least 0, not {value!r}")


def check_settings(settings: Mapping[str, Any]) -> Settings:
    known = [field.name for field in fields(Settings)]
    if unknown := [name for name in settings if name not in known]:
        raise ArgumentError(f"there is no setting {unknown[0]!r}: choose from {', '.join(known)}")
    return Settings(**settings)


def check_seconds(name: str, seconds: object) -> None:
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise ArgumentError(f"{name} must be a number of at least 0, not {seconds!r}")


def launches_of(target: Target) -> tuple[Bound | External, ...]:
    if not isinstance(target, Target) or (isinstance(target, Graph) and not target.launches):
        raise ArgumentError(
            "expected kernel.bind(...), device.external(...) or device.graph([...]), "
            f"not {target!r}"
        )
    return target.launches if isinstance(target, Graph) else (target,)


def steps_of(target: Target) -> Sequence[Op]:
    """Unlike its launches, they have the values that `Graph.bind` gave to placeholders."""
    op = unwrap(target).op
    return parts_of(op) if op.steps is None else op.steps()


def kernel_of(launch: Bound | External) -> Kernel | None:
    return launch.kernel if isinstance(launch, Bound) else None


def name_of(launch: Bound | External) -> str:
    """That of its kernel or function, or else "copy" or "fill"."""
    if kernel := kernel_of(launch):
        return kernel.name
    return repr(launch)[1:-1].split()[1]


def _spills(info: KernelInfo) -> int:
    if info.vgpr_spill_count is None:
        # NVIDIA's driver tells only the local memory, whose words Triton too counts as spills.
        return info.private_segment_fixed_size // 4
    return info.vgpr_spill_count + (info.sgpr_spill_count or 0)


def blank_result(target: Target) -> Result:
    launches = launches_of(target)
    kernels = filter(None, map(kernel_of, launches))
    infos = [kernel.info for kernel in kernels if kernel.info.vgpr_count is not None]
    registers = [info.vgpr_count or 0 for info in infos]
    spills = map(_spills, infos)
    name = "+".join(dict.fromkeys(map(name_of, launches)))
    return Result(
        name=name, registers=max(registers, default=None), spills=max(spills, default=None)
    )


class Rig:
    """What all the measurements on a device share."""

    def __init__(self, device: Device, settings: Settings, gate: Kernel | None) -> None:
        self.device, self.settings, self._gate = device, settings, gate
        self.flush: Buffer | None = None
        if settings.cache == "cold":
            size = min(4 * device.limits.cache_bytes or _MOST_TO_FLUSH, _MOST_TO_FLUSH)
            self.flush = device.empty(size // 4, np.uint32)

    @classmethod
    async def make(cls, device: Device, settings: Settings) -> Rig:
        gated = device.times_submission
        return cls(device, settings, (await device.compile(_GATE))["gate"] if gated else None)

    @contextlib.asynccontextmanager
    async def held(self, stream: Stream) -> AsyncIterator[None]:
        """Holds the stream while a round is queued, so that no sample waits for the host."""
        if self._gate is None:
            yield
            return
        flag = self.device.zeros(1, np.int32, memory="host")
        view = np.asarray(flag)
        try:
            await stream.launch(self._gate, flag, grid=1, block=1)
            yield
            await loops.current().sleep(0.0005)  # for the backend to hand it all to its driver
        finally:
            view[0] = 1


class Sampler:
    """Takes one target's samples, a round at a time. It adds to those that `blank` has."""

    def __init__(self, rig: Rig, target: Target, blank: Result) -> None:
        self._rig, self._target, self._settings = rig, target, rig.settings
        self._blank = replace(blank, noise_target=rig.settings.noise, cache=rig.settings.cache)
        self._rounds = list(blank.rounds)
        self._count, self._spent, self._next_look = 1, sum(blank.samples), LEAST_ROUNDS
        # A round must fit in the ring behind its gate, even if its graph goes launch by launch.
        self._most = max(min(_MOST_IN_A_ROUND, 200 // len(launches_of(target))), 1)
        self.done = False

    @property
    def result(self) -> Result:
        return replace(self._blank, rounds=tuple(self._rounds), pending=not self.done)

    @property
    def progress(self) -> float:
        return 1 if self.done else self._spent / (self._settings.max_time or 1)

    async def warm_up(self, seconds: float) -> None:
        if any(isinstance(launch, External) for launch in launches_of(self._target)):
            # A library's first call loads its code, which would wait for the gate.
            async with self._rig.device.open_stream("bench") as stream:
                await stream.launch(self._target)
        deadline = time.monotonic() + seconds
        while True:
            least = max(min(await self._burst(), default=0), 1e-9)
            self._count = min(max(int(_ROUND_SECONDS / least), 1), self._most)
            if time.monotonic() >= deadline:
                return

    async def take_round(self) -> None:
        start = time.monotonic()
        self._rounds.append(await self._burst())
        self._spent += time.monotonic() - start
        self.done = self._spent >= self._settings.max_time
        if len(self._rounds) >= self._next_look:  # looking often would stop on a lucky moment
            self._next_look = len(self._rounds) * 5 // 4
            self.done = self.done or self.result.converged

    async def _burst(self) -> tuple[float, ...]:
        rig, futures = self._rig, []
        async with rig.device.open_stream("bench", timing=True) as stream, rig.held(stream):
            if rig.flush is None and self._count > 1:  # another case may have had the cache
                await stream.launch(self._target)
            for _ in range(self._count):
                if rig.flush is not None:
                    await stream.fill(rig.flush, 0)
                futures.append(await stream.launch(self._target))
        return tuple(future.duration for future in futures)


async def measure(
    device: Device,
    target: Target,
    *,
    bytes: float | None = None,
    flops: float | None = None,
    cache: Literal["hot", "cold"] = Settings.cache,
    warmup: float = Settings.warmup,
    noise: float = Settings.noise,
    max_time: float = Settings.max_time,
) -> Result:
    """Times a launch on the device's own clock, many times over, and returns a `Result`.

    Args:
      device: The device that it runs on.
      target: A `Bound`, an `External` or a `Graph`.
      bytes: What one run moves, for `Result.gb_per_second`.
      flops: The operations of one run, for `Result.flop_per_second`.
      cache: With ``"cold"``, the last-level cache is overwritten before each sample.
      warmup: Seconds of launches that are not counted.
      noise: Sampling stops once `Result.noise` is down to this, after at least 10 rounds.
      max_time: Sampling also stops after this many seconds.

    Raises:
      ArgumentError: if the target or a setting is not valid.
    """
    blank = replace(blank_result(target), bytes=amount(bytes), flops=amount(flops))
    blank = (await Origin.of(device)).stamp(blank)
    settings = Settings(cache=cache, warmup=warmup, noise=noise, max_time=max_time)
    sampler = Sampler(await Rig.make(device, settings), target, blank)
    async with turn(device):
        await sampler.warm_up(warmup)
        while not sampler.done:
            await sampler.take_round()
    return sampler.result


def amount(value: float | None) -> float | None:
    if value is not None and not (
        isinstance(value, int | float | np.number) and 0 <= value < math.inf
    ):
        raise ArgumentError(f"bytes and flops are counts of work, not {value!r}")
    return None if value is None else float(value)
