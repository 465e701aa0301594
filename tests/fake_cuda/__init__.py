"""A fake CUDA driver beneath the real `cuda` backend. See README.md."""

from .control import Link, calls, counting, link, peer_bytes, refusing
from .launcher import environment, installed

__all__ = [
    "Link",
    "calls",
    "counting",
    "environment",
    "installed",
    "link",
    "peer_bytes",
    "refusing",
]
