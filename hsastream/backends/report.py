"""The facts that `hsastream devices --verbose` prints.

Each backend has a module `report`, with `software() -> Facts`, which also works when there is no
device, `hardware(info) -> Facts`, and `driver_version` and `compiler_version`, which give text.
"""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

from hsastream.backends.base import DeviceInfo
from hsastream.errors import Error

Facts = dict[str, str]


def attempt(find: Callable[[], str]) -> str:
    """The fact, or why it is missing: a broken installation is what most needs reporting."""
    try:
        return find()
    except (Error, OSError) as error:
        return f"unavailable: {' '.join(str(error).split())}"


def _reporter(backend: str) -> Any:
    return importlib.import_module(f"hsastream.backends.{backend}.report")


def software(backend: str) -> Facts:
    """Nothing for a backend whose hardware is absent."""
    present = importlib.import_module(f"hsastream.backends.{backend}").hardware_present()
    return _reporter(backend).software() if present else {}


def hardware(info: DeviceInfo) -> Facts:
    facts: Facts = _reporter(info.backend).hardware(info)
    return facts


def missing_compiler(backend: str) -> str | None:
    """What to install, if a backend with a device cannot compile."""
    try:
        _reporter(backend).compiler_version()
    except (Error, OSError) as error:
        return " ".join(str(error).split())
    return None


@cache
def versions(backend: str) -> tuple[str, str]:
    """*Blocking.* The driver's and the compiler's, with no path: users share benchmark reports."""
    reporter = _reporter(backend)
    return attempt(reporter.driver_version), attempt(reporter.compiler_version)
