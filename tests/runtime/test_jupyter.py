"""hsastream in a real Jupyter kernel, over Unix sockets."""

import os
import tempfile
import textwrap

import pytest

from tests.kit import PRELUDE, ROOT
from tests.optional import need

PATIENCE = 60

OPEN = r"""
import contextlib
from tests.kit import SOURCE

stack = contextlib.AsyncExitStack()
device = await stack.enter_async_context(hs.open_device())
SAY = 'extern "C" __global__ void say(const int* n) { printf("total %d\\n", *n); }'
kit = Kit(device, await device.compile(SOURCE + SAY))
total = await kit.ints()

async def add(value, on_print=None):
    async with device.open_stream(on_print=on_print) as stream:
        await kit.add(stream, total, value)
        await stream.launch(kit["say"], total, **ONE)
"""

STUCK = """
async def stuck():
    async with device.open_stream() as stream:
        gate = await kit.hold(stream)
        await gate.reached()
        print("waiting", flush=True)
        await gate.future

await hs.from_asyncio(stuck)
"""


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, *, interrupt=False):
        """The cell's output, then its error. With `interrupt`, its first output stops it."""
        output = []

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                if interrupt and not output:
                    self.manager.interrupt_kernel()
                output.append(content["text"])
            elif message["msg_type"] == "error":
                output.append(f"{content['ename']}: {content['evalue']}")

        self.client.execute_interactive(
            textwrap.dedent(code), output_hook=collect, timeout=PATIENCE, stop_on_error=False
        )
        return "".join(output)


@pytest.fixture
def notebook(backend, monkeypatch):
    need("ipykernel", "jupyter_client")
    monkeypatch.setenv("JUPYTER_PLATFORM_DIRS", "1")
    from jupyter_client import KernelManager

    with tempfile.TemporaryDirectory() as folder:  # short, as a socket's path must be
        manager = KernelManager(
            transport="ipc", ip=f"{folder}/socket", connection_file=f"{folder}/kernel.json"
        )
        manager.kernel_spec_manager.kernel_dirs = []  # which leaves this interpreter's own
        env = {**os.environ, "HSASTREAM_DEVICE": backend, "IPYTHONDIR": folder}
        manager.start_kernel(cwd=ROOT, env=env)
        client, process = manager.client(), manager.provisioner.process
        try:
            client.start_channels()
            client.wait_for_ready(PATIENCE)
            notebook = Notebook(manager, client)
            assert notebook.run(PRELUDE + OPEN) == ""
            yield notebook
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
            process.wait(PATIENCE)  # Jupyter gives up after 5 s, which a busy GPU's driver outlasts


def test_a_device_lasts_across_cells_and_each_gets_its_own_prints(notebook):
    assert notebook.run("await hs.from_asyncio(add, 2)") == "total 2\n"
    assert notebook.run("await hs.from_asyncio(add, 3)") == "total 5\n"
    hooked = "await hs.from_asyncio(add, 1, lambda message: print(message.text.upper(), end=''))"
    assert notebook.run(hooked) == "TOTAL 6\n"
    assert notebook.run("await add(4)") == "total 10\n"
    assert notebook.run("print(await total.download())") == "[10]\n"
    another = "async with hs.open_device() as other: print(await other.zeros(1, 'i4').download())"
    assert notebook.run(another) == "[0]\n"
    assert notebook.run("await stack.aclose()") == ""
    assert notebook.run("device.empty(1, 'i4')").startswith("ClosedResourceError")


def test_an_interrupt_leaves_the_kernel_and_the_device_usable(notebook):
    plain = "import time\nprint('waiting', flush=True)\nwhile True: time.sleep(0.01)"
    for total, cell in enumerate((STUCK, plain, STUCK), 1):
        stopped = notebook.run(cell, interrupt=True)
        assert stopped.startswith(("waiting\nCancelledError", "waiting\nKeyboardInterrupt"))
        assert notebook.run("kit.__exit__()\nawait hs.from_asyncio(add, 1)") == f"total {total}\n"
    assert notebook.run("await stack.aclose()") == ""
