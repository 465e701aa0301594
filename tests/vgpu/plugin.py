"""Pytest hooks that fail a test if it, or a process that it started, broke a rule of the rig."""

import os
import tempfile
from pathlib import Path

import pytest

VARIABLE = "VGPU_VIOLATIONS"
_MOST_LINES = 10
_LOG = pytest.StashKey[Path]()


def pytest_configure(config: pytest.Config) -> None:
    descriptor, name = tempfile.mkstemp(prefix="vgpu-violations-")
    os.close(descriptor)
    log = config.stash[_LOG] = Path(name)
    config.add_cleanup(lambda: log.unlink(missing_ok=True))
    patch = pytest.MonkeyPatch()
    patch.setenv(VARIABLE, name)
    config.add_cleanup(patch.undo)


def _then_check(item: pytest.Item):
    try:
        return (yield)
    finally:
        log = item.config.stash[_LOG]
        if lines := log.read_text().splitlines():
            log.write_text("")
            pytest.fail("\n".join(f"vgpu: {line}" for line in lines[:_MOST_LINES]), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item):
    return (yield from _then_check(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item):
    return (yield from _then_check(item))
