"""`hsastream devices`."""

import platform
from importlib.metadata import version

from hsastream import backends
from hsastream.backends import report


def _print_facts(facts: report.Facts) -> None:
    for name, value in facts.items():
        print(f"{'':8}{name:11}{value}")


def run(verbose: bool) -> int:
    if verbose:
        python = f"Python {platform.python_version()}"
        print(f"hsastream {version('hsastream')}, {python}, {platform.platform()}")
    for found in map(backends.availability, backends.NAMES):
        for device in found.devices:
            print(f"{f'{device.backend}:{device.index}':8}{device.name} ({device.arch})")
            if verbose:
                _print_facts(report.hardware(device))
        if found.reason is not None:
            print(f"{found.backend:8}unavailable: {found.reason}")
        if verbose:
            _print_facts(report.software(found.backend))
        elif found.devices and (advice := report.missing_compiler(found.backend)):
            print(f"{found.backend:8}cannot compile: {advice}")
    return 0
