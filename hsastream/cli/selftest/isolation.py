"""Runs a check in a process of its own, and says what became of it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import IO, Any

from hsastream.cli.selftest.trial import Trial

# It returns a summary of what it saw, or raises.
Check = Callable[[Trial], Awaitable[str]]

_SECONDS_TO_DIE = 5  # a process that is stuck in a GPU's driver survives even SIGKILL
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Outcome:
    seconds: float
    problems: list[str]  # none if it passed
    told: dict[str, Any]  # the last value that it gave `Trial.tell` for each name
    output: str


def _ends_within(child: subprocess.Popen[bytes], seconds: float) -> bool:
    """It leaves the child unreaped, so that no other process can take its group's number."""
    deadline = time.monotonic() + seconds
    while not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _supervise(
    arguments: list[str], journal: IO[bytes], output: IO[bytes], limit: float
) -> int | None:
    """The exit status, or None if time ran out."""
    # It must import what we did, and not a clone that happens to be the working directory.
    program = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; "
        f"from {__package__}.child import main; main(*sys.argv[1:])"
    )
    child = subprocess.Popen(
        [sys.executable, "-c", program, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=[journal.fileno()],
        start_new_session=True,
    )
    try:
        ended = _ends_within(child, limit)
    finally:
        os.killpg(child.pid, signal.SIGKILL)  # with any compiler that it started
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_DIE)
    return child.returncode if ended else None


def _problems(status: int | None, told: dict[str, Any], limit: float) -> list[str]:
    found = [told["failure"]] if "failure" in told else []
    if status is None:
        found.append(f"timed out after {limit:g} s")
    elif status < 0:
        found.append(f"crashed with signal {-status} ({signal.strsignal(-status)})")
    elif status or not (found or "summary" in told):
        found.append(f"exited with status {status}")
    return [*found, f"while {told.get('step', 'starting')}"] if found else []


def run_isolated(check: Check, device: str | None, limit: float, load_seconds: float) -> Outcome:
    name = f"{check.__module__}:{check.__qualname__}"
    # Files, as a pipe can fill, or be held open by a process that is stuck.
    with tempfile.TemporaryFile() as journal, tempfile.TemporaryFile() as output:
        arguments = [name, device or "", load_seconds, journal.fileno(), os.getpid()]
        start = time.monotonic()
        status = _supervise(list(map(str, arguments)), journal, output, limit)
        seconds = time.monotonic() - start
        journal.seek(0)
        output.seek(0)
        told: dict[str, Any] = {}
        for line in journal.read().split(b"\n")[:-1]:
            told |= json.loads(line)
        text = output.read().decode(errors="replace")
    return Outcome(seconds, _problems(status, told, limit), told, text)
