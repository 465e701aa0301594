"""The `cuda` backend on the fake driver. The folder is apart, so that `-k cuda` leaves it out."""

import pytest

from tests.fake_cuda.plugin import PARAMETER
from tests.fake_cuda.tensor import Library


@pytest.fixture(autouse=True, params=[PARAMETER])
def backend(fake_driver):
    return fake_driver


@pytest.fixture
def library():
    with Library() as library:
        yield library


@pytest.fixture
async def stream(kit, library):
    """A test that fails leaves nothing held, for which the device would wait as it closes."""
    async with kit.device.open_stream() as stream:
        try:
            yield stream
        finally:
            library.open_gates()
            kit.__exit__()
