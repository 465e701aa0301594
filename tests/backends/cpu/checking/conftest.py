import pytest

import hsastream as hs
from tests.backends.cpu.checking.reports import Bench
from tests.conftest import require


@pytest.fixture
async def bench(request):
    """The kernels of the test file's `SOURCE`, on a checking `cpu`."""
    async with hs.open_device(require("cpu"), check=True) as device:
        yield await Bench.load(device, request.module.SOURCE)
