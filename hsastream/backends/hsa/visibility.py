"""Which GPUs the process may use, numbered as HIP numbers them."""

import os

from hsastream.backends.hsa.agent import Agent, agents
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.runtime import Runtime
from hsastream.errors import DeviceUnavailable

_ROCR_VARIABLE = "ROCR_VISIBLE_DEVICES"  # ROCr applies it itself, when it starts
_HIP_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # only the first that is set


def _select(gpus: list[Agent], listing: str) -> list[Agent]:
    """Entries are numbers or the starts of UUIDs, and the first that names no GPU ends the list."""
    numbered = {str(number): gpu for number, gpu in enumerate(gpus)}
    chosen = []
    for entry in listing.split(","):
        if entry.startswith("GPU-"):
            gpu = next((gpu for gpu in gpus if gpu.uuid().startswith(entry)), None)
        else:
            gpu = numbered.get(entry)
        if gpu is None:
            break
        chosen.append(gpu)
    return list(dict.fromkeys(chosen))


def visible_gpus(rocr: Runtime) -> list[Agent]:
    """One or more, or `DeviceUnavailable` with the reason."""
    gpus = agents(rocr, Hsa.DEVICE_TYPE_GPU)
    if not gpus:
        listing = os.environ.get(_ROCR_VARIABLE)
        setting = "" if listing is None else f"={listing!r}"
        raise DeviceUnavailable(
            f"ROCr found no GPU. Check {_ROCR_VARIABLE}{setting}, access to /dev/dri/renderD*, and "
            "that this release of ROCm supports the GPU."
        )
    variable = next((name for name in _HIP_VARIABLES if name in os.environ), None)
    if variable is None:
        return gpus
    if chosen := _select(gpus, os.environ[variable]):
        return chosen
    raise DeviceUnavailable(
        f"{variable}={os.environ[variable]!r} hides all of ROCr's {len(gpus)} GPU(s). Unset it, or "
        "list their numbers from 0, with commas and no spaces."
    )
