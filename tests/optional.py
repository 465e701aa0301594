"""Packages that only some tests need."""

import importlib.util
from types import ModuleType

from tests.toolchain import missing


def need(*packages: str) -> None:
    """Skips the test without them, or fails it in CI."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            missing(f"`pip install {package}`")


def needs(package: str) -> ModuleType:
    """The same, and imports it."""
    need(package)
    return importlib.import_module(package)
