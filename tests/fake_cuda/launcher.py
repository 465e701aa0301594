"""Puts the fake beneath the `cuda` backend, in this process and in those that it starts."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from . import compiler
from .build import HERE, ROOT, library

_GPUS = "FAKE_CUDA_GPUS"


@cache
def _cached_apart(initialise, gpus):
    """The real driver's GPUs keep their own cache, so a process can use each in turn."""
    return cache(initialise)


def environment() -> dict[str, str]:
    """A copy of `os.environ` under which a new Python process has the fake."""
    library()
    paths = [str(HERE / "site"), str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths)))}


def install(undo: ExitStack) -> None:
    """All that differs from a machine with a GPU."""
    # Not at the top, as in a launched program it is this import that calls us.
    from hsastream.backends import cuda
    from hsastream.backends.cuda import backend, direct, driver, report, variables

    for module, name, value in (
        (driver, "LIBRARY", str(library())),
        (report, "LIBRARY", str(library())),
        (driver, "_initialise", _cached_apart(driver._initialise.__wrapped__, os.getenv(_GPUS))),
        (cuda, "hardware_present", lambda: True),
        (backend, "NvrtcCompiler", compiler.FakeCompiler),
        (direct, "DirectCompiler", compiler.FakeCompiler),
        (variables, "references", compiler.references),
    ):
        undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)


@contextmanager
def installed() -> Iterator[None]:
    """Within the block, "cuda" names the fake."""
    with ExitStack() as undo:
        install(undo)
        if (before := os.environ.get("PYTHONPATH")) is None:
            undo.callback(os.environ.pop, "PYTHONPATH", None)
        else:
            undo.callback(os.environ.update, PYTHONPATH=before)
        os.environ["PYTHONPATH"] = environment()["PYTHONPATH"]
        yield
