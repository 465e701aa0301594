"""A trap is an exception that names its launch, and costs no more than the backend promises."""

from collections.abc import Awaitable
from typing import TypeVar

import numpy as np

import hsastream as hs
from hsastream.cli.selftest.trial import Failed, Trial, expect, mirror, mirrored, noise
from hsastream.native._launch import unwrap

_Raised = TypeVar("_Raised", bound=hs.Error)
_SIZE, _BYSTANDERS = 1000, 50


async def _raised(kind: type[_Raised], what: str, work: Awaitable[object]) -> _Raised:
    try:
        await work
    except kind as error:
        return error
    raise Failed(f"{what} succeeded, and should have raised {kind.__name__}")


async def _trap(trial: Trial, module: hs.Module, out: hs.Buffer) -> None:
    trial.step("waiting for a kernel that traps")

    async def launch() -> None:
        async with module.device.open_stream("trapping") as stream:
            await stream.run(module["trap"], out, grid=1, block=64)

    fault = await _raised(hs.KernelFault, "a kernel that traps", launch())
    if not fault.kernel or (fault.kernel.name, fault.stream.name) != ("trap", "trapping"):
        raise Failed(f"the fault does not name its launch: {fault}")


async def _work(module: hs.Module) -> None:
    device, values = module.device, noise(_SIZE)
    x, y = await device.upload(values), device.empty(_SIZE, np.uint32)
    async with device.open_stream() as stream:
        await mirror(module, stream, y, x, 1)
    expect("a new stream", await y.download(), mirrored(values, 1))


async def _contained(trial: Trial, module: hs.Module, out: hs.Buffer) -> str:
    device, values = module.device, noise(_SIZE)
    x, y = await device.upload(values), device.empty(_SIZE, np.uint32)
    async with device.open_stream("bystander") as stream:
        for salt in range(_BYSTANDERS):
            await mirror(module, stream, y, x, salt)
            x, y, values = y, x, mirrored(values, salt)
        await _trap(trial, module, out)
        trial.step("using the device after the trap")
    expect("another stream", await x.download(), values)
    await _raised(hs.KernelFault, "reading the failed kernel's output", out.download())
    await _work(module)
    return "it failed its own stream, and the others went on"


async def _lost(trial: Trial, module: hs.Module, out: hs.Buffer) -> str:
    await _trap(trial, module, out)
    trial.step("using the device after the trap")
    await _raised(hs.DeviceLost, "work on the lost device", _work(module))
    return f"it was raised, and lost the device, as it should on {module.device.backend}"


async def check(trial: Trial) -> str:
    async with trial.open() as device:
        module = await trial.compile(device)
        out = device.zeros(1, np.uint32)
        await out.wait_idle()
        promised = _contained if unwrap(device).engine.backend.contains_traps else _lost
        return await promised(trial, module, out)
