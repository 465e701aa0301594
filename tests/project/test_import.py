"""Importing the package."""

import pytest

from tests.kit import run_script


@pytest.mark.surroundings
def test_importing_starts_nothing_and_logs_nothing():
    script = """
    import re, threading
    mapped = open("/proc/self/maps").read()
    assert not re.search("libhsa-runtime|libcuda|libnvrtc|hiprtc", mapped)
    assert threading.active_count() == 1

    async def main():
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            await stream.run(kit["nothing"], **ONE)

    trio.run(main)
    """
    result = run_script("cpu", script)
    assert result.stdout + result.stderr == ""
