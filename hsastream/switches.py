"""The environment variables that turn something on."""

import os


def switched_on(name: str) -> bool:
    return os.environ.get(name, "0") not in ("", "0")
