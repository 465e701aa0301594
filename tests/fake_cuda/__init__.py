"""A fake CUDA driver beneath the real `cuda` backend. See README.md."""

from .control import calls, counting, refusing
from .launcher import environment, installed

__all__ = ["calls", "counting", "environment", "installed", "refusing"]
