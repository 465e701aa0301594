"""A virtual AMD GPU on which the real ROCr and HIP runtimes run. See README.md."""

from .launcher import RigError, active, environment, rocm_prefix
from .topology import ARCHS

__all__ = ["ARCHS", "RigError", "active", "environment", "rocm_prefix"]
