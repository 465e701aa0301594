"""The fixtures of the fake driver, and the choice of the conformance tests that run on it."""

import pytest

from .launcher import installed

# Of the `backend` fixture. It has no "cuda" in it, so that `-k cuda` means the real one.
PARAMETER = "fake"

# The rest is mostly about the compiler, which is the cpu backend's here, or is slow.
SERVED = (
    *("tests/api/", "tests/args/test_bound.py", "tests/backends/faked/", "tests/engine/"),
    *("tests/graphs/", "tests/interop/", "tests/transfers/"),
)


@pytest.fixture
def fake_driver():
    """The name to open it by."""
    with installed():
        yield "cuda"


def _unserved(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return backend == PARAMETER and not item.nodeid.startswith(SERVED)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _unserved(item)]
