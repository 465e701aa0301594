"""The host's own cores as a device: native threads consume the rings, and run compiled C++."""

from hsastream.backends.cpu.backend import discover, hardware_present, open_backend

__all__ = ["discover", "hardware_present", "open_backend"]
