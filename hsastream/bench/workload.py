"""Kernels of a set duration, which every launcher in a race compiles from the same source."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from hsastream import Device, Module

T = TypeVar("T")

STAGES = [f"stage{number}" for number in range(7)]
GROUPS, BLOCK = 16, 256
ITEMS = GROUPS * BLOCK
GAIN, OFFSET = 0.5, 1.0

# One work-item spins, so that a kernel lasts as long on a device that runs them in turn.
SOURCE = r"""
static __device__ long long now() {
#ifdef __CUDACC_RTC__
    long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
#else
    return wall_clock64();
#endif
}

static __device__ void pass_time(long long ticks) {
    if (ticks == 0) return;
    long long end = now() + ticks;
    while (now() < end) {}
}

extern "C" __global__ void spin(long long ticks) { pass_time(ticks); }
""" + "".join(
    f"""
extern "C" __global__ void {name}(const float* in, const float* weights, float* out, float gain,
                                  float offset, int n, int step, int place, long long ticks) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i == 0) pass_time(ticks);
    if (i < n) out[i] = gain * (in[i] + weights[i]) + offset * {number} + (step - place);
}}"""
    for number, name in enumerate(STAGES)
)

_CALIBRATION_TICKS = 4_000_000  # 4 ms in nanoseconds, and 40 ms at AMD's usual 100 MHz


def links(length: int, first: T, second: T) -> list[tuple[str, T, T, int]]:
    """Each launch's kernel, input, output and place. It reads what the one before it wrote."""
    pair = first, second
    return [(STAGES[n % len(STAGES)], pair[n % 2], pair[1 - n % 2], n) for n in range(length)]


@dataclass(frozen=True)
class Workload:
    """The compiled kernels, and the rate of the clock that they spin on."""

    module: Module
    ticks_per_second: float

    @classmethod
    async def make(cls, device: Device) -> Workload:
        module = await device.compile(SOURCE)
        # An AMD GPU's clock has a rate that depends on the model, so the rate is measured.
        async with device.open_stream(timing=True) as stream:

            async def seconds(ticks: int) -> float:
                spin = module["spin"].bind(ticks, grid=1, block=1)
                return float(np.min([(await stream.run(spin)).duration for _ in range(5)]))

            spent = await seconds(_CALIBRATION_TICKS) - await seconds(0)
        return cls(module, _CALIBRATION_TICKS / spent)

    def ticks(self, microseconds: float) -> int:
        return round(microseconds * 1e-6 * self.ticks_per_second)
