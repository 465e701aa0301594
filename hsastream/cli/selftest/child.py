"""The process of one check. `isolation.py` starts it."""

import ctypes
import faulthandler
import os
import pkgutil
import signal

import trio

from hsastream.cli.selftest.trial import Trial, describe

_PR_SET_PDEATHSIG = 1


def main(check: str, device: str, load_seconds: str, journal: str, parent: str) -> None:
    # Only the parent keeps the time limit, so a check must not outlive one that is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent):
        return
    faulthandler.enable(all_threads=False)
    with os.fdopen(int(journal), "w", encoding="utf-8") as file:
        trial = Trial(device or None, float(load_seconds), file)
        try:
            trial.tell(summary=trio.run(pkgutil.resolve_name(check), trial), step="exiting")
        except Exception as error:
            trial.tell(failure=describe(error))
