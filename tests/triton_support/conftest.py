import re

import pytest

from hsastream import backends
from tests.conftest import require


@pytest.fixture(params=["hsa", "cuda"])
def backend(request, tunings):
    arch = backends.availability(require(request.param)).devices[0].arch
    if re.match("gfx(8|90[029c]|10)", arch):
        pytest.skip(f"Triton does not compile for {arch}")
    return request.param
