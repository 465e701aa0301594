"""ROCr's dump of the GPU's memory after a trap or a memory fault."""

import pytest

from hsastream.backends.hsa.dumps import VARIABLE
from tests import vgpu
from tests.backends.hsa.harness import python

PROGRAM = """
import os, resource, sys, warnings
from hsastream.backends.hsa import dumps, hip_runtime, libraries, runtime
from tests.backends.hsa.harness import Gpu

warnings.filterwarnings("ignore", ".*use of fork")
folder, fault, starter = sys.argv[2:]
os.chdir(folder)
limit = (1 << 20, resource.getrlimit(resource.RLIMIT_CORE)[1])
resource.setrlimit(resource.RLIMIT_CORE, limit)
setting = os.environ.get(dumps.VARIABLE)
if starter == "hip":
    assert libraries.open_library(hip_runtime.LIBRARY_NAMES)
if starter == "other":
    assert libraries.open_library(runtime.LIBRARY_NAMES).hsa_init() == 0
gpu = Gpu()
with Gpu():
    pass
if starter == "hip":  # from release 7, it aborts on a GPU error only if the limit is not 0
    assert resource.getrlimit(resource.RLIMIT_CORE)[0]
if not (child := os.fork()):
    os._exit(resource.getrlimit(resource.RLIMIT_CORE) != limit)
assert os.waitpid(child, 0)[1] == 0
ring = gpu.ring()
ring.launch("trap") if fault == "trap" else ring.launch("append", 0x7000_0000_0000, 1)
gpu.sleep_until(ring.halted)
gpu.backend.close(stuck=False)
assert os.environ.get(dumps.VARIABLE) == setting
assert resource.getrlimit(resource.RLIMIT_CORE) == limit
"""


def files_left(kernels, folder, fault, starter="we", **variables):
    env = {name: value for name, value in vgpu.environment().items() if name != VARIABLE}
    # Newer releases would otherwise follow the machine's own pattern, which may lead elsewhere.
    env |= {"HSA_COREDUMP_PATTERN": "gpucore.%p", **variables}
    python(PROGRAM, kernels, folder, fault, starter, env=env)
    return [path.stem for path in folder.iterdir()]


@pytest.mark.parametrize("starter", ["we", "other", "hip"])
@pytest.mark.parametrize("fault", ["trap", "memory"])
def test_a_fault_leaves_no_file(kernels, tmp_path, fault, starter):
    assert not files_left(kernels, tmp_path, fault, starter)


def test_a_dump_can_be_asked_for(kernels, tmp_path):
    assert files_left(kernels, tmp_path, "trap", **{VARIABLE: "0"}) == ["gpucore"]
