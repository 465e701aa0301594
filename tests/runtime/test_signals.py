"""The guest run leaves asyncio's own handling of Unix signals as it is."""

import pytest

from tests.kit import run_script

SCRIPT = """
import asyncio, signal

async def main():
    heard = asyncio.Event()

    def listen():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)

    async def check():
        heard.clear()
        signal.raise_signal(signal.SIGUSR1)
        await asyncio.wait_for(heard.wait(), 20)

    await hs.from_asyncio(trio.sleep, 0)
    assert signal.set_wakeup_fd(-1) == -1
    if {before}:
        listen()
    async with hs.enter_from_asyncio(hs.open_device()):
        if not {before}:
            listen()
        await check()
    await check()

asyncio.run(main())
"""


@pytest.mark.parametrize("before", [True, False])
def test_a_handler_set_before_or_during_a_run_outlasts_it(before):
    run_script("cpu", SCRIPT.format(before=before))
