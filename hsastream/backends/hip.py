"""Finds the HIP runtime, which `hsastream bench` races."""

import ctypes

from hsastream.errors import DeviceUnavailable


def open_hip(backend: str) -> ctypes.CDLL:
    """Raises `DeviceUnavailable` or `OSError` if there is none for this backend's devices."""
    if backend != "hsa":
        raise DeviceUnavailable("this is not an AMD GPU")
    from hsastream.backends.hsa.hip_runtime import LIBRARY_NAMES
    from hsastream.backends.hsa.libraries import open_library

    return open_library(LIBRARY_NAMES)
