"""Runs the checks in turn, and prints the report."""

import os
import platform
import textwrap
from importlib.metadata import version

from hsastream.cli.selftest import identity
from hsastream.cli.selftest.checks import copies, fences, launches, printf, trap, waits, warps
from hsastream.cli.selftest.isolation import Check, Outcome, run_isolated
from hsastream.cli.selftest.privacy import anonymous

TIME_LIMIT = 30.0
LOAD_SECONDS = 5.0

CHECKS: dict[str, Check] = {
    "launches": launches.check,
    "copies": copies.check,
    "fences": fences.check,
    "waits": waits.check,
    "printf": printf.check,
    "warps": warps.check,
    "trap": trap.check,
}

# Named one by one, as a pattern could match a secret.
_SETTINGS = (
    *("HSA_OVERRIDE_GFX_VERSION", "HSA_ENABLE_SDMA", "HSA_ENABLE_INTERRUPT", "HSA_XNACK"),
    *("AMD_OPT_FLUSH", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "CUDA_DEVICE_MAX_CONNECTIONS",
)
_MARGIN = 11
_MOST_LINES = 20  # of one message, or of a process's output


def _system() -> dict[str, str]:
    try:
        distribution = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        distribution = "an unknown distribution"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "trio", "cffi"))
    settings = [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ]
    return {
        "hsastream": version("hsastream"),
        "Python": f"{platform.python_version()}, with {libraries}",
        "system": f"{distribution}; {platform.platform()}",
        **({"settings": " ".join(settings)} if settings else {}),
    }


def _print_facts(facts: dict[str, str]) -> None:
    for name, value in facts.items():
        print(f"{name:{_MARGIN - 1}} {anonymous(value)}", flush=True)


def _excerpt(text: str) -> str:
    lines, half = anonymous(text).strip().splitlines(), _MOST_LINES // 2
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[:half], "...", *lines[-half:]])


def _print_row(name: str, outcome: Outcome) -> None:
    verdict, summary = ("FAILED", "") if outcome.problems else ("ok", outcome.told["summary"])
    lines = [f"{name:{_MARGIN}}{verdict:6}{outcome.seconds:6.1f} s  {summary}".rstrip()]
    if outcome.problems:
        details = [
            *map(_excerpt, outcome.problems),
            textwrap.indent(_excerpt(outcome.output), "| "),
        ]
        lines += [textwrap.indent(detail, " " * _MARGIN) for detail in details if detail]
    print("\n".join(lines), flush=True)


def run(device: str | None, limit: float, load_seconds: float) -> int:
    _print_facts(_system())
    opening = run_isolated(identity.identify, device, limit, 0)
    _print_facts(opening.told.get("facts", {}))
    print()
    _print_row("open", opening)
    if "device" not in opening.told:
        print("\nFAILED: there is no device to check")
        return 1
    failed = ["open"] if opening.problems else []
    for name, check in CHECKS.items():
        load = load_seconds if check is fences.check else 0
        outcome = run_isolated(check, opening.told["device"], limit + load, load)
        _print_row(name, outcome)
        failed += [name] if outcome.problems else []
    print(f"\nFAILED: {', '.join(failed)}" if failed else f"\nAll {len(CHECKS) + 1} checks passed")
    return int(bool(failed))
