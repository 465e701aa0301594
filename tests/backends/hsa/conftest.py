import os
import platform
from pathlib import Path

import pytest

from tests import vgpu
from tests.backends.hsa.harness import python

BUILD = "from tests.backends.hsa.harness import build_kernels; build_kernels()"


@pytest.fixture(scope="session")
def rocm() -> Path:
    """The virtual GPU's ROCm. These tests bring their own GPU, whatever the machine has."""
    if platform.machine() != "x86_64":
        pytest.skip("the virtual GPU runs only on x86-64")
    try:
        vgpu.environment()
        return vgpu.rocm_prefix()
    except vgpu.RigError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def kernels(rocm: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder with kernels.hip as code objects of versions 4 and 5."""
    folder = tmp_path_factory.mktemp("kernels")
    python(BUILD, folder, env=vgpu.environment())
    return folder
