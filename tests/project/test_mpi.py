"""`examples/mpi_tiles.py` on two ranks of one machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests import vgpu
from tests.backends.hsa.conftest import rocm  # noqa: F401
from tests.kit import script_options
from tests.optional import need
from tests.toolchain import missing

# MPICH's ranks talk through shared memory, and to their launcher through inherited sockets.
LOCAL = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm", "MPIR_CVAR_CH4_NETMOD": "ucx"}


def two_ranks(backend, env):
    need("mpi4py")
    mpiexec = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)
    if mpiexec is None:
        missing("`pip install mpich`")
    command = [mpiexec, "-n", "2", sys.executable, "-m", "mpi4py", "examples/mpi_tiles.py"]
    options = script_options(backend, {**env, **LOCAL, "MPIEXEC_TIMEOUT": "90"})
    result = subprocess.run(command, capture_output=True, timeout=100, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_two_ranks_on_the_cpu():
    assert "8 tiles match NumPy, from cpu:0, cpu:0\n" in two_ranks("cpu", os.environ)


def test_each_rank_takes_its_own_gpu(rocm):  # noqa: F811
    assert "8 tiles match NumPy, from hsa:0, hsa:1\n" in two_ranks("hsa", vgpu.environment(gpus=2))
