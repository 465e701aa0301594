"""The first check: which device opens, and what a bug report needs to know of it."""

import os

import hsastream as hs
from hsastream import backends
from hsastream.backends import report
from hsastream.cli.selftest.trial import Failed, Trial


def _unusable_gpus(trial: Trial) -> list[str]:
    """Why each GPU that the machine has cannot be used. It tells of their software too."""
    facts, reasons = report.Facts(), []
    for found in map(backends.availability, backends.NAMES):
        if found.reason is not None and (software := report.software(found.backend)):
            facts |= {f"{found.backend} {name}": value for name, value in software.items()}
            reasons.append(f"{found.backend} is unavailable: {found.reason}")
    trial.tell(facts=facts)
    return reasons


async def identify(trial: Trial) -> str:
    chosen = trial.device_name or os.environ.get("HSASTREAM_DEVICE")
    try:
        async with trial.open() as device:
            info = hs.DeviceInfo(device.backend, device.index, device.name, device.arch)
            # A pass on the CPU would be taken for a pass on the GPU.
            if not chosen and info.backend == backends.HOST and (reasons := _unusable_gpus(trial)):
                raise Failed("\n".join([*reasons, f"--device {backends.HOST} checks the CPU"]))
            # Each check would say the same. Of a GPU, the other facts are still worth a report.
            if info.backend == backends.HOST and (advice := report.missing_compiler(info.backend)):
                raise Failed(advice)
            name = f"{info.backend}:{info.index}"
            facts = {"device": f"{name}, {info.name}"}
            trial.tell(device=name, facts=facts, step="asking for versions")
            trial.tell(facts=facts | report.hardware(info) | report.software(info.backend))
            limits = device.limits
    except hs.DeviceUnavailable:
        _unusable_gpus(trial)
        raise
    return f"{limits.compute_units} compute units, {limits.memory_bytes / 2**30:.1f} GiB"
