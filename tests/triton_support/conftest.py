import pytest

from hsastream import backends
from tests.conftest import require, require_triton_target


@pytest.fixture(params=["hsa", "cuda"])
def backend(request, tunings):
    require_triton_target(backends.availability(require(request.param)).devices[0])
    return request.param
