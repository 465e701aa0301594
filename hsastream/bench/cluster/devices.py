"""The GPUs of a node."""

from hsastream import DeviceInfo, DeviceUnavailable
from hsastream.backends import HOST, NAMES, availability

VISIBILITY = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # in the order that HIP tries them


def gpus(backend: str | None) -> list[DeviceInfo]:
    """Those of that backend, or of the first that has any."""
    reasons = []
    for name in [backend] if backend else [name for name in NAMES if name != HOST]:
        if (found := availability(name)).devices:
            return list(found.devices)
        reasons.append(f"{name} is unavailable: {found.reason}")
    raise DeviceUnavailable(" ".join(reasons))
